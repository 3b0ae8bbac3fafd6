"""What a net's fit to the training rows says: the likelihood's own sites, and a hopeless scale."""

import math

import torch
from torch import Tensor

from bnnkit.data.arrays import padded
from bnnkit.data.batches import Minibatches
from bnnkit.data.weights import padded_targets
from bnnkit.errors import warn
from bnnkit.model.bnn import BNN
from bnnkit.model.network import Weights
from bnnkit.run.context import Run

_MOST_TARGETS = 2**20  # Beyond them, evenly spaced rows stand for all.
_USUAL_SIZES = (0.1, 10.0)  # of targets that a net reaches from a fresh start
_UNEXPLAINED = 0.5  # the share of the targets' variance from which their scale is suspect
_LARGE_COUNT, _MISSED = 100, 0.1  # a mean, and the share of it by which predictions may be off


def site_modes(
    bnn: BNN,
    batches: Minibatches,
    weights: Weights,
    statistics: Weights | None,
    prior_weight: float = 1.0,
) -> dict[str, Tensor]:
    """The mode of the likelihood's own sites given the net as it predicts, by bisection."""
    sites = bnn.likelihood_sites
    outputs, y = _outputs_and_targets(bnn, batches, weights, statistics)
    prior_weight *= len(y) / len(batches.rows)
    reach = -math.log(torch.finfo(bnn.dtype).eps)  # A perfect fit has no mode, and stops here.
    modes = {name: site.loc.double().expand(site.shape) for name, site in sites.items()}
    for name, site in [*sites.items()] * len(sites) ** 2:  # Several sites take turns.
        value, step = site.loc.double().expand(site.shape) + reach / 2, 1.5 * reach
        for _ in range(round(2 * reach)):  # down to the rounding of the net
            with torch.enable_grad():
                leaf = value.clone().requires_grad_()
                fit = bnn.pointwise(outputs, y, modes | {name: leaf}).sum()
                (slope,) = torch.autograd.grad(fit + prior_weight * site.log_prob(leaf), leaf)
            step /= 2
            modes[name] = value = value + step * slope.sign()
    return {name: mode.to(bnn.dtype) for name, mode in modes.items()}


def fit_noise(run: Run, position: Tensor, prior_weight: float = 1.0) -> None:
    """Set the likelihood's own sites, such as inferred noise, to their mode in each row."""
    for weights in map(run.layout.views, position if run.bnn.likelihood_sites else ()):
        modes = site_modes(run.bnn, run.batches, weights, run.statistics(weights), prior_weight)
        for name, mode in modes.items():
            weights[name].copy_(mode)


def warn_of_unscaled_targets(run: Run, flat: Tensor) -> None:
    """Targets far from 1 can be out of a net's reach, and the noise then explains them away."""
    bnn, weights = run.bnn, run.layout.views(flat)
    if not (bnn.likelihood.is_unscaled or bnn.likelihood.has_log_link):
        return
    outputs, y = _outputs_and_targets(bnn, run.batches, weights, run.statistics(weights))
    y, given = bnn.unpack(y, outputs.shape)
    errors = y - bnn.likelihood.moments(outputs, *bnn.likelihood_values(weights))[0]
    counts = torch.ones_like(y) if given is None else given

    def average(values: Tensor) -> Tensor:
        rows = [0] if y.ndim == 2 else list(range(y.ndim))
        return ((counts * values).sum(rows) / counts.sum(rows)).view(-1)

    mean = average(y)
    sd, error = average((y - mean).square()).sqrt(), average(errors.square()).sqrt()
    is_unusual = (sd < _USUAL_SIZES[0]) | (mean.hypot(sd) > _USUAL_SIZES[1])
    is_poor = is_unusual & (sd > 1e-12 * mean.abs()) & (error**2 > _UNEXPLAINED * sd**2)
    fix = "Pass standardize=y_train to the likelihood."
    if bnn.likelihood.has_log_link:  # Counts may be all noise, but a fit must find their mean.
        miss = average(errors).abs()
        is_poor = (mean > _LARGE_COUNT) & (miss > _MISSED * mean) & (miss > 4 * sd / len(y) ** 0.5)
        fix = "Add the log of their mean to the net's output, or run for longer."
    for column in is_poor.nonzero()[:1, 0]:
        warn(
            f"The net fits poorly: its error is {error[column]:.3g}, for targets of mean "
            f"{mean[column]:.3g} and sd {sd[column]:.3g}. They may be too large for the net. " + fix
        )


def _outputs_and_targets(
    bnn: BNN, batches: Minibatches, weights: Weights, statistics: Weights | None
) -> tuple[Tensor, Tensor]:
    outputs, targets = [], []
    for x, y in batches.in_bounded_pieces():
        rows = slice(None, None, 1 + len(batches.rows) * y[0].numel() // _MOST_TARGETS)
        outputs.append(bnn.network(weights, x, "eval", statistics)[rows].double().clone())
        targets.append(y[rows].double())
    return padded(outputs), padded_targets(targets, batches.rows.weighted)
