"""The pass over the training data: the curvature, the evidence, and whether the net is trained."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnnkit.data.arrays import padded
from bnnkit.data.batches import Minibatches
from bnnkit.data.weights import packed, padded_targets, per_term, times
from bnnkit.errors import warn
from bnnkit.laplace.blocks import Block, Curvature
from bnnkit.laplace.linearisation import Linearisation, Local, gradients
from bnnkit.laplace.taps import HeadJacobian
from bnnkit.likelihoods.fisher import Fisher, in_runs
from bnnkit.metrics.probabilities import entropy_of
from bnnkit.model.bnn import BNN
from bnnkit.run.residuals import site_modes

_LOG_RANGE = (math.log(1e-10), math.log(1e14))
_PROBE_ROWS = 1000
_PROBE_OUTPUTS = 2**15
# A centre is untrained if it explains little of the targets' entropy or variance, and one Newton
# step would gain much. A random net often explains a tenth by chance.
_UNEXPLAINED_SHARE = 0.8
_UNTRAINED_GAIN = 0.05  # nats per target


@dataclass(frozen=True)
class Evidence:
    """log Z as a function of δ, the precision of the whitened prior, and s, a factor on the noise.

    Attributes:
        eigenvalues: Of the whitened curvature, at s = 1.
        distance: The squared length of the whitened centre.
        log_likelihood: At s = 1.
        residuals: If the noise is inferred, the sum of the squared standardised residuals at s = 1.
        count: Of the targets, by their weights.
    """

    eigenvalues: Tensor
    distance: float
    log_likelihood: float
    residuals: float | None
    count: float

    def __call__(self, precision: float, noise: float = 1.0) -> float:
        fit = self.log_likelihood
        if self.residuals is not None:
            fit += self.residuals / 2 * (1 - noise**-2) - self.count * math.log(noise)
        volume = float((self.eigenvalues / (precision * noise**2)).log1p().sum())
        return fit - (precision * self.distance + volume) / 2

    def best(self) -> tuple[float, float]:
        """δ and s. For each ratio δ s² of the prior to the data, the best s has a closed form."""

        def at(ratio: float) -> tuple[float, float]:
            if self.residuals is None:
                return ratio, 1.0
            variance = (self.residuals + ratio * self.distance) / self.count
            return ratio / variance, math.sqrt(variance)

        return at(_maximiser(lambda ratio: self(*at(ratio))))

    def best_noise(self, precision: float) -> float:
        return 1.0 if self.residuals is None else _maximiser(lambda noise: self(precision, noise))

    def effective_weights(self, precision: float) -> float:
        """How many directions the data rather than the prior decide."""
        return float((self.eigenvalues / (self.eigenvalues + precision)).sum())


def _maximiser(function: Callable[[float], float]) -> float:
    from scipy.optimize import minimize_scalar

    best = minimize_scalar(
        lambda log: -function(math.exp(log)), bounds=_LOG_RANGE, method="bounded"
    )
    return math.exp(best.x)


class Probes(NamedTuple):
    """Training rows from all over the data, with the net's outputs for them."""

    rows: Tensor
    outputs: Tensor
    y: Tensor  # packed with their weights
    pieces: list[tuple[Local, Tensor]]  # kept for a head only, whose Jacobians are its inputs


class Survey(NamedTuple):
    blocks: list[Block]
    evidence: Evidence
    sites: list[Tensor]  # the likelihood's own, which the blocks and evidence assume
    entropy: float  # of a classifier's predictions, summed over the targets
    probes: Probes


def survey(linear: Linearisation, batches: Minibatches, bar: Any) -> Survey:
    bnn, plan = linear.net.bnn, linear.plan
    likelihood = bnn.likelihood.on_logits()
    assumed = _first_sites(linear, batches)
    curvature = Curvature(plan)
    log_likelihood = squares = entropy = torch.zeros((), dtype=torch.float64, device=bnn.device)
    total, probed, kept, places = log_likelihood, 0, [], []
    seen = 0
    order = _spread_out(len(batches.rows), bnn.device)

    def fisher(outputs: Tensor, y: Tensor) -> Fisher:
        # In float64, because a confident net's 1 - p is lost in float32.
        return likelihood.fisher(outputs.double(), unpacked(bnn, y, outputs)[1], *assumed)

    for local, given in linear.pieces(batches.rows.read(order.split(batches.batch_size)), fisher):
        outputs = local.outputs.double()
        y, weights = unpacked(bnn, given, outputs)
        curvature.add(local, _by_run(weights, outputs, plan.dim))
        terms = likelihood.log_prob(outputs, y, *assumed)
        log_likelihood = log_likelihood + times(weights.double(), terms).sum()
        if likelihood.is_quadratic:
            mean, noise = likelihood.moments(outputs, *assumed)
            squares = squares + (weights * ((y - mean) / noise).square()).sum()
        elif likelihood.task == "classification":
            entropy = entropy + (weights * entropy_of(likelihood.log_probs(outputs))).sum()
        total = total + per_term(weights, terms.ndim).double().sum()
        room = min(_PROBE_ROWS, max(1, _PROBE_OUTPUTS // outputs[0].numel())) - probed
        if room > 0 and len(rows := weights.reshape(len(y), -1).any(1).nonzero()[:room, 0]):
            kept.append(_some_rows(local, packed(y, weights), rows, plan.is_head))
            places.append(order[seen + rows])
            probed += len(rows)
        seen += len(y)
        bar.update(len(y))

    count = float(total)
    blocks, fit, residuals = curvature.blocks(bnn.dtype), float(log_likelihood), None
    if not math.isfinite(fit):
        raise ValueError(
            "The net gives some training target a probability of zero, or an output that is not "
            "finite. Check that the inputs and labels are as they were in training."
        )
    if assumed and likelihood.is_quadratic:
        # The curvature is proportional to 1 / noise², so the noise can be put right afterwards.
        variance = max(float(squares) / count, torch.finfo(bnn.dtype).eps ** 2)
        residuals = float(squares) / variance
        fit += (float(squares) - residuals - count * math.log(variance)) / 2
        blocks = [block._replace(eigenvalues=block.eigenvalues / variance) for block in blocks]
        assumed = [site + math.log(variance) / 2 for site in assumed]
    eigenvalues = torch.cat([block.eigenvalues.flatten() for block in blocks])
    distance = float(_whitened_centre(linear).double().square().sum())
    probes = Probes(
        torch.cat(places),
        padded([local.outputs for local, _ in kept]),
        padded_targets([y for _, y in kept], weighted=True),
        kept if plan.is_head else [],
    )
    evidence = Evidence(eigenvalues, distance, fit, residuals, count)
    return Survey(blocks, evidence, assumed, float(entropy), probes)


def unpacked(bnn: BNN, y: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The targets and their weights, which are 1 if they have none."""
    y, weights = bnn.unpack(y, outputs.shape)
    return y, torch.ones_like(y, dtype=bnn.dtype) if weights is None else weights


def warn_if_untrained(linear: Linearisation, batches: Minibatches, found: Survey) -> None:
    """A net that is no better than a constant may be right, so its gradient is asked too."""
    net, likelihood = linear.net, linear.net.bnn.likelihood.on_logits()
    outputs, (y, weights) = found.probes.outputs, found.probes.y.unbind(-1)
    if (likelihood.unexplained(outputs, y, weights, *found.sites) < _UNEXPLAINED_SHARE).any():
        return
    leaves = net.leaves(linear.plan.sites)
    totals = [torch.zeros_like(leaf) for leaf in leaves.values()]
    with torch.enable_grad():
        for x, given in batches.in_bounded_pieces():
            y, weights = unpacked(net.bnn, given, outputs := net(x, leaves))
            terms = times(weights, likelihood.log_prob(outputs, y, *found.sites))
            grads = gradients(terms, list(leaves.values()), torch.ones_like(terms))
            totals = [total + grad for total, grad in zip(totals, grads, strict=True)]
    whitened = [
        linear.whitening[n].gradient(g).flatten() for n, g in zip(leaves, totals, strict=True)
    ]
    slope = torch.cat(whitened) - _whitened_centre(linear)
    parts = slope.split([block.eigenvalues.numel() for block in found.blocks])
    gain = sum(
        float((block.to_eigenbasis(part).square() * block.variances(1.0).flatten()).sum()) / 2
        for block, part in zip(found.blocks, parts, strict=True)
    )
    by_chance = 1 + found.evidence.effective_weights(1.0) / 2  # what fitting the noise gains
    if gain > by_chance + _UNTRAINED_GAIN * found.evidence.count:
        warn(
            "The net looks untrained: on the training data it does little better than a constant, "
            "and its weights are far from an optimum. Laplace does not train. Lift a trained net, "
            "or pass at=bk.train(bnn, data)."
        )


def _first_sites(linear: Linearisation, batches: Minibatches) -> list[Tensor]:
    """Their values take a pass, but for one noise of a quadratic likelihood: it is set later."""
    bnn, is_quadratic = linear.net.bnn, linear.net.bnn.likelihood.is_quadratic
    values = {name: site.loc.expand(site.shape) for name, site in bnn.likelihood_sites.items()}
    if any(len(value) > 1 or not is_quadratic for value in values.values()):
        values = site_modes(bnn, batches, *linear.net.centre, prior_weight=float(not is_quadratic))
    return [value.double() for value in values.values()]


def _whitened_centre(linear: Linearisation) -> Tensor:
    sites, weights = linear.net.bnn.sites, linear.net.weights
    each = [w.from_weights(weights[name] - sites[name].loc) for name, w in linear.whitening.items()]
    return torch.cat([z.flatten() for z in each])


def _spread_out(rows: int, device: torch.device) -> Tensor:
    """An order whose every beginning is a fair sample, even of data that is sorted by class."""
    golden_ratio = (1 + math.sqrt(5)) / 2
    return (torch.arange(rows, dtype=torch.float64) * golden_ratio).frac().argsort().to(device)


def _by_run(weights: Tensor, outputs: Tensor, dim: int) -> Tensor:
    """The mean weight of the targets of each run of outputs, as [rows, positions]."""
    rows, positions, _ = in_runs(outputs, dim).shape
    if weights.shape == outputs.shape:
        return in_runs(weights, dim).mean(2)
    if weights[0].numel() % positions:  # The targets do not follow the runs.
        return weights.reshape(rows, -1).mean(1, keepdim=True).expand(rows, positions)
    return weights.reshape(rows, positions, -1).mean(2)


def _some_rows(local: Local, y: Tensor, rows: Tensor, is_head: bool) -> tuple[Local, Tensor]:
    heads = [HeadJacobian(None, j.inputs[rows]) for j in local.jacobians if is_head]
    return Local(local.outputs[rows], heads), y[rows]
