"""The verdict on real runs of the sampler."""

import pytest
import torch
from torch import nn

import bnnkit as bk


@pytest.fixture
def problem():
    """Linear regression with 4 rows and 60 weights: most directions keep the prior's variance."""
    net = nn.Linear(60, 1, bias=False)
    bnn = bk.lift(net, bk.priors.Gaussian(std=1.0), bk.likelihoods.Gaussian(std=3.0))
    return bnn, (torch.randn(4, 60), torch.randn(4))


def run(bnn, data, **options):
    schedule = bk.schedules.Cyclical(cycles=30, epochs=60)
    return bk.sgmcmc(bnn, data, schedule=schedule, momentum=0.8, seed=0, progress=False, **options)


def test_a_healthy_run_converges(problem):
    report = bk.diagnose(run(*problem, lr=0.5, mass=1.0), problem[1])
    assert report.verdict == "converged"
    assert report.diagnostics.temperatures.kinds == ["kinetic", "configurational"]


def test_weights_that_have_not_spread_are_too_cold(problem):
    samples = run(*problem, lr=1e-4, mass=1.0, init="net")
    assert samples.weights["weight"].var() < 0.25
    report = bk.diagnose(samples, problem[1])
    assert report.verdict == "not converged"
    assert "too cold: the configurational" in report.reasons[-1]
    assert "epochs per cycle" in report.reasons[-1]
