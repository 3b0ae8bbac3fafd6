"""What the residuals of a regression net say: its noise, and whether it has fitted at all."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from bnnkit.data.batches import Minibatches
from bnnkit.errors import warn
from bnnkit.likelihoods.regression import Regression
from bnnkit.model.bnn import BNN, NOISE
from bnnkit.model.network import Weights
from bnnkit.run.context import Run

_NEWTON_STEPS = 20
_USUAL_SIZES = (0.1, 10.0)  # of targets that a net reaches from a fresh start
_UNEXPLAINED = 0.5  # the share of the targets' variance from which their scale is suspect


def residual_log_noise(
    bnn: BNN, batches: Minibatches, weights: Weights, statistics: Weights | None
) -> tuple[Tensor, int]:
    """The log size of each column's residuals, in float64 on the CPU, and how many each has."""
    site = bnn.sites[NOISE]
    squares, count = torch.zeros(site.size, dtype=torch.float64), 0
    for y, mean in _fits(bnn, batches, weights, statistics):
        squares += (y - mean).square().sum(0)
        count += len(y)
    rounding = site.loc.cpu().double() + math.log(torch.finfo(bnn.dtype).eps)
    return rounding.maximum((squares / count).log() / 2), count  # A perfect fit has no mode.


def best_log_noise(
    run: Run, weights: Weights, statistics: Weights | None, prior_weight: float = 1.0
) -> Tensor:
    """The mode of the log noise, given the residuals of the net as it predicts."""
    site = run.bnn.sites[NOISE]
    log_noise, count = residual_log_noise(run.bnn, run.batches, weights, statistics)
    squares = count * (2 * log_noise).exp()
    centre, precision = site.loc.cpu().double(), prior_weight / site.std**2
    for _ in range(_NEWTON_STEPS):
        misfit = squares * (-2 * log_noise).exp()
        slope = misfit - count - precision * (log_noise - centre)
        log_noise += slope / (2 * misfit + precision)
    return log_noise.to(site.loc)


def fit_noise(run: Run, position: Tensor, prior_weight: float = 1.0) -> None:
    """Set any inferred noise in each row of `position` to its mode."""
    if NOISE in run.bnn.sites:
        for weights in map(run.layout.views, position):
            weights[NOISE].copy_(
                best_log_noise(run, weights, run.statistics(weights), prior_weight)
            )


def warn_of_unscaled_targets(run: Run, flat: Tensor) -> None:
    """Targets far from 1 can be out of a net's reach, and the noise then explains them away."""
    likelihood = run.bnn.likelihood
    if not isinstance(likelihood, Regression) or likelihood.standardize is not None:
        return
    weights = run.layout.views(flat)
    rows, total, squares, misfit = sum(
        torch.stack([torch.ones_like(y), y, y.square(), (y - mean).square()]).sum(1)
        for y, mean in _fits(run.bnn, run.batches, weights, run.statistics(weights))
    )  # type: ignore[misc]
    size, variance = (squares / rows).sqrt(), squares / rows - (total / rows).square()
    is_unusual = (variance < _USUAL_SIZES[0] ** 2) | (size > _USUAL_SIZES[1])
    suspects = is_unusual & (variance > 0) & (misfit / rows > _UNEXPLAINED * variance)
    if suspects.any():
        column = int(suspects.nonzero()[0])
        warn(
            f"The net fits poorly: its error is {(misfit / rows)[column].sqrt():.3g}, for targets "
            f"of mean {(total / rows)[column]:.3g} and sd {variance[column].sqrt():.3g}. Their "
            "scale may be out of its reach. Pass standardize=y_train to the likelihood."
        )


def _fits(
    bnn: BNN, batches: Minibatches, weights: Weights, statistics: Weights | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch's targets and predicted means, as [rows, columns] in float64 on the CPU."""
    likelihood = bnn.likelihood
    assert isinstance(likelihood, Regression)
    for x, y in batches.in_bounded_pieces():
        outputs = bnn.network(weights, x, "eval", statistics)
        mean, _ = likelihood.moments(outputs, weights.get(NOISE))
        columns = y.shape[1] if y.ndim == 2 else 1
        yield y.reshape(-1, columns).cpu().double(), mean.reshape(-1, columns).cpu().double()
