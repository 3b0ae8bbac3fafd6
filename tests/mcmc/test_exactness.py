"""The public sampler, with its own tuning, against posteriors that are known."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader

import bnnkit as bk
from bnnkit.schedules import Constant, Cyclical
from tests.oracles import assert_gaussian, assert_mean_is, coefficients, linear_regression

QUIET = {"seed": 0, "progress": False}


@pytest.mark.parametrize("temperature", [1.0, 0.1])
@pytest.mark.parametrize(
    ("path", "chains", "schedule"),
    [
        ("C++ kernel", 50, Cyclical(43, 100, burn_in=3)),
        ("C++ kernel", 50, Constant(4000, draws=40)),
        ("traced", 100, Cyclical(14, 60, burn_in=2)),
    ],
)
def test_linear_regression_in_minibatches(path, chains, schedule, temperature):
    bnn, data, mean, covariance = linear_regression()
    options = {"chains": chains, "schedule": schedule, "batch_size": 24, **QUIET}
    bnn = bnn.double() if path == "traced" else bnn.float()
    samples = bk.sgmcmc(bnn, data, temperature=temperature, **options)
    assert samples.settings["gradient"] == path
    assert_gaussian(coefficients(samples.weights), mean, temperature * covariance, 0.25)


@pytest.mark.parametrize(
    "options",
    [
        {"compile": False, "chains": 2, "schedule": Constant(3000, draws=500, burn_in=100)},
        {"momentum": 0.0, "chains": 100, "schedule": Constant(4000, draws=30)},
        {"momentum": 0.97, "refresh": 6, "chains": 100, "schedule": Constant(4000, draws=30)},
        {"chains": 40},
    ],
    ids=["loop", "sgld", "sparse refresh", "defaults"],
)
def test_linear_regression_on_other_paths(options):
    bnn, data, mean, covariance = linear_regression(targets=1)
    samples = bk.sgmcmc(bnn.float(), data, **options, **QUIET)
    assert_gaussian(coefficients(samples.weights), mean, covariance, most_error=0.4)


@pytest.mark.parametrize(("batch_size", "lr", "temperature"), [(None, 0.8, 0.1), (24, 0.1, 1.0)])
def test_metropolis_removes_the_bias_of_a_long_step(batch_size, lr, temperature):
    bnn, data, mean, covariance = linear_regression(targets=1)
    options = {"lr": lr, "mass": 1, "momentum": 0.9, "batch_size": batch_size, "chains": 100}
    options |= {"temperature": temperature, "schedule": Constant(700, draws=30), **QUIET}
    plain, corrected = (
        bk.sgmcmc(bnn.float(), data, metropolis=m, **options) for m in (False, True)
    )
    assert_gaussian(coefficients(corrected.weights), mean, temperature * covariance)
    assert 0.3 < corrected.stats["acceptance"].mean() < 0.95
    with pytest.raises(AssertionError, match="not strictly ordered"):
        assert_gaussian(coefficients(plain.weights), mean, temperature * covariance)


def test_metropolis_tunes_its_step_to_accept_four_in_five():
    bnn, data, mean, covariance = linear_regression()
    schedule = Constant(2000, draws=40, burn_in=1000)
    samples = bk.sgmcmc(bnn.float(), data, chains=50, metropolis=True, schedule=schedule, **QUIET)
    assert samples.stats["acceptance"].mean() == pytest.approx(0.8, abs=0.1)
    assert_gaussian(coefficients(samples.weights), mean, covariance)


def prior_draws(layer, x, prior, chains=8):
    """With inputs of zero and no bias, the likelihood is flat."""
    bnn = bk.lift(nn.Sequential(layer, nn.Flatten()), prior, bk.likelihoods.Gaussian(1.0))
    data = x, torch.zeros(len(x))
    return bk.sgmcmc(bnn, data, chains=chains, schedule=Cyclical(8, 400, burn_in=1), **QUIET)


@pytest.mark.parametrize(
    ("prior", "law"),
    [
        (bk.priors.Gaussian(0.5), stats.norm(scale=0.5)),
        (bk.priors.Laplace(0.5), stats.laplace(scale=0.5 / math.sqrt(2))),
        (bk.priors.StudentT(std=0.5), stats.t(3, scale=0.5 / math.sqrt(3))),
    ],
)
def test_a_flat_likelihood_gives_the_prior(prior, law):
    samples = prior_draws(nn.Linear(200, 1, bias=False), torch.zeros(4, 200), prior)
    draws = samples.weights["0.weight"].squeeze(2).transpose(1, 2).flatten(0, 1)  # all independent
    levels = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])
    below = draws.unsqueeze(-1) < torch.from_numpy(law.ppf(levels))
    assert_mean_is(below, levels, np.sqrt(levels * (1 - levels)), most_error=0.03)


def test_a_flat_likelihood_gives_the_matern_prior():
    layer = nn.Conv2d(480, 1, (2, 3), bias=False)
    prior = bk.priors.Matern(1.5, std=0.5)
    samples = prior_draws(layer, torch.zeros(2, 480, 2, 3), prior, chains=1)
    filters = samples.weights["0.weight"].view(1, 7, 480, 6).transpose(1, 2).flatten(0, 1)
    covariance = 0.25 * torch.from_numpy(samples.bnn.sites["0.weight"].prior.correlation)
    assert_gaussian(filters, torch.zeros(6), covariance)


def test_minibatches_of_a_loader_are_scaled_to_all_rows():
    y = torch.randn(1000) + 1
    loader = DataLoader(list(zip(torch.ones(1000, 1), y, strict=True)), batch_size=10)
    bnn = bk.lift(nn.Linear(1, 1, bias=False), bk.priors.Gaussian(1.0), bk.likelihoods.Gaussian(1))
    samples = bk.sgmcmc(bnn, loader, chains=8, schedule=Cyclical(11, 8, burn_in=1), **QUIET)
    # The tolerance on the variance is 80%. Unscaled batches would be off by 9,000%.
    mean, covariance = y.sum().view(1) / 1001, torch.tensor([[1 / 1001]]).double()
    assert_gaussian(samples.weights["weight"].flatten(2), mean, covariance, most_error=1.2)


@pytest.mark.filterwarnings("ignore:The net fits poorly")  # It has nothing to fit.
def test_inferred_noise_matches_quadrature_in_each_column():
    y = torch.randn(30, 2) * torch.tensor([0.01, 100.0])
    bnn = bk.lift(nn.Linear(1, 2, bias=False), likelihood=bk.likelihoods.Gaussian())
    data = torch.zeros(30, 1), y
    samples = bk.sgmcmc(bnn, data, chains=100, schedule=Cyclical(12, 200), **QUIET)
    grid = torch.linspace(-8, 8, 8001, dtype=torch.float64).unsqueeze(1)
    log_density = -30 * grid - y.square().sum(0) / 2 / (2 * grid).exp() - (grid + 1) ** 2 / 8
    density = log_density.softmax(0)
    mean = (density * grid).sum(0)
    sd = (density * (grid - mean) ** 2).sum(0).sqrt()
    assert_mean_is((samples.weights["log_noise"] - mean) / sd, 0.0, 1.0, most_error=0.2)


def test_recorded_temperatures_read_t_and_notice_a_step_too_short():
    bnn, data, *_ = linear_regression()
    options = {"chains": 100, "temperature": 0.5, "schedule": Cyclical(12, 150), **QUIET}
    samples = bk.sgmcmc(bnn.float(), data, **options)
    sd = 0.5 * np.sqrt([2 / 4, 2 / 2])
    assert_mean_is(samples.stats["kinetic_temperature"], 0.5, sd, most_error=0.1)
    # Correlated weights widen the spread of each tensor's share.
    readings = samples.stats["configurational_temperature"]
    assert_mean_is(readings, 0.5, readings.std((0, 1)), most_error=0.12)
    stuck = bk.sgmcmc(bnn, data, lr=1e-7, init=samples, **options | {"temperature": 2.0})
    assert stuck.stats["configurational_temperature"].mean() < 1.0
