"""Hypothesis strategies for small problems: a random net, its inputs, a likelihood and targets."""

from functools import partial
from typing import Any, NamedTuple

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations

import bnnkit as bk
from tests.cases.odd_layers import Half, LateBlock, Recomputed, RunningNorm, Squeeze

ROWS = 7
WIDTHS = st.integers(2, 4)
ACTIVATIONS = [nn.Tanh, nn.GELU, nn.PReLU, partial(nn.LeakyReLU, inplace=True)]
PRIORS = [
    bk.priors.Gaussian(),
    bk.priors.Gaussian(0.5, center="net"),
    bk.priors.Laplace(),
    bk.priors.StudentT(),
]


class Problem(NamedTuple):
    net: nn.Module
    prior: Any
    likelihood: Any
    x: torch.Tensor
    y: torch.Tensor


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class LastState(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0][:, -1]


def vectors(draw):
    width = draw(WIDTHS)
    return [], torch.randn(ROWS, width), width


def images(draw):
    dims, channels, depthwise = draw(st.integers(1, 3)), draw(WIDTHS), draw(st.booleans())
    conv = getattr(nn, draw(st.sampled_from(["Conv{}d", "ConvTranspose{}d"])).format(dims))(
        channels,
        channels,
        tuple(draw(st.integers(1, 3)) for _ in range(dims)),
        stride=draw(st.integers(1, 2)),
        padding=1,
        groups=channels if depthwise else 1,
        bias=draw(st.booleans()),
    )
    norms = [nn.Identity, getattr(nn, f"BatchNorm{dims}d"), partial(nn.GroupNorm, 1)]
    pool = getattr(nn, f"Adaptive{draw(st.sampled_from(['Avg', 'Max']))}Pool{dims}d")
    layers = [conv, draw(st.sampled_from(norms))(channels), pool(1), nn.Flatten()]
    return layers, torch.randn(ROWS, channels, *[4] * dims), channels


def sequences(draw):
    kind, width, both = draw(st.sampled_from([nn.RNN, nn.GRU, nn.LSTM])), 2, draw(st.booleans())
    rnn = kind(2, width, draw(st.integers(1, 2)), bidirectional=both, batch_first=True)
    return [LastState(rnn)], torch.randn(ROWS, 3, 2), width * (1 + both)


def tokens(draw):
    layers = [nn.Embedding(5, 4, padding_idx=draw(st.sampled_from([None, 0])))]
    if draw(st.booleans()):
        norm_first = draw(st.booleans())
        layers.append(nn.TransformerEncoderLayer(4, 2, 3, batch_first=True, norm_first=norm_first))
    return [*layers, nn.Flatten()], torch.randint(5, (ROWS, 2)), 8


def block(draw, width):
    """Layers that keep the width."""
    linear = nn.Linear(width, width, bias=draw(st.booleans()))
    activation = draw(st.sampled_from(ACTIVATIONS))()
    kinds = {
        "plain": lambda: [linear, activation],
        "residual": lambda: [Skip(linear, activation)],
        "shared": lambda: [linear, activation, linear],
        "frozen": lambda: [linear.requires_grad_(False), activation],
        "weight norm": lambda: [nn.utils.parametrizations.weight_norm(linear), activation],
        "batch norm": lambda: [linear, nn.BatchNorm1d(width, affine=draw(st.booleans()))],
        "layer norm": lambda: [linear, draw(st.sampled_from([nn.LayerNorm, nn.RMSNorm]))(width)],
    }
    return kinds[draw(st.sampled_from(list(kinds)))]()


def odd_block(draw, width):
    """Layers that keep the width, and are no plain function of their weights."""
    linear = nn.Linear(width, width)
    kinds = {
        "running norm": lambda: [linear, RunningNorm(width, in_place=draw(st.booleans()))],
        "counter": lambda: [LateBlock(width, always_counts=draw(st.booleans()))],
        "spectral norm": lambda: [parametrizations.spectral_norm(linear)],
        "hooked weight norm": lambda: [nn.utils.weight_norm(linear)],
        "orthogonal": lambda: [parametrizations.orthogonal(linear, use_trivialization=False)],
        "recomputed": lambda: [Recomputed(*block(draw, width))],
        "bfloat16": lambda: [Half(linear)],
    }
    return kinds[draw(st.sampled_from(list(kinds)))]()


def task(draw):
    """A likelihood, the outputs that it needs, and targets."""
    columns = draw(st.integers(1, 2))
    values = torch.randn(ROWS, columns)
    tasks = [
        (bk.likelihoods.Categorical(), 3, torch.arange(ROWS) % 3),
        (bk.likelihoods.Bernoulli(), columns, values > 0),
        (bk.likelihoods.Gaussian(), columns, values),
        (bk.likelihoods.Gaussian(20.0, standardize=50 + 9 * values), columns, 50 + 9 * values),
        (bk.likelihoods.Heteroscedastic(), 2 * columns, values),
    ]
    return tasks[draw(st.integers(0, len(tasks) - 1))]


@st.composite
def problems(draw, trunk):
    torch.manual_seed(draw(st.integers(0, 99)))
    layers, x, width = trunk(draw)
    for _ in range(draw(st.integers(0, 2))):
        layers += block(draw, width)
    likelihood, outputs, y = task(draw)
    net = nn.Sequential(*layers, nn.Dropout(), nn.Linear(width, outputs))
    net.to(draw(st.sampled_from([torch.float32, torch.float64]))).train(draw(st.booleans()))
    priors = [*PRIORS, bk.priors.Matern()] if trunk is images else PRIORS
    return Problem(net, draw(st.sampled_from(priors)), likelihood, x, y)


@st.composite
def odd_problems(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    layers, x, width = draw(st.sampled_from([vectors, vectors, images, tokens]))(draw)
    for _ in range(draw(st.integers(1, 2))):
        layers += odd_block(draw, width)
    likelihood, outputs, y = task(draw)
    ends = [Squeeze()] * draw(st.booleans())
    net = nn.Sequential(*layers, nn.Tanh(), nn.Linear(width, outputs), *ends)
    for layer in net.modules():  # Chains and plain PyTorch would draw other masks.
        if isinstance(layer, nn.Dropout | nn.MultiheadAttention):
            layer.p = layer.dropout = 0.0
    return Problem(net, draw(st.sampled_from(PRIORS)), likelihood, x, y)
