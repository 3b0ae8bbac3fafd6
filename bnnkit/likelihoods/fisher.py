"""Λ, the Fisher information: the expected curvature of a likelihood in the net's outputs.

It is kept as one block for each run of outputs along one dimension, such as a pixel's classes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Fisher:
    """Λ = diag(d)."""

    d: Tensor  # shaped like the outputs
    dim: int = field(default=-1, kw_only=True)  # along which the runs lie

    def roots(self) -> Iterator[Tensor]:
        """One tensor r like the outputs per output of a row, run by run, with Σ r r' = Λ."""
        shape = in_runs(self.d, self.dim).shape
        for position in range(shape[1]):
            for values in self._roots_at(position):
                root = self.d.new_zeros(shape)
                root[:, position] = values
                yield from_runs(root, self.d.shape, self.dim)

    def diagonal(self) -> Tensor:
        """[runs, width]."""
        return self._flat(self.d)

    def total(self) -> Tensor:
        """The sum of the blocks."""
        return self.diagonal().sum(0).diag()

    def _roots_at(self, position: int) -> Iterator[Tensor]:
        sqrt = in_runs(self.d, self.dim)[:, position].sqrt()
        columns = torch.arange(sqrt.shape[1], device=sqrt.device)
        return (sqrt * (columns == column) for column in columns)

    def _flat(self, values: Tensor) -> Tensor:
        return in_runs(values, self.dim).flatten(0, 1)


@dataclass(frozen=True)
class SoftmaxFisher(Fisher):
    """Λ = diag(d) - d p', for probabilities p, and d = p times the weight of their target."""

    p: Tensor

    def diagonal(self) -> Tensor:
        return self._flat(self.d * (1 - self.p))

    def total(self) -> Tensor:
        d = self._flat(self.d)
        return d.sum(0).diag() - d.T @ self._flat(self.p)

    def _roots_at(self, position: int) -> Iterator[Tensor]:
        p = in_runs(self.p, self.dim)[:, position]
        return (root - root.sum(1, keepdim=True) * p for root in super()._roots_at(position))


@dataclass(frozen=True)
class ScoreFisher(Fisher):
    """Λ = Σ s s', over derivatives s of the log density. `d` gives only the shape."""

    scores: Callable[[], Iterator[Tensor]]

    def diagonal(self) -> Tensor:
        return self._flat(sum((score.square() for score in self.scores()), self.d * 0))

    def total(self) -> Tensor:
        return sum((s.T @ s for s in map(self._flat, self.scores())), self.d.new_zeros(()))

    def roots(self) -> Iterator[Tensor]:
        runs = (in_runs(score, self.dim) for score in self.scores())
        values, vectors = torch.linalg.eigh(sum(s[..., None] * s[..., None, :] for s in runs))
        factors = vectors * values.clamp(min=0).sqrt().unsqueeze(-2)
        for position in range(factors.shape[1]):
            for column in factors[:, position].unbind(-1):
                root = torch.zeros_like(values)
                root[:, position] = column
                yield from_runs(root, self.d.shape, self.dim)


def in_runs(outputs: Tensor, dim: int = -1) -> Tensor:
    """Outputs of any shape as [rows, positions, width], with the width from dimension `dim`."""
    width = outputs.shape[dim] if outputs.ndim > 1 else 1
    return outputs.movedim(dim, -1).reshape(len(outputs), -1, width)


def from_runs(runs: Tensor, shape: Sequence[int], dim: int = -1) -> Tensor:
    """The inverse of `in_runs`, for outputs of `shape`."""
    sizes = list(shape)
    sizes.append(sizes.pop(dim))
    return runs.reshape(sizes).movedim(-1, dim)
