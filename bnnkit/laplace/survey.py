"""The pass over the training data, and whether it shows a trained net."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnnkit.data.batches import Minibatches
from bnnkit.errors import warn
from bnnkit.laplace.blocks import Block, Curvature
from bnnkit.laplace.evidence import Evidence
from bnnkit.laplace.fisher import Fisher, fisher_of, in_runs, on_logits
from bnnkit.laplace.jacobians import HeadJacobian
from bnnkit.laplace.linearisation import Linearisation, Local, gradients
from bnnkit.likelihoods import Gaussian
from bnnkit.likelihoods.classification import Classification
from bnnkit.likelihoods.regression import Regression
from bnnkit.metrics.probabilities import entropy_of
from bnnkit.model.bnn import NOISE
from bnnkit.run.residuals import residual_log_noise

_PROBE_ROWS = 1000
_PROBE_OUTPUTS = 2**15
# A centre is untrained if it explains little of the targets' entropy or variance, and one Newton
# step would gain much. A random net often explains a tenth by chance.
_UNEXPLAINED_SHARE = 0.8
_UNTRAINED_GAIN = 0.05  # nats per target


class Probes(NamedTuple):
    """Training rows from all over the data, with the net's outputs for them."""

    rows: Tensor
    outputs: Tensor
    y: Tensor
    pieces: list[tuple[Local, Tensor]]  # kept for a head only, whose Jacobians are its inputs


class Survey(NamedTuple):
    blocks: list[Block]
    evidence: Evidence
    log_noise: Tensor | None  # of the training residuals, which the blocks and evidence assume
    entropy: float  # of a classifier's predictions, summed over the targets
    probes: Probes


def survey(linear: Linearisation, batches: Minibatches, bar: Any) -> Survey:
    bnn, plan = linear.net.bnn, linear.plan
    likelihood = on_logits(bnn.likelihood)
    assumed = _first_noise(linear, batches)
    curvature = Curvature(plan)
    log_likelihood = squares = entropy = torch.zeros((), dtype=torch.float64, device=bnn.device)
    count, probed, kept = 0, 0, []
    order = _spread_out(len(batches.rows), bnn.device)

    def fisher(outputs: Tensor) -> Fisher:
        return fisher_of(likelihood, outputs, assumed)

    for local, y in linear.pieces(batches.rows.read(order.split(batches.batch_size)), fisher):
        curvature.add(local)
        outputs = local.outputs.double()
        log_likelihood = log_likelihood + likelihood.log_prob(outputs, y, assumed).sum()
        if isinstance(likelihood, Gaussian):
            mean, noise = likelihood.moments(outputs, assumed)
            squares = squares + ((y - mean) / noise).square().sum()
        elif isinstance(likelihood, Classification):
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
    if assumed is not None:
        # The curvature is proportional to 1 / noise², so the noise can be put right afterwards.
        variance = max(float(squares) / count, torch.finfo(bnn.dtype).eps ** 2)
        residuals = float(squares) / variance
        fit += (float(squares) - residuals - count * math.log(variance)) / 2
        blocks = [block._replace(eigenvalues=block.eigenvalues / variance) for block in blocks]
        assumed = assumed + math.log(variance) / 2
    eigenvalues = torch.cat([block.eigenvalues.flatten() for block in blocks])
    distance = float(_whitened_centre(linear).double().square().sum())
    probes = Probes(
        order[:probed],
        torch.cat([in_runs(local.outputs).flatten(0, 1) for local, _ in kept]),
        torch.cat([y.flatten() for _, y in kept]),
        kept if plan.is_head else [],
    )
    evidence = Evidence(eigenvalues, distance, fit, residuals, count)
    return Survey(blocks, evidence, assumed, float(entropy), probes)


def warn_if_untrained(linear: Linearisation, batches: Minibatches, found: Survey) -> None:
    """A net that is no better than a constant may be right, so its gradient is asked too."""
    net, likelihood = linear.net, on_logits(linear.net.bnn.likelihood)
    if _explains_something(likelihood, found.probes, found.log_noise):
        return
    leaves = net.leaves(linear.plan.sites)
    totals = [torch.zeros_like(leaf) for leaf in leaves.values()]
    with torch.enable_grad():
        for x, y in batches.in_bounded_pieces():
            terms = likelihood.log_prob(net(x, leaves), y, found.log_noise)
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


def _explains_something(likelihood: Any, probes: Probes, log_noise: Tensor | None) -> bool:
    if isinstance(likelihood, Classification):
        log_probs = likelihood.log_probs(probes.outputs).reshape(len(probes.y), -1)
        nll = -log_probs.gather(1, probes.y.unsqueeze(1)).mean()
        entropy = torch.special.entr(probes.y.bincount() / len(probes.y)).sum()
        return bool(nll < _UNEXPLAINED_SHARE * entropy)
    assert isinstance(likelihood, Regression)
    mean = likelihood.moments(probes.outputs, log_noise)[0]
    y = probes.y.view_as(mean)
    return bool(((y - mean).square().mean(0) < _UNEXPLAINED_SHARE * y.var(0, correction=0)).any())


def _first_noise(linear: Linearisation, batches: Minibatches) -> Tensor | None:
    """The log noise to assume. Only its ratios between columns matter, and those take a pass."""
    bnn = linear.net.bnn
    if NOISE not in bnn.sites:
        return None
    site, centre = bnn.sites[NOISE], linear.net.centre
    if site.size == 1:
        return site.loc.double().expand(site.shape)
    weights = {**centre.weights, NOISE: site.loc}
    return residual_log_noise(bnn, batches, weights, centre.statistics)[0].to(bnn.device)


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
