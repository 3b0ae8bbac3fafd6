"""Fresh starts for chains: as dispersed as the fit allows, then optimised to where the data are."""

import math
import time

import torch

from bnnkit.mcmc.target import Target
from bnnkit.model.bnn import BNN
from bnnkit.model.scales import scale_sites
from bnnkit.schedules import Cyclical, Schedule

_WIDENINGS = (1.0, 0.5, 0.25)  # of the way from He's scale to the prior's, in logs
_WIDER = 2.0  # times the start's spread, from which a prior counts as wide
_SLACK_IF_SHALLOW = 3  # A wrong answer costs twice as much as the mean, and cannot explode.
_MOST_STEPS, _FEWEST_STEPS = 500, 20
_SHARE_OF_CYCLE, _SHARE_OF_RUN = 0.4, 0.05  # More cycles must not change how a run began.
_MOST_WORK = 2e10  # rows × weights × steps. Larger nets find the data as they warm up.
_RATE = 0.03  # Adam's largest step, in sds of a fresh start
_DECAYS = 0.9, 0.99


def disperse(target: Target) -> None:
    """Widen each chain's start towards the prior, as far as that leaves its fit about as good.

    Chains that begin close together can share one mode and agree in it. But a wide prior would
    start a deep net with exploding activations, so fresh weights stop at He's scale.
    """
    run, position = target.run, target.position
    sites = run.bnn.sites
    has_matrix = any(len(site.shape) > 1 for site in run.bnn.net_sites.values())
    ratios = [
        site.std / site.start_std
        if name in run.bnn.net_sites and (len(site.shape) > 1 or not has_matrix)
        else 1.0
        for name, site in sites.items()
    ]
    if max(ratios) < _WIDER:
        return
    ratio = run.layout.spread(position.new_tensor(ratios))
    centre = run.layout.flatten({name: s.loc.expand(s.shape) for name, s in sites.items()})
    batch = next(run.batches.endless(len(position)))
    narrow, fit = position.clone(), target.gradient(batch)[0]
    slack = 1 if has_hidden_layer(run.bnn) else _SLACK_IF_SHALLOW
    least = fit - slack * fit.abs().mean().clamp(min=batch.y.shape[1])
    is_open = torch.ones_like(fit, dtype=torch.bool)
    for power in _WIDENINGS:
        position[is_open] = torch.lerp(centre, narrow[is_open], ratio**power)
        is_open &= ~(target.gradient(batch)[0] > least)
    position[is_open] = narrow[is_open]


def descend(target: Target, schedule: Schedule, seconds: float) -> None:
    """Adam with a cosine rate. The latent scales stay, as their mode is not where they belong."""
    run, position = target.run, target.position
    work = run.batches.batch_size * position.numel()
    share = _SHARE_OF_CYCLE if isinstance(schedule, Cyclical) else _SHARE_OF_RUN
    planned = share * schedule.epochs * run.batches.per_epoch
    steps = int(min(_MOST_STEPS, planned, _MOST_WORK / work))
    if steps < _FEWEST_STEPS or not has_hidden_layer(run.bnn):
        return
    fixed, deadline = scale_sites(run.bnn.sites), time.monotonic() + seconds
    spreads = [0.0 if n in fixed else _spread(s.std, s.start_std) for n, s in run.bnn.sites.items()]
    rate = _RATE * run.layout.spread(position.new_tensor(spreads))
    mean, square = torch.zeros_like(position), torch.zeros_like(position)
    for step, batch in zip(range(1, steps + 1), run.batches.endless(len(position)), strict=False):
        gradient = target.gradient(batch)[1].nan_to_num_(0.0, 0.0, 0.0)
        mean.lerp_(gradient, 1 - _DECAYS[0])
        square.lerp_(gradient.square_().nan_to_num_(), 1 - _DECAYS[1])
        size = math.sqrt(1 - _DECAYS[1] ** step) / (1 - _DECAYS[0] ** step)
        size *= (1 + math.cos(math.pi * step / steps)) / 2
        torch.sqrt(square, out=gradient).add_(1e-12)
        position.addcmul_(torch.div(mean, gradient, out=gradient), rate, value=size)
        if time.monotonic() > deadline:
            break


def has_hidden_layer(bnn: BNN) -> bool:
    return sum(len(site.shape) > 1 for site in bnn.net_sites.values()) > 1


def _spread(std: float, start_std: float) -> float:
    """Biases start at a tenth of their scale."""
    return min(std, 10 * start_std, max(start_std, 1.0))
