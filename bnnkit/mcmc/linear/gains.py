"""A Metropolis move of a linear model's gains, with the weights all but integrated out.

Given the scales, z is about N(m, R R'). The move keeps R⁻¹ (z - m) as it is. So it is centred along
the directions that the data pin and non-centred along the others, where either alone would crawl.
"""

import torch
from torch import Tensor

from bnnkit.mcmc.linear.masses import Dense, DenseRoot
from bnnkit.mcmc.linear.model import LinearModel
from bnnkit.model.scales import noncentred_log_prior, scale_sites

_STEPS = (0.2, 2.0)  # the range of the proposal's sd


def move_gains(model: LinearModel, mass: Dense, position: Tensor, temperature: float) -> None:
    """In place. The gains are the latent scales that cover a whole tensor."""
    run, chains, spans = model.run, len(position), model.run.layout.spans()
    gains = [spans[name].start for name, u in scale_sites(run.bnn.sites).items() if u.size == 1]
    choice, chance = position.new_empty(2, chains, 1).uniform_(generator=run.generator)
    both = position.repeat(2, 1)
    step = _STEPS[0] * (_STEPS[1] / _STEPS[0]) ** choice
    both[chains:, gains] += step * run.randn(chains, len(gains))
    factors = model.factors(both)
    root = mass.root(factors)
    means = model.loc + root.times(root.transposed_times(factors * mass.pull))
    now, proposed = root.matrix.chunk(2)
    deviation = position[:, model.entries] - means[:chains]
    whitened = torch.linalg.solve_triangular(now, deviation.unsqueeze(2), upper=True).squeeze(2)
    both[chains:, model.entries] = means[chains:] + DenseRoot(proposed).times(whitened)
    log_joint = model.log_likelihood(model.loc.lerp(both[:, model.entries], factors))
    log_joint += noncentred_log_prior(run.bnn.sites, run.layout.views(both))
    before, after = (log_joint / temperature + root.log_determinant()).unsqueeze(1).chunk(2)
    position.copy_(torch.where(chance.log() < after - before, both[chains:], position))
