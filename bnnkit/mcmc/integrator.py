"""Langevin dynamics for all chains at once, in place."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from bnnkit.engine.gradient import AddGradient


class Langevin:
    """The GGMC splitting O B A B O (Garriga-Alonso and Fortuin, 2021), which targets p^(1/T).

    For step size h, mass M, momentum decay a and ξ ~ N(0, I):

        O: m ← a m + sqrt((1 - a²) T M) ξ
        B: m ← m + (h / 2) ∇ log p(w)
        A: w ← w + h m / M

    A step's closing B shares its gradient with the next one's opening B, so `step` does B O B A.
    With a = 0 this is SGLD, and it is SGHMC with the step size h sqrt((1 + a) / 2).

    O alone preserves the target, so with `refresh` = k it is done once for about k steps. The gaps
    vary, because a mode that swings in time with a fixed gap would never be damped.
    """

    def __init__(
        self,
        position: Tensor,
        add_gradient: AddGradient,
        generator: torch.Generator,
        *,
        decay: float,
        refresh: int = 1,
    ) -> None:
        self.position = position
        self.momentum = torch.zeros_like(position)
        self.add_gradient = add_gradient
        self.decay = decay
        self.refresh = refresh
        self.set_mass(position.new_ones(position.shape[1]))
        self._generator = generator
        self._gaps = random.Random(generator.initial_seed())
        self._noise = torch.empty_like(position)
        self._gap = self._since_refresh = 0
        self._owed = 0.0  # the closing B of the last step

    def set_mass(self, mass: Tensor) -> None:
        """Follow this with `redraw`: the old momentum does not suit the new mass."""
        self.root_mass, self._inverse_mass = mass.sqrt(), mass.reciprocal()

    def redraw(self, temperature: float) -> None:
        self.momentum.zero_()
        self._thermalise(0.0, temperature)
        self._owed = 0.0

    def step(self, batch: Any, h: float, temperature: float) -> Tensor:
        self._since_refresh += 1
        if self._since_refresh >= self._gap:
            decay = self.decay**self._since_refresh
            self._thermalise(decay, temperature)
            self._owed *= decay
            self._gap, self._since_refresh = self._next_gap(), 0
        value = self.add_gradient(self.momentum, batch, self._owed + h / 2)
        self.position.addcmul_(self.momentum, self._inverse_mass, value=h)
        self._owed = h / 2
        return value

    def whitened_momentum(self, gradient: Tensor | None = None) -> Tensor:
        """m / sqrt(M), which is N(0, T) once the `gradient` at this position closes the step."""
        momentum = self.momentum if gradient is None else self.momentum + self._owed * gradient
        return momentum / self.root_mass

    def _thermalise(self, decay: float, temperature: float) -> None:
        self.momentum.mul_(decay)
        if temperature:
            self._noise.normal_(generator=self._generator)
            scale = math.sqrt((1 - decay**2) * temperature)
            self.momentum.addcmul_(self._noise, self.root_mass, value=scale)

    def _next_gap(self) -> int:
        half = self.refresh // 2
        return self._gaps.randint(self.refresh - half, self.refresh + half) if half else 1
