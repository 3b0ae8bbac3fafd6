"""Scores of real-valued predictions. Each is a mean over all predicted values, in the units of y.

`mean` is shaped like `y`, or has one more leading dimension for the draws of an equal mixture.
`std` is one number or is shaped like `mean`, where a size of 1 stands for all.
"""

import torch
from torch import Tensor

from bnnkit.data.arrays import as_tensor, check_finite
from bnnkit.data.labels import real_targets
from bnnkit.metrics.mixture import GaussianMixture, check_level


def rmse(mean: object, y: object) -> float:
    """Root of the mean squared error of the predictive mean.

    Examples:
        >>> bk.metrics.rmse([1.0, 2.0], [3.0, 0.0])
        2.0
    """
    mixture, targets = _mixture_and_targets(mean, 1.0, y)
    return float((mixture.mean() - targets).square().mean().sqrt())


def gaussian_nll(mean: object, std: object, y: object) -> float:
    """Negative log density of y, in nats, under a Gaussian or a mixture of them.

    Examples:
        >>> round(bk.metrics.gaussian_nll([0.0], 1.0, [0.0]), 4)
        0.9189
    """
    mixture, targets = _mixture_and_targets(mean, std, y)
    return float(-mixture.log_density(targets).mean())


def coverage(mean: object, std: object, y: object, *, level: float = 0.9) -> float:
    """Share of y inside the central interval that should hold `level` of it.

    Examples:
        >>> bk.metrics.coverage([0.0, 0.0], 1.0, [1.0, 2.0])
        0.5
    """
    level = check_level(level)
    mixture, targets = _mixture_and_targets(mean, std, y)
    return float(mixture.covers(targets, level).double().mean())


def crps(mean: object, std: object, y: object) -> float:
    """Continuous ranked probability score: the absolute error's counterpart for distributions.

    Examples:
        >>> round(bk.metrics.crps([0.0], 1.0, [0.0]), 4)
        0.2337
    """
    mixture, targets = _mixture_and_targets(mean, std, y)
    return float(mixture.crps(targets).mean())


def _mixture_and_targets(mean: object, std: object, y: object) -> tuple[GaussianMixture, Tensor]:
    draws, noise, targets = (
        _finite(values, name) for values, name in ((mean, "mean"), (std, "std"), (y, "y"))
    )
    if noise.min() <= 0:
        raise ValueError(f"std must be positive, got {float(noise.min()):g}.")
    if noise.numel() == draws.numel() and noise.squeeze().shape == draws.squeeze().shape:
        noise = noise.reshape(draws.shape)
    elif noise.numel() == 1:
        noise = noise.reshape(())
    elif noise.ndim != draws.ndim or any(
        size not in (1, full) for size, full in zip(noise.shape, draws.shape, strict=True)
    ):
        raise ValueError(
            f"std has shape {tuple(noise.shape)} and mean has shape {tuple(draws.shape)}. Give one "
            "number, or the shape of mean with 1 for each dimension that shares a std."
        )
    if draws.ndim == 1 or (len(draws), draws.numel()) == (len(targets), targets.numel()):
        draws = draws[None]
    mixture = GaussianMixture(draws, noise)
    return mixture, real_targets(targets, mixture.shape)


def _finite(values: object, name: str) -> Tensor:
    tensor = torch.atleast_1d(as_tensor(values, name).cpu())
    if tensor.numel() == 0:
        raise ValueError(f"{name} is empty. Give at least one row.")
    check_finite(tensor, name)
    return tensor
