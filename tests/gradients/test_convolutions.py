"""Winograd's convolutions against torch's in float64, and rewritten traces against the loop."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import max_pool2d

import bnnkit as bk
from bnnkit.gradients.native import winograd
from bnnkit.gradients.traced import rewrites
from bnnkit.gradients.traced.replay import Trace
from tests.architectures import ARCHITECTURES, example
from tests.gradients.test_paths import gradients, way_that_equals_the_loop

CHANNELS, SIDES = st.sampled_from([16, 32, 48, 128]), st.integers(3, 13)


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(rewrites, "_LARGE", 1)
    monkeypatch.setattr("bnnkit.gradients.gradient._TINY_CONVOLUTIONS", 0)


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
    with torch.profiler.profile(record_shapes=True) as profile:
        found = replay(x)
    torch.testing.assert_close(found, function(weight, x))
    shapes = {event.name: event.input_shapes[:1] for event in profile.events()}
    assert shapes["aten::relu_"] == shapes["aten::threshold_backward"] == [[5, 3, 2, 2]]
