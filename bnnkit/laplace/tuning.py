"""The prior precision and noise by their predictions: on validation rows, or on training rows."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bnnkit.data.batches import Minibatches
from bnnkit.data.weights import times
from bnnkit.laplace import links
from bnnkit.laplace.blocks import Spread, spread_of
from bnnkit.laplace.leave_one_out import Errors
from bnnkit.laplace.linearisation import Linearisation, Local
from bnnkit.laplace.survey import Evidence, Survey, unpacked
from bnnkit.metrics.probabilities import entropy_of

# All are factors on the precision that maximises the evidence.
_VALIDATION_GRID = [10 ** (exponent / 4) for exponent in range(-12, 25)]
_ADJUSTMENT_GRID = [10.0**exponent for exponent in range(7)]
_REGRESSION_GRID = [10 ** (exponent / 4) for exponent in range(33)]
_DRAWS = 32
_LEAST_SHARE = 0.25  # of the optimism: the entropy that even an underconfident net may gain
_LEAST_LOGIT_SCALE = 0.25


class Tuned(NamedTuple):
    precision: float
    noise: float = 1.0  # a factor on the survey's
    logit_scale: float = 1.0
    sites: list[Tensor] | None = None  # the likelihood's own, if `noise` does not give them


def by_validation(linear: Linearisation, found: Survey, batches: Minibatches, link: str) -> Tuned:
    """The least NLL. Inferred noise scales the whole variance, so its best value is explicit."""
    likelihood, sample = linear.net.bnn.likelihood.on_logits(), _sampler(linear, link)
    precision, noise = found.evidence.best()
    centre = precision * noise**2 if found.evidence.distance else 1.0
    ratios = [centre * factor for factor in _VALIDATION_GRID]

    def scores(outputs: Tensor, spread: Spread, y: Tensor, weights: Tensor) -> Tensor:
        """The NLL without its term in the squared residuals, and twice that term."""
        if likelihood.is_quadratic:
            mean, sd, noise = links.exact_moments(
                likelihood, outputs.double(), spread.marginal(), found.sites
            )
            variance = sd**2 + noise**2
            parts = variance.log() / 2, (y - mean) ** 2 / variance
            return torch.stack([(weights * part).sum() for part in parts])
        draws = sample(outputs, spread)
        terms = likelihood.log_prob(draws.flatten(0, 1), torch.cat([y] * len(draws)), *found.sites)
        nll = -times(weights, terms.unflatten(0, draws.shape[:2]).double().logsumexp(0)).sum()
        return torch.stack([nll, torch.zeros_like(nll)])

    totals, count = torch.zeros((), device=linear.net.bnn.device), 0.0
    for local, given in linear.pieces(batches.in_order()):
        y, weights = unpacked(linear.net.bnn, given, local.outputs)
        spread = spread_of(local, found.blocks, linear.plan)
        totals = totals + torch.stack(
            [scores(local.outputs, spread(r), y, weights) for r in ratios]
        )
        count += float(weights.sum())
    rest, squares = totals.cpu().unbind(1)
    variances = torch.ones_like(rest)
    if found.evidence.residuals is not None:
        variances = (squares / count).clamp(min=1e-12)
    nll = rest + (count * variances.log() + squares / variances) / 2
    best = int(nll.nan_to_num(math.inf).argmin())
    return Tuned(ratios[best] / float(variances[best]), math.sqrt(variances[best]))


def adjusted(linear: Linearisation, found: Survey, batches: Minibatches, link: str) -> Tuned:
    """The evidence's choice for a classifier, corrected where its quadratic model fails.

    A calibrated predictor's entropy equals its NLL on new rows, which Akaike's argument puts at
    the training NLL plus `_optimism`. A net that separates its training rows has
    next to no curvature, and the evidence gives it far more entropy than that: the precision is
    raised. A net that overfits noisy labels gets too little at any precision: its logits shrink.
    """
    from scipy.optimize import brentq

    likelihood, sample = linear.net.bnn.likelihood.on_logits(), _sampler(linear, link)
    evidence, probes = found.evidence, found.probes
    precision = evidence.best()[0]

    def entropy(draws: Tensor, weights: Tensor) -> Tensor:
        log_probs = likelihood.log_probs(draws.flatten(0, 1)).unflatten(0, draws.shape[:2])
        each = entropy_of(log_probs.logsumexp(0).double() - math.log(len(draws)))
        return (weights * each).sum() / probes.y[..., 1].sum()

    pieces: Iterable[tuple[Local, Tensor]] = probes.pieces or linear.pieces(
        batches.rows.read(probes.rows.split(batches.batch_size))
    )
    totals, widest = torch.zeros((), device=probes.y.device), []
    for local, y in pieces:
        _, weights = unpacked(linear.net.bnn, y, local.outputs)
        spread = spread_of(local, found.blocks, linear.plan)
        each = [sample(local.outputs, spread(precision * factor)) for factor in _ADJUSTMENT_GRID]
        totals = totals + torch.stack(
            [entropy(d, weights) for d in (local.outputs.unsqueeze(0), *each)]
        )
        widest.append((each[0], weights))
    own, *entropies = totals.tolist()
    gains = np.array(entropies) - own

    optimism = _optimism(evidence, precision)
    underconfidence = max(0.0, (found.entropy + evidence.log_likelihood) / evidence.count)
    wanted = optimism - underconfidence
    if gains[0] > (allowed := max(wanted, _LEAST_SHARE * optimism)):
        log_gains = np.minimum.accumulate(np.log(gains.clip(1e-300)))
        log_factor = np.interp(
            -math.log(max(allowed, 1e-300)), -log_gains, np.log(_ADJUSTMENT_GRID)
        )
        return Tuned(precision * math.exp(log_factor))
    if gains[0] >= wanted - 1e-6:
        return Tuned(precision)

    def excess(scale: float) -> float:
        return float(sum(entropy(scale * draws, w) for draws, w in widest)) - own - wanted

    if excess(_LEAST_LOGIT_SCALE) <= 0:  # Only a net that is near uniform already gets here.
        return Tuned(precision)
    return Tuned(precision, logit_scale=brentq(excess, _LEAST_LOGIT_SCALE, 1.0, xtol=1e-4))


def matching(linear: Linearisation, found: Survey, batches: Minibatches, errors: Errors) -> Tuned:
    """The widest prior up to the evidence's, and the noise, whose variances add up to `errors`."""
    likelihood, plan, probes = linear.net.bnn.likelihood, linear.plan, found.probes
    assumed = likelihood.moments(probes.outputs.double(), *found.sites)[1].flatten().square()
    is_inferred = bool(found.sites)
    factor = float((errors.noise / assumed).log().mean().exp()) if is_inferred else 1.0
    share = errors.total - (errors.noise if is_inferred else errors.noise.minimum(assumed))
    precisions = [found.evidence.best()[0] * step for step in _REGRESSION_GRID]

    def on_new_rows(outputs: Tensor, spread: Spread, weights: Tensor) -> Tensor:
        _, sd, noise = links.exact_moments(likelihood, outputs, spread.marginal(), found.sites)
        variance = sd.square()
        if plan.structure == "full" or (plan.structure == "kron" and plan.is_head):
            # An exact curvature is surer of the very rows that it was summed over.
            leverage = weights.clamp(max=1) * variance / noise.square()
            variance = variance / (1 - leverage).clamp(min=1e-3)
        return factor * (weights * variance).view(len(outputs), -1).sum(0) / counts

    counts = probes.y[..., 1].double().view(len(probes.rows), -1).sum(0).clamp(min=1e-300)
    variances = errors.total.new_zeros(())
    for local, y in linear.pieces(batches.rows.read(probes.rows.split(batches.batch_size))):
        spread, outputs = spread_of(local, found.blocks, plan), local.outputs.double()
        _, weights = unpacked(linear.net.bnn, y, outputs)
        each = [on_new_rows(outputs, spread(p * factor), weights) for p in precisions]
        variances = variances + torch.stack(each)
    too_wide = (variances / share.maximum(errors.total / 100)).mean(1) > 1
    best = min(int(too_wide.sum()), len(precisions) - 1)
    noise = (errors.total - variances[best]).maximum(errors.noise)
    return Tuned(precisions[best], math.sqrt(factor), sites=[noise.log() / 2] * is_inferred)


def _optimism(evidence: Evidence, precision: float) -> float:
    """γ / (N - γ) for γ effective weights: by how much the NLL of a new row should be higher.

    The formula needs more targets than weights. Larger nets overfit less than it says.
    """
    trust = min(1.0, max(_LEAST_SHARE, evidence.count / 2 / len(evidence.eigenvalues)))
    used = min(trust * evidence.effective_weights(precision), evidence.count / 2)
    return used / (evidence.count - used)


def _sampler(linear: Linearisation, link: str) -> Callable[[Tensor, Spread], Tensor]:
    """Draws of the outputs, the same on each call and in each fit."""
    bnn = linear.net.bnn
    if link == "probit" and bnn.likelihood.task == "classification":
        return links.probit_of
    generator = torch.Generator().manual_seed(0)
    normals = links.shared_normals(_DRAWS, linear.plan.width, generator, bnn.dtype).to(bnn.device)
    return lambda outputs, spread: links.draws_of(outputs, spread, normals)
