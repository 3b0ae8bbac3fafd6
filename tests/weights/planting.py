"""Layers whose weights come from a known law."""

import numpy as np
import torch
from sklearn.gaussian_process.kernels import Matern
from torch import nn


def holding(values, kind=None):
    """A layer without a bias whose weight is `values`."""
    weight = torch.as_tensor(np.asarray(values), dtype=torch.float64)
    kind = kind or {2: nn.Linear, 3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}[weight.ndim]
    sizes = weight.shape[1], weight.shape[0], *([weight.shape[2:]] if weight.ndim > 2 else [])
    layer = kind(*sizes, bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


def matern(kernel, lengthscale):
    """The correlation of the taps and its derivative by the log lengthscale, from scikit-learn."""
    taps = np.array(list(np.ndindex(*kernel)), dtype=float)
    correlation, derivative = Matern(lengthscale, nu=0.5)(taps, eval_gradient=True)
    return correlation, derivative[..., 0]


def matern_filters(rng, shape, lengthscale, std=0.1):
    correlation, _ = matern(shape[2:], lengthscale)
    # Not the default SVD, whose basis for equal eigenvalues differs between machines.
    centre = np.zeros(len(correlation))
    draws = rng.multivariate_normal(centre, correlation, shape[:2], method="cholesky")
    return std * draws.reshape(shape)
