"""The inferred noise that suits given weights."""

import torch
from torch import Tensor

from bnnkit.engine.run import Run
from bnnkit.likelihoods.regression import Gaussian
from bnnkit.model.bnn import NOISE
from bnnkit.model.network import Weights

_NEWTON_STEPS = 20


def best_log_noise(
    run: Run, weights: Weights, statistics: Weights | None, prior_weight: float = 1.0
) -> Tensor:
    """The mode of the log noise, given the residuals of the net as it predicts."""
    site, likelihood = run.bnn.sites[NOISE], run.bnn.likelihood
    assert isinstance(likelihood, Gaussian)
    squares, count = torch.zeros(site.size, dtype=torch.float64), 0
    for x, y in run.batches.in_order():
        mean, _ = likelihood.moments(run.bnn.network(weights, x, "eval", statistics), site.loc)
        residuals = (y - mean).reshape(-1, site.size).cpu().double()
        squares += residuals.square().sum(0)
        count += len(residuals)
    centre, precision = site.loc.cpu().double(), prior_weight / site.std**2
    rounding = torch.finfo(run.bnn.dtype).eps * centre.exp()  # a perfect fit has no mode
    squares = squares.maximum(count * rounding.square())
    log_noise = (squares / count).log() / 2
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
