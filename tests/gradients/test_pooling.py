"""The C++ max-pooling against torch's, which it must equal exactly."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import max_pool2d, max_unpool2d

import bnnkit as bk
from bnnkit.gradients.native import pooling
from tests.gradients.test_paths import gradients, way_that_equals_the_loop

pytestmark = pytest.mark.usefixtures("as_if_large")
SIDES, DTYPES = st.integers(2, 9), st.sampled_from([torch.float32, torch.bfloat16])
EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}


@settings(max_examples=60, deadline=None)
@given(st.tuples(st.integers(1, 4), st.integers(1, 70), SIDES, SIDES), DTYPES, st.integers(0, 99))
def test_pooling_equals_torch_with_ties_and_nan(size, dtype, seed):
    torch.manual_seed(seed)
    values = torch.tensor([-torch.inf, -2.5, -1, 0, 0.3, 7, torch.inf, torch.nan], dtype=dtype)
    x = values[torch.randint(len(values), size)].requires_grad_()
    expected = max_pool2d(x, 2)
    dy = torch.randn_like(expected)
    y, places = pooling.pool(x.detach())
    torch.testing.assert_close(y, expected, **EXACT)
    (dx,) = torch.autograd.grad(expected, x, dy)
    torch.testing.assert_close(pooling.unpool(dy, places, size), dx, **EXACT)


class Pooled(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.conv, self.head, self.middle = nn.Conv2d(2, 16, 3), nn.Linear(16, 3), middle

    def forward(self, x):
        h = self.middle(self.conv(x))
        return self.head((h * torch.arange(h.shape[-1])).tanh().mean((2, 3)))


@pytest.mark.parametrize(
    ("middle", "suits"),
    [
        (lambda h: max_pool2d(h, 2), True),
        (lambda h: max_pool2d(h.relu(), (2, 2), stride=(2, 2)), True),
        (lambda h: max_pool2d(max_pool2d(h.relu_(), 2), 2), True),
        (lambda h: max_pool2d(h[:, :, 1:], 2).mul_(2), True),
        (lambda h: max_pool2d(h, 3), False),
        (lambda h: max_pool2d(h, (2, 1)), False),
        (lambda h: max_pool2d(h, 2, stride=1), False),
        (lambda h: max_pool2d(h, 2, padding=1), False),
        (lambda h: max_pool2d(h, 2, dilation=2), False),
        (lambda h: max_pool2d(h, 2, ceil_mode=True), False),
        (lambda h: (pair := max_pool2d(h, 2, return_indices=True))[0] + pair[1] / 99, False),
        (lambda h: max_unpool2d(*max_pool2d(h[..., 1:], 2, return_indices=True), 2), False),
    ],
)
def test_pooling_takes_only_what_it_computes(middle, suits):
    way = way_that_equals_the_loop(Pooled(middle), torch.randn(14, 2, 8, 9))
    assert way.startswith("traced")
    assert ("C++ pooling" in way) == suits


def test_pooling_serves_bf16():
    bnn = bk.lift(Pooled(lambda h: max_pool2d(h.relu(), 2)))
    data = torch.randn(14, 2, 8, 9), torch.arange(14) % 3
    (ours, way), (loop, _) = (
        gradients(bnn, data, precision="bf16", compile=compile) for compile in (True, False)
    )
    assert "C++ pooling" in way
    torch.testing.assert_close(ours, loop, rtol=0.02, atol=0.02)  # a few roundings of 2⁻⁸
