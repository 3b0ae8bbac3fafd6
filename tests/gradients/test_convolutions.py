"""Winograd's convolutions against torch's in float64, and rewritten traces against the loop."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import max_pool2d
from torch.overrides import TorchFunctionMode

import bnnkit as bk
from bnnkit.gradients.joint import JointGradient
from bnnkit.gradients.native import winograd
from bnnkit.gradients.traced.replay import Trace
from bnnkit.run.context import start_run
from tests.architectures import ARCHITECTURES, example
from tests.gradients.test_paths import gradients, way_that_equals_the_loop

CHANNELS, SIDES = st.sampled_from([16, 32, 48, 128]), st.integers(3, 13)


@settings(max_examples=30, deadline=None)
@given(st.integers(1, 12), CHANNELS, CHANNELS, SIDES, SIDES, st.integers(0, 3), st.randoms())
def test_winograd_equals_the_direct_sum(rows, inputs, outputs, height, width, padding, random):
    shapes = (rows, inputs, height, width), (outputs, inputs, 3, 3), (outputs,)
    exact = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    x, weight, bias = (tensor.detach().float() for tensor in exact)
    y = torch.conv2d(*exact, padding=padding)
    dy, wanted = torch.randn_like(y), [random.random() < 0.7 for _ in exact]
    found = winograd.gradients(dy.float(), x, weight, padding, wanted)
    assert [each is not None for each in found] == wanted
    pairs = [
        (winograd.convolve(x, weight, bias, padding), y),
        (winograd.convolve(x, weight, None, padding), y - bias[:, None, None]),
        *zip(found, torch.autograd.grad(y, exact, dy), strict=True),
    ]
    for ours, theirs in pairs:
        assert ours is None or (ours - theirs).norm() < 2e-5 * theirs.norm()


def wide(**options):
    second = options.pop("kind", nn.Conv2d)(16, 16, **{"kernel_size": 3} | options)
    layers = nn.Conv2d(2, 16, 3), nn.Tanh(), second, nn.Tanh(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 3))


@pytest.mark.parametrize(
    ("options", "suits"),
    [
        ({}, True),
        ({"padding": "same", "bias": False}, True),
        ({"padding": 1, "padding_mode": "circular"}, True),
        ({"padding": (0, 1)}, False),
        ({"stride": (1, 2)}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
        ({"kernel_size": (3, 1)}, False),
        ({"kind": nn.ConvTranspose2d}, False),
    ],
)
def test_winograd_takes_only_what_it_computes(as_if_large, options, suits):
    x = torch.randn(14, 2, 12, 11)
    assert ("Winograd" in way_that_equals_the_loop(wide(**options), x)) == suits


def test_winograd_gives_way_to_float64_a_short_run_and_a_missing_compiler(as_if_large, monkeypatch):
    x, y = torch.randn(14, 2, 12, 11), torch.arange(14) % 3
    ways = [way_that_equals_the_loop(wide().double(), x)]
    ways.append(gradients(bk.lift(wide()), (x, y), steps=20)[1])
    monkeypatch.setattr(winograd, "_library", winograd._library.__wrapped__)
    monkeypatch.setenv("CXX", "/missing/c++")
    ways.append(way_that_equals_the_loop(wide(), x))
    assert all(way.startswith("traced") and "Winograd" not in way for way in ways)


class Gated(nn.Module):
    """The gate is shut at the start, so the check against the loop sees nothing behind it."""

    def __init__(self):
        super().__init__()
        self.net, self.gate = wide(), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        h = self.net[:3](x).clone()
        h[:, :8].mul_(1 + self.gate.relu())
        return self.net[3:](h)


def test_winograd_keeps_a_write_through_a_view(as_if_large):
    data, fits = (torch.randn(14, 2, 12, 11), torch.arange(14) % 3), []
    bnn = bk.lift(Gated())
    for compile in (True, False):
        with start_run(bnn, data, seed=0, compile=compile) as run:
            position, batch = run.fresh_weights(1), next(run.batches.epoch(1))
            joint, out = JointGradient(run, position), torch.zeros_like(position)
            for gate in (-1.0, 1.0):
                run.layout.views(position)["gate"].fill_(gate)
                joint.add_to(out.zero_(), batch, 1.0)
            assert ("Winograd" in joint.likelihood.describe()) == compile
            fits.append(out)
    torch.testing.assert_close(*fits, rtol=1e-3, atol=1e-4)


class RoundedProducts(TorchFunctionMode):
    """What a processor with AMX does under `set_float32_matmul_precision("medium")`."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == "matmul" and args[0].dtype == torch.float32:
            args = [each.bfloat16().float() for each in args]
        return func(*args, **(kwargs or {}))


def test_winograd_stays_exact_where_torch_may_round_its_products(request):
    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "bf16"
    shapes = (4, 16, 8, 8), (16, 16, 3, 3)
    exact = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    (x, weight), y = (tensor.detach().float() for tensor in exact), torch.conv2d(*exact)
    dy = torch.randn_like(y)
    with RoundedProducts():
        found = winograd.gradients(dy.float(), x, weight, 0, [True, True, False])[:2]
        found += (winograd.convolve(x, weight, None, 0),)
    for ours, theirs in zip(found, (*torch.autograd.grad(y, exact, dy), y), strict=True):
        assert (ours - theirs).norm() < 2e-5 * theirs.norm()


class Pooled(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.conv, self.head, self.middle = nn.Conv2d(2, 3, 3), nn.Linear(3, 3), middle

    def forward(self, x):
        return self.head(self.middle(self.conv(x)).square().mean((2, 3)))


def with_skip(h):
    active = h.relu()
    return max_pool2d(active, 2) + active[:, :, ::2, ::2]


def read_again(h):
    view = h[:, :, ::2, ::2]
    return max_pool2d(h.relu_(), 2) + view


def residual(h):
    total = h + h.tanh()
    return (total + 2 * h).relu() * total.sigmoid() + torch.add(h, total, alpha=3) + h.mT.mT


@pytest.mark.parametrize(
    "middle",
    [
        lambda h: max_pool2d(h.relu(), 2),
        lambda h: max_pool2d(h.relu_(), 3, stride=2, padding=1),
        lambda h: max_pool2d(h.relu(), 2).mul_(2).add_(h[:, :, ::2, ::2]),
        lambda h: max_pool2d(h.relu(), 2) + h.sub_(1)[:, :, ::2, ::2],
        lambda h: (pair := max_pool2d(h.relu(), 2, return_indices=True))[0] + pair[1] / 9,
        lambda h: (h + h.mT).relu() + (h.exp() + h.exp().mT),
        with_skip,
        read_again,
        residual,
    ],
)
def test_rewrites_keep_the_gradient(as_if_large, middle):
    way = way_that_equals_the_loop(Pooled(middle).double(), torch.randn(14, 2, 6, 6))
    assert way.startswith("traced")


@pytest.mark.parametrize("name", sorted(set(ARCHITECTURES) - {"branching"}))
def test_rewrites_keep_the_gradient_of_every_net(as_if_large, name):
    assert way_that_equals_the_loop(*example(name, rows=14)).startswith("traced")


@pytest.mark.parametrize("relu", [torch.relu, torch.relu_])
def test_relu_and_its_gradient_see_only_the_pooled_values(as_if_large, relu):
    def function(weight, x):
        weight = weight.detach().requires_grad_()
        value = max_pool2d(relu(torch.conv2d(x, weight)), 2).sum()
        return [value.detach(), *torch.autograd.grad(value, weight)]

    weight, x = torch.randn(3, 2, 3, 3), torch.randn(5, 2, 6, 6)
    replay = Trace(function, [weight], [x], 100).bind([weight])
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        found = replay(x)
    torch.testing.assert_close(found, function(weight, x))
    shapes = {event.name: event.input_shapes[:1] for event in profile.events()}
    assert shapes["aten::relu_"] == shapes["aten::threshold_backward"] == [[5, 3, 2, 2]]


def test_pooling_keeps_its_layout_where_relu_changes_it(as_if_large):
    def function(image, x):
        image = image.detach().requires_grad_()
        value = (max_pool2d(image.expand(5, -1, -1, -1).relu(), 2).mT * x).sum()
        return [value.detach(), *torch.autograd.grad(value, image)]

    image = torch.randn(1, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    x = torch.randn(5, 3, 3, 3)
    replay = Trace(function, [image], [x], 100).bind([image])
    torch.testing.assert_close(replay(x), function(image, x))
