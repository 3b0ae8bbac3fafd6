"""Exact answers, and comparisons whose tolerance is the Monte-Carlo error."""

import math

import numpy as np
import torch
from torch import nn

import bnnkit as bk
from bnnkit.posterior.arviz_bridge import import_arviz

# Five standard errors: a test of 50 quantities fails by chance once in 30,000 runs.
STANDARD_ERRORS = 5


def linear_regression(rows=64, targets=2):
    """A model with correlated features, its data, and the exact mean and covariance."""
    x = torch.randn(rows, 2, dtype=torch.float64) @ torch.tensor([[1.0, 0.6], [0.0, 0.8]]).double()
    y = x @ torch.randn(2, targets).double() + 0.5 + torch.randn(rows, targets).double()
    noise, std = 0.8, 0.3
    design = torch.cat([x, torch.ones(rows, 1)], dim=1)
    covariance = torch.linalg.inv(design.T @ design / noise**2 + torch.eye(3) / std**2)
    mean = (covariance @ design.T @ y / noise**2).T.flatten()
    net = nn.Linear(2, targets).double()
    bnn = bk.lift(net, bk.priors.Gaussian(std), bk.likelihoods.Gaussian(noise))
    return bnn, (x, y), mean, torch.block_diag(*[covariance] * targets)


def coefficients(weights):
    """The draws of `linear_regression`, in the order of its mean."""
    return torch.cat([weights["weight"], weights["bias"].unsqueeze(-1)], dim=-1).flatten(-2)


def assert_mean_is(values, expected, sd, most_error):
    """`values` is [chains, draws, ...]. `most_error` keeps a poorly mixed run from passing."""
    import xarray

    flat = values.reshape(*values.shape[:2], -1).double().numpy()
    data = xarray.Dataset({"v": (("chain", "draw", "quantity"), flat)})
    ess = np.minimum(import_arviz().ess(data, method="mean")["v"].values, flat[..., 0].size)
    tolerance = STANDARD_ERRORS * np.ravel(sd) / np.sqrt(ess)
    assert tolerance.max() < most_error, f"too few effective draws: {ess.min():.0f}"
    np.testing.assert_array_less(np.abs(flat.mean((0, 1)) - np.ravel(expected)), tolerance)


def assert_gaussian(draws, mean, covariance, most_error=0.2):
    """Whitened draws must have mean 0 and second moments I."""
    z = (draws.double() - mean) @ torch.linalg.inv(torch.linalg.cholesky(covariance)).T
    identity = np.eye(len(mean))
    assert_mean_is(z, 0.0, 1.0, most_error)
    products = z.unsqueeze(-1) * z.unsqueeze(-2)
    assert_mean_is(products, identity, 1 + identity * (math.sqrt(2) - 1), most_error)
