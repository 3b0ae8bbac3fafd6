"""Steps of underdamped Langevin dynamics for all chains at once, in place."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from bnnkit.data.batches import Endless
from bnnkit.gradients.coefficients import Coefficient, add_product, add_through
from bnnkit.gradients.gradient import AddGradient
from bnnkit.gradients.graphs import Graphs
from bnnkit.gradients.native.steps import Steps
from bnnkit.layout import Layout
from bnnkit.mcmc.target import in_groups


class Move(NamedTuple):
    """m ← decay m + spread sqrt(M) ξ + kick ∇ log p(w), then w ← w + drift m / M."""

    decay: float
    spread: float
    kick: float
    drift: float


def _arguments(move: Move) -> tuple[float | None, float | None, float, float]:
    """With None for the parts that a step leaves out."""
    return None if move.decay == 1 else move.decay, move.spread or None, move.kick, move.drift


@dataclass
class IntegratorState:
    momentum: Tensor
    mass: Tensor  # per tensor
    batches: Iterator[Any]
    steps: int = 0  # taken on `batches`
    pending_kick: float = 0.0  # the closing B of the last step


class Integrator:
    """The GGMC splitting O B A B O (Garriga-Alonso and Fortuin, 2021), which targets p^(1/T).

    For step size h, mass M, momentum decay a and ξ ~ N(0, I):

        O: m ← a m + sqrt((1 - a²) T M) ξ
        B: m ← m + (h / 2) ∇ log p(w)
        A: w ← w + h m / M

    A step's closing B shares its gradient with the next one's opening B, so a `Move` is B O B A.
    With a = 0 this is SGLD, and it is SGHMC with the step size h sqrt((1 + a) / 2).

    Args:
        kernel: Takes whole moves, with batches and noise of its own.
        graphs: Takes the moves on a GPU.
    """

    def __init__(
        self,
        position: Tensor,
        layout: Layout,
        add_gradient: AddGradient,
        batches: Iterator[Any],
        generator: torch.Generator,
        kernel: Steps | None = None,
        graphs: Graphs | None = None,
    ) -> None:
        self.position, self._layout, self._kernel = position, layout, kernel
        self._add_gradient, self._generator = add_gradient, generator
        self._graphs = graphs
        self.root_mass, self.inverse_mass = position.new_empty(2, layout.size)
        masses = position.new_ones(len(layout.sizes))
        self.state = IntegratorState(torch.zeros_like(position), masses, batches)
        self.restored()

    @cached_property
    def _noise(self) -> Tensor:
        return torch.empty_like(self.position)

    def restored(self) -> None:
        each = self._layout.spread(self.state.mass)
        self.root_mass.copy_(each.sqrt())  # in place, where a graph reads them
        self.inverse_mass.copy_(each.reciprocal())

    def whiten(self, gradients: Tensor) -> Tensor:
        """In place: to the coordinates in which the mass is 1."""
        return gradients.div_(self.root_mass)

    def colour(self, steps: Tensor) -> Tensor:
        """In place: from those coordinates to a change of the position."""
        return steps.div_(self.root_mass)

    def resolution(self) -> Tensor:
        """For each chain, a whitened distance that is well above rounding error."""
        return 1e-4 * in_groups(lambda w: (w * self.root_mass).norm(dim=1), self.position)[:, None]

    def redraw(self, temperature: float, mass: Tensor | None = None) -> None:
        """A fresh momentum, which a new `mass` needs."""
        if mass is not None:
            self.state.mass = mass
            self.restored()
        self.state.momentum.zero_()
        self.state.pending_kick = 0.0
        self.thermalise(0.0, math.sqrt(temperature))

    def start_epoch(self, batches: Iterator[Any], per_epoch: int) -> None:
        self.state.batches = batches
        self.state.steps += -self.state.steps % per_epoch

    def advance(
        self, step_sizes: Sequence[float], temperature: float, decay: float, refresh: int = 1
    ) -> Tensor:
        """One step of each size. Returns the batches' log-likelihoods as [steps, chains].

        O alone preserves the target, so it is done once for about `refresh` steps. The gaps vary,
        because a mode that swings in time with a fixed gap would never be damped.
        """
        state, moves = self.state, []
        gaps = random.Random(self._generator.initial_seed() + state.steps)
        half, last = refresh // 2, len(step_sizes) - 1
        gap = waited = 0
        for place, h in enumerate(step_sizes):
            waited += 1
            kept = 1.0
            if waited >= gap or place == last:
                kept, waited = decay**waited, 0
                gap = refresh + gaps.randint(-half, half) if half else 1
            spread = math.sqrt((1 - kept * kept) * temperature)
            moves.append(Move(kept, spread, self._closing_kick(kept) + h / 2, h))
            state.pending_kick = h / 2
        return self.apply(moves)

    def _closing_kick(self, decay: float) -> float:
        """A move takes it after the O that it should precede."""
        return decay * self.state.pending_kick

    def apply(self, moves: Sequence[Move]) -> Tensor:
        state = self.state
        first, state.steps = state.steps, state.steps + len(moves)
        if self._kernel is not None:
            return self._kernel.langevin(state.momentum, state.mass.tolist(), moves, first)
        if self._graphs is not None:
            batches = cast(Endless, state.batches)
            changing = {"w": self.position, "m": state.momentum}
            return self._graphs.take(self._step, list(map(_arguments, moves)), batches, changing)
        return torch.stack([self.move(move, next(state.batches)) for move in moves])

    def move(self, move: Move, batch: Any) -> Tensor:
        return self._step(batch, *_arguments(move))

    def _step(
        self,
        batch: Any,
        decay: Coefficient | None,
        spread: Coefficient | None,
        kick: Coefficient,
        drift: Coefficient,
    ) -> Tensor:
        if decay is not None:
            self.thermalise(decay, spread)
        value = add_through(self._add_gradient, self.state.momentum, batch, scale=kick)
        self.drift(drift)
        return value

    def thermalise(self, decay: Coefficient, spread: Coefficient | None) -> None:
        self.state.momentum.mul_(decay)
        if isinstance(spread, Tensor) or spread:
            # The kernel draws its own noise, so a lasting buffer would lie idle.
            noise = self._noise if self._kernel is None else torch.empty_like(self.position)
            noise.normal_(generator=self._generator)
            add_product(self.state.momentum, noise, self.root_mass, spread)

    def kick(self, gradient: Tensor, size: float = 0.0) -> None:
        """B, with the `gradient` at this position. It also closes the last step."""
        self.state.momentum.add_(gradient, alpha=self.state.pending_kick + size)
        self.state.pending_kick = 0.0

    def drift(self, size: Any) -> None:
        add_product(self.position, self.state.momentum, self.inverse_mass, size)

    def reverse(self, chains: Tensor, position: Tensor, momentum: Tensor) -> None:
        """Put the `chains` that are True back to an earlier state, heading the other way."""
        self.position[chains], self.state.momentum[chains] = position[chains], -momentum[chains]

    def whitened_momentum(self, gradient: Tensor) -> Tensor:
        """m / sqrt(M), which is N(0, T) once the `gradient` at this position closes the step."""
        return self.state.momentum.add(gradient, alpha=self.state.pending_kick).div_(self.root_mass)

    def kinetic_energy(self, gradient: Tensor | None = None) -> Tensor:
        """Of each chain, in float64. Without a `gradient`, the step is left unclosed."""

        def energy(m: Tensor, *gradient: Tensor) -> Tensor:
            closed = m.add(*gradient, alpha=self.state.pending_kick) if gradient else m
            return (closed / self.root_mass).double().square_().sum(1) / 2

        return in_groups(energy, self.state.momentum, *([] if gradient is None else [gradient]))
