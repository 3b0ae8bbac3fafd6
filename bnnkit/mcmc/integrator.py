"""Langevin dynamics for all chains at once, in place."""

import math
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnnkit.data.batches import ArrayRows
from bnnkit.gradients.gradient import AddGradient
from bnnkit.gradients.joint import JointGradient
from bnnkit.gradients.native.backend import find_kernel
from bnnkit.gradients.native.kernel import Kernel, knows_priors
from bnnkit.layout import Layout
from bnnkit.mcmc.groups import in_groups
from bnnkit.run.context import Run


class Move(NamedTuple):
    """m ← decay m + spread sqrt(M) ξ + kick ∇ log p(w), then w ← w + drift m / M."""

    decay: float
    spread: float
    kick: float
    drift: float


class Langevin:
    """The GGMC splitting O B A B O (Garriga-Alonso and Fortuin, 2021), which targets p^(1/T).

    For step size h, mass M, momentum decay a and ξ ~ N(0, I):

        O: m ← a m + sqrt((1 - a²) T M) ξ
        B: m ← m + (h / 2) ∇ log p(w)
        A: w ← w + h m / M

    A step's closing B shares its gradient with the next one's opening B, so a `Move` is B O B A.
    With a = 0 this is SGLD, and it is SGHMC with the step size h sqrt((1 + a) / 2).

    O alone preserves the target, so with `refresh` = k it is done once for about k steps. The gaps
    vary, because a mode that swings in time with a fixed gap would never be damped.
    """

    SAVED = ("position", "momentum", "mass", "batches", "steps", "owed", "decay", "refresh")

    def __init__(
        self,
        position: Tensor,
        layout: Layout,
        add_gradient: AddGradient,
        batches: Iterator[Any],
        generator: torch.Generator,
    ) -> None:
        self.position, self.momentum = position, torch.zeros_like(position)
        self.add_gradient, self.batches, self.generator = add_gradient, batches, generator
        self.decay, self.refresh = 0.0, 1
        self.steps = 0  # taken on `batches`
        self.owed = 0.0  # the closing B of the last step
        self._layout, self._noise = layout, torch.empty_like(position)
        self.set_mass(position.new_ones(len(layout.sizes)))

    def set_mass(self, mass: Tensor) -> None:
        """One mass per tensor. Follow this with `redraw`: the old momentum does not suit it."""
        self.mass, each = mass, self._layout.spread(mass)
        self.root_mass, self.inverse_mass = each.sqrt(), each.reciprocal()

    def restored(self) -> None:
        self.set_mass(self.mass)

    def redraw(self, temperature: float) -> None:
        self.momentum.zero_()
        self.thermalise(0.0, math.sqrt(temperature))
        self.owed = 0.0

    def advance(self, step_sizes: Sequence[float], temperature: float) -> Tensor:
        """One step of each size. Returns the batches' log-likelihoods as [steps, chains]."""
        moves = []
        gaps = random.Random(self.generator.initial_seed() + self.steps)
        half, last = self.refresh // 2, len(step_sizes) - 1
        gap = waited = 0
        for place, h in enumerate(step_sizes):
            waited += 1
            decay = 1.0
            if waited >= gap or place == last:
                decay, waited = self.decay**waited, 0
                gap = self.refresh + gaps.randint(-half, half) if half else 1
            spread = math.sqrt((1 - decay * decay) * temperature)
            moves.append(Move(decay, spread, decay * self.owed + h / 2, h))
            self.owed = h / 2
        return self.apply(moves)

    def apply(self, moves: Sequence[Move]) -> Tensor:
        self.steps += len(moves)
        return torch.stack([self.move(move, next(self.batches)) for move in moves])

    def move(self, move: Move, batch: Any) -> Tensor:
        if move.decay != 1:
            self.thermalise(move.decay, move.spread)
        value = self.add_gradient(self.momentum, batch, move.kick)
        self.position.addcmul_(self.momentum, self.inverse_mass, value=move.drift)
        return value

    def thermalise(self, decay: float, spread: float) -> None:
        self.momentum.mul_(decay)
        if spread:
            self._noise.normal_(generator=self.generator)
            self.momentum.addcmul_(self._noise, self.root_mass, value=spread)

    def whitened_momentum(self, gradient: Tensor) -> Tensor:
        """m / sqrt(M), which is N(0, T) once the `gradient` at this position closes the step."""
        return self.momentum.add(gradient, alpha=self.owed).div_(self.root_mass)

    def kinetic_energy(self, gradient: Tensor | None = None) -> Tensor:
        """Of each chain, in float64. Without a `gradient`, the step is left unclosed."""

        def energy(momentum: Tensor, *gradient: Tensor) -> Tensor:
            closed = momentum.add(*gradient, alpha=self.owed) if gradient else momentum
            return (closed / self.root_mass).double().square_().sum(1) / 2

        return in_groups(energy, self.momentum, *([] if gradient is None else [gradient]))


class NativeLangevin(Langevin):
    """The same moves in the C++ kernel, which draws its own batches and noise."""

    kernel: Kernel
    rows: ArrayRows
    per_epoch: int

    def apply(self, moves: Sequence[Move]) -> Tensor:
        first, self.steps = self.steps, self.steps + len(moves)
        return self.kernel.advance(
            self.momentum,
            self.mass.tolist(),
            moves,
            self.rows,
            per_epoch=self.per_epoch,
            first=first,
            seed=self.generator.initial_seed(),
        )


def langevin_for(run: Run, position: Tensor, gradient: JointGradient) -> Langevin:
    """In the kernel if the whole step can be there, else with torch around the gradient."""
    batches, kernel = run.batches, gradient.likelihood
    arguments = position, run.layout, gradient.add_to, batches.endless(len(position)), run.generator
    if not (isinstance(kernel, Kernel) and _is_plain(run)):
        return Langevin(*arguments)
    assert isinstance(batches.rows, ArrayRows)
    native = NativeLangevin(*arguments)
    native.kernel, native.rows, native.per_epoch = kernel, batches.rows, batches.per_epoch
    return native


def runs_in_kernel(run: Run) -> bool:
    """Whether a long run's whole steps will be in the kernel."""
    position = torch.empty(1, run.layout.size, device="meta")
    return _is_plain(run) and find_kernel(run, position, "sample", sys.maxsize) is not None


def _is_plain(run: Run) -> bool:
    batches = run.batches
    return batches.augment is None and isinstance(batches.rows, ArrayRows) and knows_priors(run.bnn)
