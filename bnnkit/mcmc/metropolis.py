"""The Metropolis-Hastings correction of GGMC (Garriga-Alonso and Fortuin, 2021)."""

import itertools
import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from bnnkit.mcmc.integrator import Langevin, Move
from bnnkit.mcmc.recording import evaluate_fully
from bnnkit.run.context import Run

_TARGET_ACCEPTANCE = 0.8
_LONGEST = 32  # steps in a trajectory, on average


class Metropolis:
    """Cuts the steps into trajectories O (B A B)^k, and accepts or rejects each as a whole.

    Attributes:
        scale: Multiplies every step size. It moves only while `adapting`.
    """

    SAVED = ("scale", "adaptations", "accepted", "proposed")

    def __init__(self, run: Run, chains: Langevin) -> None:
        if run.bnn.network.has_statistics or run.batches.augment or run.precision != "fp32":
            raise ValueError(
                "metropolis=True needs one exact potential, which random BatchNorm layers, "
                "augment= and bf16 each rule out. Fix those layers with {nn.BatchNorm2d: None, "
                "...}, and drop those options."
            )
        self._run, self._chains = run, chains
        self.scale, self.adaptations = 1.0, 0
        self.accepted, self.proposed = chains.position.new_zeros(len(chains.position)), 0

    def advance(self, step_sizes: Sequence[float], temperature: float, adapting: bool) -> Tensor:
        """As `Langevin.advance`."""
        chains = self._chains
        choices = random.Random(int(self._uniform()[0] * 2**24))
        typical = min(_LONGEST, math.ceil(0.25 / (1 - chains.decay)))
        log_likelihood, log_prior, gradient = evaluate_fully(self._run, chains)
        chains.momentum.add_(gradient, alpha=chains.owed)
        chains.owed = 0.0
        values: list[Tensor] = []
        while len(values) < len(step_sizes):
            length = min(choices.randint(1, 2 * typical - 1), len(step_sizes) - len(values))
            h = self.scale * step_sizes[len(values)]  # A changing step would not be reversible.
            decay = chains.decay**length
            chains.thermalise(decay, math.sqrt((1 - decay**2) * temperature))
            start = chains.position.clone(), -chains.momentum, log_likelihood, log_prior, gradient
            energy = chains.kinetic_energy() - log_likelihood - log_prior
            self._leapfrog(gradient, h, length, backwards=choices.random() < 0.5)
            log_likelihood, log_prior, gradient = evaluate_fully(self._run, chains)
            chains.momentum.add_(gradient, alpha=h / 2)
            error = chains.kinetic_energy() - log_likelihood - log_prior - energy
            chance = (-error / temperature).exp().nan_to_num(0.0).clamp(max=1)
            is_accepted = self._uniform() < chance
            end = chains.position, chains.momentum, log_likelihood, log_prior, gradient
            for new, old in zip(end, start, strict=True):
                new.copy_(torch.where(is_accepted.view(-1, *[1] * (new.ndim - 1)), new, old))
            self._count(is_accepted, chance, adapting)
            values += [log_likelihood / self._run.batches.per_epoch] * length
        return torch.stack(values)

    def _leapfrog(self, gradient: Tensor, h: float, length: int, backwards: bool) -> None:
        chains, batches = self._chains, self._run.batches
        chains.momentum.add_(gradient, alpha=h / 2)
        chains.position.addcmul_(chains.momentum, chains.inverse_mass, value=h)
        move = Move(decay=1.0, spread=0.0, kick=h, drift=h)
        if batches.per_epoch == 1 and length > 1:
            chains.apply([move] * (length - 1))
            return
        # A sequence of batches must be as likely as its reverse: a fresh one, in either direction.
        fresh = list(itertools.islice(batches.endless(len(chains.position)), length - 1))
        for batch in reversed(fresh) if backwards else fresh:
            chains.move(move, batch)

    def _count(self, is_accepted: Tensor, chance: Tensor, adapting: bool) -> None:
        self.accepted += is_accepted
        self.proposed += 1
        if adapting:
            self.adaptations += 1
            surplus = float(chance.mean()) - _TARGET_ACCEPTANCE
            self.scale *= math.exp(surplus / math.sqrt(self.adaptations))

    def take_rate(self) -> Tensor:
        """Each chain's share of accepted trajectories since the last call."""
        rate = self.accepted / max(1, self.proposed)
        self.accepted, self.proposed = torch.zeros_like(rate), 0
        return rate

    def _uniform(self) -> Tensor:
        position = self._chains.position
        return torch.rand(len(position), generator=self._run.generator, device=position.device)
