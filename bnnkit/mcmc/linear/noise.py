"""Metropolis moves of the noise of a regression that has weights enough to fit its rows exactly.

The data then bound the noise only from above, and pin the weights as tightly as the noise says: a
funnel. As for the latent scales, a move keeps R⁻¹ (w - m), and so takes the weights along.
"""

import torch
from torch import Tensor

from bnnkit.mcmc.linear.masses import Kronecker
from bnnkit.mcmc.linear.target import LinearTarget
from bnnkit.model.scales import noncentred_log_prior

_STEPS = (0.1, 4.0)  # the range of a proposal's sd


def move_noise(target: LinearTarget, mass: Kronecker) -> None:
    """One move of each chain, in place."""
    model, run, position = target.model, target.run, target.position
    sizes, thresholds = position.new_empty(2, len(position), 1).uniform_(generator=run.generator)
    w = position[:, model.entries]
    log_noise = w[:, model.size :]
    moved = log_noise + _STEPS[0] * (_STEPS[1] / _STEPS[0]) ** sizes * run.randn(*sizes.shape)
    now, then = mass.at_noise(log_noise), mass.at_noise(moved)

    def mean(root: Kronecker, log_noise: Tensor) -> Tensor:
        """Of the weights given the noise, by a Newton step from the prior's centre."""
        centre = torch.cat([model.loc[: model.size].expand(len(w), -1), log_noise], dim=1)
        return centre + root.times(root.transposed_times(model.with_gradient(centre)[1]))

    whitened = now.solve(w - mean(now, log_noise))
    proposed = position.index_copy(1, model.entries, mean(then, moved) + then.times(whitened))

    def log_density(position: Tensor, root: Kronecker) -> Tensor:
        value = model.log_likelihood(position[:, model.entries])
        value += noncentred_log_prior(run.bnn.sites, run.layout.views(position))
        return value / target.temperature - root.eigenvalues.log1p().sum((1, 2)) / 2

    gain = log_density(proposed, then) - log_density(position, now)
    position.copy_(torch.where(thresholds.log() < gain.unsqueeze(1), proposed, position))
