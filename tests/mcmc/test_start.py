"""Fresh starts are as wide as the prior allows, and find the data."""

import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.schedules import Cyclical


class Sine(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequency = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return (self.frequency * x).sin()


def test_chains_start_as_far_apart_as_a_wide_prior():
    x = torch.linspace(-3, 3, 60)[:, None]
    y = (4 * x).sin() + 0.1 * torch.randn(60, 1)
    bnn = bk.lift(Sine(), bk.priors.Gaussian(5.0), bk.likelihoods.Gaussian(0.1))
    samples = bk.sgmcmc(bnn, (x, y), chains=64, schedule=Cyclical(2, 50), seed=0, progress=False)
    last = samples.weights["frequency"][:, -1, 0]
    assert last.std() > 3.5  # The prior has 5, with a standard error of 0.44.
    assert ((last - 4).abs() < 0.05).any()


@pytest.mark.parametrize("sampler", ["langevin", "isokinetic"])
def test_a_deep_narrow_heteroscedastic_net_finds_the_data(sampler):
    x = torch.randn(400, 4)
    mean = (2 * x[:, 0]).sin() + x[:, 1] * x[:, 2]
    y = mean + 0.1 * torch.randn(400)
    net = bk.nets.fcnn(4, 2, width=16, depth=5)
    bnn = bk.lift(net, likelihood=bk.likelihoods.Heteroscedastic(standardize=y))
    options = {"sampler": sampler, "schedule": Cyclical(4, 1000), "seed": 0, "progress": False}
    samples = bk.sgmcmc(bnn, (x, y), **options)
    for chain in range(4):
        outputs = samples.net(chain, -1)(x)[:, 0].detach() * y.std() + y.mean()
        assert (outputs - mean).square().mean().sqrt() < 0.4 * mean.std()


def test_a_start_that_overfits_pure_noise_is_no_blow_up():
    x, y = torch.randn(30, 5), torch.randn(30)
    bnn = bk.lift(bk.nets.fcnn(5, 1, width=50), likelihood=bk.likelihoods.Gaussian(standardize=y))
    samples = bk.sgmcmc(bnn, (x, y), schedule=Cyclical(6, 1500), seed=0, progress=False)
    assert samples.settings["retries"] == 0
    assert samples.weights["log_noise"].exp().median() > 0.1
