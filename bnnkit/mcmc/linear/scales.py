"""Metropolis moves of a linear model's latent scales, with the weights all but integrated out.

Given the scales, z is about N(m, R R'), and a move keeps R⁻¹ (z - m) as it is. So it is centred
along the directions that the data pin and non-centred along the others, where either alone would
crawl. It can also take a weight in one leap from the spike of a sparse prior to its tail.
"""

import torch
from torch import Tensor

from bnnkit.mcmc.linear.masses import Dense, DenseRoot
from bnnkit.mcmc.linear.target import LinearTarget
from bnnkit.model.scales import noncentred_log_prior, scale_sites

_STEPS = (0.3, 6.0)  # the range of a proposal's sd
_IN_TORCH = 3  # moves in a sweep
_MOST_PER_SCALE, _WORK = 3, 2.5e6  # of a sweep in the kernel. The latter is in multiplications.


class CollapsedScaleUpdate:
    """Each call is a sweep of moves, in place. A move changes one scale of each chain."""

    def __init__(self, target: LinearTarget) -> None:
        self._target, model, run = target, target.model, target.run
        spans, self._chances = run.layout.spans(), torch.zeros_like(target.position[0])
        for name, u in scale_sites(run.bnn.sites).items():
            self._chances[spans[name]] = u.size**-0.5  # A tensor's common gain needs more moves.
        self._count = _IN_TORCH
        if target.steps is not None:
            affordable = _WORK / model.size / (len(model.x) + model.size**2 / 3)
            most = _MOST_PER_SCALE * int(self._chances.count_nonzero())
            self._count = max(_IN_TORCH, min(most, int(affordable)))

    def __call__(self, mass: Dense) -> None:
        target, run = self._target, self._target.run
        shape = len(target.position), self._count
        chances = self._chances.expand(shape[0], -1)
        places = torch.multinomial(chances, self._count, True, generator=run.generator)
        sizes, thresholds = chances.new_empty(2, *shape).uniform_(generator=run.generator)
        steps = _STEPS[0] * (_STEPS[1] / _STEPS[0]) ** sizes * run.randn(*shape)
        if target.steps is not None:
            quadratic = mass.information, mass.pull, mass.precision
            target.steps.move_scales(quadratic, target.temperature, places, steps, thresholds.log())
            return
        for proposal in zip(*(t.split(1, 1) for t in (places, steps, thresholds)), strict=True):
            self._move(mass, *proposal)

    def _move(self, mass: Dense, place: Tensor, step: Tensor, threshold: Tensor) -> None:
        target, model, run = self._target, self._target.model, self._target.run
        position, chains = target.position, len(target.position)
        both = torch.cat([position, position.scatter_add(1, place, step)])
        factors = model.factors(both)
        root = mass.root(factors)
        means = model.loc + root.times(root.transposed_times(factors * mass.pull))
        now, proposed = root.matrix.chunk(2)
        deviation = (position[:, model.entries] - means[:chains]).unsqueeze(2)
        whitened = torch.linalg.solve_triangular(now, deviation, upper=True).squeeze(2)
        both[chains:, model.entries] = means[chains:] + DenseRoot(proposed).times(whitened)
        log_joint = model.log_likelihood(model.loc.lerp(both[:, model.entries], factors))
        log_joint += noncentred_log_prior(run.bnn.sites, run.layout.views(both))
        before, after = (log_joint / target.temperature + root.log_determinant())[:, None].chunk(2)
        position.copy_(torch.where(threshold.log() < after - before, both[chains:], position))
