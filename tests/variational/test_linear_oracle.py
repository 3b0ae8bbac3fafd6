"""Bayesian linear regression, where the best guide of each family is known."""

import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal
from torch.utils.data import DataLoader, TensorDataset

import bnnkit as bk
from tests.oracles import linear_regression

# The parameters end up as averages over some 300 steps of one draw each, whose gradients have a
# spread of about 1 in posterior units. So errors are near 1 / sqrt(300) = 0.06, less for a log sd.
CHAINS = 8
MOST_ERROR = 5 * 0.06 / CHAINS**0.5
OPTIONS = {"chains": CHAINS, "batch_size": None, "seed": 0, "progress": False}
CYCLICAL = bk.schedules.Cyclical(1, 1500)


def mean_and_covariance(fit):
    guides = [fit.guide(chain) for chain in range(fit.chains)]
    means = torch.stack([guide.loc.detach() for guide in guides])
    return means.mean(0), torch.stack([guide.covariance() for guide in guides]).mean(0)


@pytest.mark.parametrize("schedule", [CYCLICAL, bk.schedules.Constant(1500)])
def test_mean_field_finds_the_exact_mean_and_the_inverse_diagonal_precision(schedule):
    bnn, data, mean, covariance = linear_regression(targets=1)
    fit = bk.svi(bk.guides.mean_field(bnn), data, schedule=schedule, **OPTIONS)
    found, spread = mean_and_covariance(fit)
    best = 1 / covariance.inverse().diagonal()
    assert (best / covariance.diagonal()).min() < 1 - 2 * MOST_ERROR  # so the two are told apart
    assert ((found - mean).abs() < MOST_ERROR * best.sqrt()).all()
    assert (spread.diagonal() / best - 1).abs().max() < MOST_ERROR


def test_full_rank_finds_the_exact_covariance_and_the_evidence():
    bnn, (x, y), mean, covariance = linear_regression(targets=1)
    fit = bk.svi(bk.guides.low_rank(bnn, rank=3), (x, y), schedule=CYCLICAL, **OPTIONS)
    found, spread = mean_and_covariance(fit)
    whiten = torch.linalg.cholesky(covariance).inverse()
    assert (whiten @ (found - mean)).abs().max() < MOST_ERROR
    assert (whiten @ spread @ whiten.T - torch.eye(3)).abs().max() < MOST_ERROR

    marginal = 0.3**2 * (x @ x.T + 1) + 0.8**2 * torch.eye(len(x))
    evidence = MultivariateNormal(x.new_zeros(len(x)), marginal).log_prob(y[:, 0])
    last = fit.trace.elbo[:, -20:]
    error = last.std() / last.numel() ** 0.5
    assert error < 0.04
    assert abs(last.mean() - evidence) < 5 * error


@pytest.mark.parametrize(("as_loader", "kl_weight"), [(False, 1.0), (True, 0.25)])
def test_minibatches_count_as_the_whole_data(as_loader, kl_weight):
    x, y = torch.ones(1000, 1), 2 + torch.randn(1000)
    net = nn.Linear(1, 1, bias=False)
    bnn = bk.lift(net, bk.priors.Gaussian(1.0), bk.likelihoods.Gaussian(1.0))
    data = DataLoader(TensorDataset(x, y), batch_size=10) if as_loader else (x, y)
    options = OPTIONS | {"batch_size": "auto" if as_loader else 10, "kl_weight": kl_weight}
    fit = bk.svi(bk.guides.mean_field(bnn), data, schedule=bk.schedules.Cyclical(1, 25), **options)
    # Gradients are sqrt(100) times as noisy here. Unscaled batches would give 0.30, not 0.032.
    sd = mean_and_covariance(fit)[1].sqrt().item()
    assert sd == pytest.approx((1 + 1000 / kl_weight) ** -0.5, rel=0.3)
