"""The Metropolis-Hastings correction of GGMC (Garriga-Alonso and Fortuin, 2021)."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bnnkit.mcmc.integrator import Integrator, Move
from bnnkit.mcmc.target import Target

_TARGET_ACCEPTANCE = 0.8
_LONGEST = 32  # steps in a trajectory, on average


@dataclass
class MetropolisState:
    accepted: Tensor
    proposed: int = 0
    step_factor: float = 1.0  # multiplies every step size, and moves only while adapting
    adaptations: int = 0


class Metropolis:
    """Cuts the steps into trajectories O (B A B)^k, and accepts or rejects each as a whole."""

    def __init__(self, target: Target, integrator: Integrator) -> None:
        run = target.run
        if run.bnn.network.has_statistics or run.batches.augment or run.precision != "fp32":
            raise ValueError(
                "metropolis=True needs one exact potential, which random BatchNorm layers, "
                "augment= and bf16 each rule out. Fix those layers with {nn.BatchNorm2d: None, "
                "...}, and drop those options."
            )
        self._target, self._integrator = target, integrator
        self.state = MetropolisState(target.position.new_zeros(len(target.position)))

    def advance(self, step_sizes: Sequence[float], decay: float, adapting: bool) -> Tensor:
        """As `Integrator.advance`."""
        target, integrator, temperature = self._target, self._integrator, self._target.temperature
        choices = random.Random(int(self._uniform()[0] * 2**24))
        typical = min(_LONGEST, math.ceil(0.25 / (1 - decay)))
        now = target.evaluate()
        integrator.kick(now.gradient)
        values: list[Tensor] = []
        while len(values) < len(step_sizes):
            length = min(choices.randint(1, 2 * typical - 1), len(step_sizes) - len(values))
            h = self.state.step_factor * step_sizes[len(values)]  # constant, to be reversible
            integrator.thermalise(
                decay**length, math.sqrt((1 - decay ** (2 * length)) * temperature)
            )
            start, before = (target.position.clone(), integrator.state.momentum.clone()), now
            energy = integrator.kinetic_energy() - now.log_likelihood - now.log_prior
            self._leapfrog(now.gradient, h, length, backwards=choices.random() < 0.5)
            now = target.evaluate()
            integrator.kick(now.gradient, h / 2)
            error = integrator.kinetic_energy() - now.log_likelihood - now.log_prior - energy
            chance = (-error / temperature).exp().nan_to_num(0.0).clamp(max=1)
            is_rejected = self._uniform() >= chance
            integrator.reverse(is_rejected, *start)
            for new, old in zip(now, before, strict=True):
                new[is_rejected] = old[is_rejected]
            self._count(~is_rejected, chance, adapting)
            values += [now.log_likelihood / target.run.batches.per_epoch] * length
        return torch.stack(values)

    def _leapfrog(self, gradient: Tensor, h: float, length: int, backwards: bool) -> None:
        integrator, batches = self._integrator, self._target.run.batches
        integrator.kick(gradient, h / 2)
        integrator.drift(h)
        move = Move(decay=1.0, spread=0.0, kick=h, drift=h)
        if batches.per_epoch == 1 and length > 1:
            integrator.apply([move] * (length - 1))
            return
        # A sequence of batches must be as likely as its reverse: a fresh one, in either direction.
        fresh = list(itertools.islice(batches.endless(len(gradient)), length - 1))
        for batch in reversed(fresh) if backwards else fresh:
            integrator.move(move, batch)

    def _count(self, is_accepted: Tensor, chance: Tensor, adapting: bool) -> None:
        state = self.state
        state.accepted += is_accepted
        state.proposed += 1
        if adapting:
            state.adaptations += 1
            surplus = float(chance.mean()) - _TARGET_ACCEPTANCE
            state.step_factor *= math.exp(surplus / math.sqrt(state.adaptations))

    def take_rate(self) -> Tensor:
        """Each chain's share of accepted trajectories since the last call."""
        rate = self.state.accepted / max(1, self.state.proposed)
        self.state.accepted, self.state.proposed = torch.zeros_like(rate), 0
        return rate

    def _uniform(self) -> Tensor:
        position, generator = self._target.position, self._target.run.generator
        return torch.rand(len(position), generator=generator, device=position.device)
