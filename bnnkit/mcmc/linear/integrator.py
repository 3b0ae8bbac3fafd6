"""The Langevin integrator under a mass that is a matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bnnkit.mcmc.integrator import Integrator, IntegratorState, Move
from bnnkit.mcmc.linear.masses import DenseRoot, Kronecker, Matrix, from_tensors, to_tensors
from bnnkit.mcmc.linear.target import LinearTarget


@dataclass
class WhitenedState(IntegratorState):
    matrix: dict[str, Tensor] = field(default_factory=dict)


class WhitenedIntegrator(Integrator):
    """The splitting B A O A B (Leimkuhler and Matthews, 2013), so a `Move` is B A O A.

    A Gaussian's variance then has no bias at any stable step. Noise and scales that are inferred
    would turn a bias of ε in n variances into one of about ε √n sds in themselves.

    The momentum is R' m, which is N(0, T) whatever the mass, so `state.mass` stays at 1.
    The mass follows the latent scales, so these stand still. Other moves change them.
    """

    state: WhitenedState

    def __init__(self, target: LinearTarget) -> None:
        self._target, self._model, run = target, target.model, target.run
        batches = run.batches.endless(len(target.position))
        super().__init__(target.position, run.layout, self._add_whitened, batches, run.generator)
        self.state = WhitenedState(**vars(self.state))

    def restored(self) -> None:
        super().restored()
        if tensors := getattr(self.state, "matrix", None):
            self.matrix = from_tensors(tensors)
            self.follow_scales()

    def set_matrix(self, matrix: Matrix) -> None:
        self.state.matrix = {name: t.clone() for name, t in to_tensors(matrix).items()}
        self.restored()

    def follow_scales(self) -> None:
        """Call it whenever the latent scales, or the noise of a funnel, have changed."""
        self._factors = self._model.factors(self.position) if self._model.has_scales else None
        self._root = self.matrix.root(self._factors)
        if self._model.has_funnel:
            assert isinstance(self.matrix, Kronecker)
            self._root = self.matrix.at_noise(self.position[:, self._model.entries[-1:]])

    def whiten(self, gradients: Tensor) -> Tensor:
        return self._replaced(gradients, self._root.transposed_times)

    def colour(self, steps: Tensor) -> Tensor:
        return self._replaced(steps, self._root.times)

    def resolution(self) -> Tensor:
        return self.position.new_zeros(len(self.position), 1)

    def apply(self, moves: Sequence[Move]) -> Tensor:
        if (kernel := self._target.steps) is None:
            return super().apply(moves)
        assert isinstance(self._root, DenseRoot)
        first, self.state.steps = self.state.steps, self.state.steps + len(moves)
        return kernel.langevin(self.state.momentum, self._root.matrix, self._factors, moves, first)

    def move(self, move: Move, batch: Any) -> Tensor:
        value = self._add_gradient(self.state.momentum, batch, move.kick)
        before = self.state.momentum.clone()
        if move.decay != 1:
            self.thermalise(move.decay, move.spread)
        self._drift(before.add_(self.state.momentum), move.drift / 2)
        return value

    def close_step(self) -> None:
        if self.state.pending_kick:
            self.apply([Move(decay=1.0, spread=0.0, kick=self.state.pending_kick, drift=0.0)])
            self.state.pending_kick = 0.0

    def kick(self, gradient: Tensor, size: float = 0.0) -> None:
        super().kick(self.whiten(gradient.clone()), size)

    def drift(self, size: float) -> None:
        self._drift(self.state.momentum, size)

    def whitened_momentum(self, gradient: Tensor) -> Tensor:
        return super().whitened_momentum(self.whiten(gradient.clone()))

    def kinetic_energy(self, gradient: Tensor | None = None) -> Tensor:
        return super().kinetic_energy(None if gradient is None else self.whiten(gradient.clone()))

    def _closing_kick(self, decay: float) -> float:
        return self.state.pending_kick

    def _drift(self, momentum: Tensor, size: float) -> None:
        entries = self._model.entries
        steps = self._root.times(momentum.index_select(1, entries))
        self.position.index_add_(1, entries, steps, alpha=size)

    def _add_whitened(self, out: Tensor, batch: Any, alpha: float) -> Tensor:
        value = self._target.joint.add_to(gradient := self._noise.zero_(), batch, alpha)
        out.add_(self.whiten(gradient))
        return value

    def _replaced(self, vectors: Tensor, times: Any) -> Tensor:
        product = times(torch.index_select(vectors, 1, self._model.entries))
        return vectors.zero_().index_copy_(1, self._model.entries, product)
