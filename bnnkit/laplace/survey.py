"""The pass over the training data: the curvature, the evidence, and whether the net is trained."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnnkit.data.batches import Minibatches
from bnnkit.errors import warn
from bnnkit.laplace.blocks import Block, Curvature
from bnnkit.laplace.linearisation import Linearisation, Local, gradients
from bnnkit.laplace.taps import HeadJacobian
from bnnkit.likelihoods.fisher import Fisher
from bnnkit.metrics.probabilities import entropy_of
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
        count: Of the targets.
    """

    eigenvalues: Tensor
    distance: float
    log_likelihood: float
    residuals: float | None
    count: int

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
    y: Tensor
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
    count, probed, kept = 0, 0, []
    order = _spread_out(len(batches.rows), bnn.device)

    def fisher(outputs: Tensor) -> Fisher:
        # In float64, because a confident net's 1 - p is lost in float32.
        return likelihood.fisher(outputs.double(), *assumed)

    for local, y in linear.pieces(batches.rows.read(order.split(batches.batch_size)), fisher):
        curvature.add(local)
        outputs = local.outputs.double()
        log_likelihood = log_likelihood + likelihood.log_prob(outputs, y, *assumed).sum()
        if likelihood.is_quadratic:
            mean, noise = likelihood.moments(outputs, *assumed)
            squares = squares + ((y - mean) / noise).square().sum()
        elif likelihood.task == "classification":
            entropy = entropy + entropy_of(likelihood.log_probs(outputs)).sum()
        count += y.numel()
        room = min(_PROBE_ROWS, max(1, _PROBE_OUTPUTS // outputs[0].numel())) - probed
        if room > 0:
            kept.append(_first_rows(local, y, room, plan.is_head))
            probed += len(kept[-1][1])
        bar.update(len(y))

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
        order[:probed],
        torch.cat([local.outputs for local, _ in kept]),
        torch.cat([y for _, y in kept]),
        kept if plan.is_head else [],
    )
    evidence = Evidence(eigenvalues, distance, fit, residuals, count)
    return Survey(blocks, evidence, assumed, float(entropy), probes)


def warn_if_untrained(linear: Linearisation, batches: Minibatches, found: Survey) -> None:
    """A net that is no better than a constant may be right, so its gradient is asked too."""
    net, likelihood = linear.net, linear.net.bnn.likelihood.on_logits()
    probes = found.probes
    if (likelihood.unexplained(probes.outputs, probes.y, *found.sites) < _UNEXPLAINED_SHARE).any():
        return
    leaves = net.leaves(linear.plan.sites)
    totals = [torch.zeros_like(leaf) for leaf in leaves.values()]
    with torch.enable_grad():
        for x, y in batches.in_bounded_pieces():
            terms = likelihood.log_prob(net(x, leaves), y, *found.sites)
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


def _first_rows(local: Local, y: Tensor, count: int, is_head: bool) -> tuple[Local, Tensor]:
    heads = [HeadJacobian(None, j.inputs[:count]) for j in local.jacobians if is_head]
    return Local(local.outputs[:count], heads), y[:count]
