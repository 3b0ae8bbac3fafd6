"""Layers of other libraries, whose tensors do not mean what torch's own do."""

import math

import pytest
import torch
from torch import nn

import bnnkit as bk


class Conv1D(nn.Module):
    """A dense layer that is stored as [inputs, outputs]."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.nf = outputs
        self.weight = nn.Parameter(torch.randn(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class RMSNorm(nn.Module):
    def __init__(self, name, offset, value):
        super().__init__()
        self.name, self.offset = name, offset
        self.register_parameter(name, nn.Parameter(torch.full((4,), value)))
        self.bias = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        normal = x * x.square().mean(-1, keepdim=True).rsqrt()
        return normal * (self.offset + getattr(self, self.name)) + self.bias


class ChannelNorm(nn.GroupNorm):
    def forward(self, x):
        return nn.functional.group_norm(x, 1) * (1 + self.weight.view(1, -1, 1, 1))


class GatedNorm(RMSNorm):
    def forward(self, x, gate):
        return super().forward(x) * gate


@pytest.mark.parametrize("outputs", [2, 8, 32])
def test_a_transposed_dense_layer_gets_hes_std_and_its_own_inputs(outputs):
    prior = bk.priors.Hierarchical(bk.priors.Gaussian(), per="input")
    sites = bk.lift(Conv1D(8, outputs), prior).sites
    assert sites["weight"].std == math.sqrt(2 / 8)
    assert sites["weight.log_input_gain"].shape == (8, 1)


@pytest.mark.parametrize("value", [0.0, 0.4, 1.0])
@pytest.mark.parametrize(("name", "offset"), [("weight", 0), ("weight", 1), ("g", 0), ("g", 1)])
def test_a_norm_layers_factor_is_centred_at_one(name, offset, value):
    sites = bk.lift(RMSNorm(name, offset, value)).sites
    assert sites[name].loc + offset == 1
    assert sites["bias"].loc == 0


def test_so_is_that_of_a_subclass_which_works_on_channels():
    assert bk.lift(ChannelNorm(1, 4)).sites["weight"].loc == 0


def test_a_norm_layer_that_cannot_be_run_alone_is_said_to_be_unknown():
    with pytest.warns(UserWarning, match=r"unknown whether GatedNorm .* 1 \+ weight"):
        bk.lift(GatedNorm("weight", 1, 0.0))
    bk.lift(GatedNorm("weight", 1, 0.0), bk.priors.Gaussian(center="net"))
    assert bk.lift(GatedNorm("weight", 0, 1.0)).sites["weight"].loc == 1
