"""Every method finds the posterior of a linear regression, on each real device."""

import torch

import bnnkit as bk
from tests.devices.methods import QUIET
from tests.oracles import assert_gaussian, coefficients, linear_regression


def drawn(posterior, count):
    return coefficients(posterior.sample(count, seed=0)).cpu().view(4, count // 4, -1)


def test_sgmcmc_and_its_predictions(real_device):
    bnn, (x, y), mean, covariance = linear_regression(targets=1)
    schedule = bk.schedules.Constant(500, draws=20)
    options = {"chains": 200, "batch_size": 24, "device": real_device}
    samples = bk.sgmcmc(bnn, (x, y), schedule=schedule, **options, **QUIET)
    assert samples.weights["weight"].device.type == real_device
    draws = coefficients(samples.weights).cpu()
    assert_gaussian(draws, mean, covariance, most_error=0.3)
    design = torch.cat([x, torch.ones(len(x), 1)], dim=1)
    torch.testing.assert_close(samples.predict(x).draws[..., 0], draws.flatten(0, 1) @ design.T)


def test_svi(real_device):
    bnn, data, mean, covariance = linear_regression(targets=1)
    guide, schedule = bk.guides.low_rank(bnn, rank=3), bk.schedules.Cyclical(1, 1500)
    fit = bk.svi(guide, data, schedule=schedule, chains=8, device=real_device, **QUIET)
    assert_gaussian(drawn(fit, 800), mean, covariance, most_error=0.35)


def test_training_and_laplace(real_device):
    bnn, data, mean, covariance = linear_regression(targets=1)
    options = {"device": real_device, **QUIET}
    centre = bk.train(bnn, data, epochs=400, lr=0.05, prior_weight=1.0, **options)
    torch.testing.assert_close(coefficients(centre.weights).cpu()[0, 0], mean, rtol=0, atol=1e-4)
    fit = bk.guides.laplace(bnn, data, structure="full", at=centre, tune=None, **options)
    assert_gaussian(drawn(fit, 800), mean, covariance, most_error=0.35)
