"""Metropolis moves of the latent scales that leave the weights as they are, and so need no data.

Where the data pin w, the samplers' non-centred steps can barely move a scale, since that would move
w. These centred moves can, and interleaving the two mixes in both regimes (Yu and Meng, 2011).
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from bnnkit.mcmc.adaptation.lengthscales import LengthscaleUpdate
from bnnkit.model.site import Site
from bnnkit.run.context import Run

# A sampler whose variance of z is off by a share ε pulls a centred scale with a force of ε times
# the size of its tensor. Non-centred steps feel no such force, so larger tensors are left to them.
_MOST_WEIGHTS = 2000
_STEP = 2.4  # in sds of the conditional, which is best for a random walk in one dimension


class _Part(NamedTuple):
    """How one site follows a step δ of the scale `leader`: to x + shift δ, or else to x exp(-δ)."""

    site: Site
    leader: Site
    shift: int = 0


class ScaleUpdate:
    """Each call is one sweep, in place, that preserves [p(z) p(u) p(y | w)]^(1 / temperature).

    Each log scale u proposes u + δ, while z - loc shrinks by exp(-δ). Where a tensor has a common
    scale and finer ones, the common one also proposes u + δ while the finer ones fall by δ.
    """

    def __init__(self, run: Run, temperature: float) -> None:
        rounds: dict[object, list[_Part]] = {}  # Within a round, no two leaders share a weight.
        for site in run.bnn.sites.values():
            scales = [u for u in site.scales if u.density.independent]
            if site.density.independent and site.size <= _MOST_WEIGHTS:
                for place, u in enumerate(scales):
                    rounds.setdefault(place, []).extend([_Part(u, u, 1), _Part(site, u)])
            if len(scales) > 1 and (common := scales[0]).size == 1:
                parts = [_Part(common, common, 1), _Part(scales[1], common, -1)]
                rounds.setdefault("common", []).extend(parts)
        self._rounds: list[_Round | LengthscaleUpdate] = [
            _Round(run, parts, temperature) for parts in rounds.values()
        ]
        self._rounds += [
            LengthscaleUpdate(run, site, temperature)
            for site in run.bnn.sites.values()
            if site.lengthscale and site.size <= _MOST_WEIGHTS
        ]

    def __bool__(self) -> bool:
        return bool(self._rounds)

    def __call__(self, position: Tensor) -> None:
        for each in self._rounds:
            each.update(position)


class _Round:
    """Independent proposals for many scales and all chains. A group is one entry of a leader."""

    def __init__(self, run: Run, parts: list[_Part], temperature: float) -> None:
        self._run, self._temperature = run, temperature
        device, spans = run.bnn.device, run.layout.spans()
        densities = list(dict.fromkeys(part.site.density for part in parts))
        parts = sorted(parts, key=lambda part: densities.index(part.site.density))
        leaders = {part.leader.name: part.leader.size for part in parts}
        firsts = dict(zip(leaders, itertools.accumulate(leaders.values(), initial=0), strict=False))
        columns = []
        for site, leader, shift in parts:
            entries = torch.arange(spans[site.name].start, spans[site.name].stop, device=device)
            groups = firsts[leader.name] + torch.arange(leader.size, device=device)
            groups = groups.view(leader.shape if leader.size > 1 else ())
            values = groups, site.loc, site.loc.new_tensor(site.std), site.loc.new_tensor(shift)
            columns.append([entries, *(value.expand(site.shape).flatten() for value in values)])
        self._entries, self._groups, self._loc, self._std, self._shift = map(
            torch.cat, zip(*columns, strict=True)
        )
        self._densities = densities
        self._sizes = [sum(p.site.size for p in parts if p.site.density == d) for d in densities]
        self._shrinks = (self._shift == 0).to(self._std)
        zeros = self._std.new_zeros(sum(leaders.values()))
        self._counts = zeros.index_add(0, self._groups, self._shrinks)
        # A Gaussian weight adds 2 to the precision of its log scale, a heavy-tailed one about 1.
        precisions = 1.5 * self._shrinks + (self._shift / self._std).square() / temperature
        self._steps = _STEP * zeros.index_add(0, self._groups, precisions).rsqrt()

    def update(self, position: Tensor) -> None:
        steps = self._run.randn(len(position), len(self._steps)).mul_(self._steps)
        threshold = torch.empty_like(steps).uniform_(generator=self._run.generator).log_()
        each = steps[:, self._groups]
        now = position[:, self._entries]
        proposed = torch.lerp(self._loc, now, (each * self._shrinks).neg_().exp_())
        proposed.addcmul_(each, self._shift)
        change = self._log_prob(proposed).sub_(self._log_prob(now))
        log_ratio = torch.zeros_like(steps).index_add_(1, self._groups, change)
        log_ratio = log_ratio / self._temperature - self._counts * steps  # with the log Jacobian
        is_accepted = (threshold < log_ratio)[:, self._groups]
        position[:, self._entries] = torch.where(is_accepted, proposed, now)

    def _log_prob(self, values: Tensor) -> Tensor:
        parts = ((values - self._loc) / self._std).split(self._sizes, dim=1)
        return torch.cat([d.log_prob(z) for d, z in zip(self._densities, parts, strict=True)], 1)
