"""Λ, the Fisher information: the expected curvature of a likelihood in the net's outputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Fisher:
    """Λ = diag(d) for each run of outputs along the last dimension, or diag(d) - d d' (softmax)."""

    d: Tensor  # [rows, positions, width]
    is_softmax: bool = False

    def roots(self) -> Iterator[Tensor]:
        """One tensor r like `d` per output of a row, with Σ r r' = Λ."""
        sqrt = self.d.sqrt()
        for position in range(self.d.shape[1]):
            for column in range(self.d.shape[2]):
                root, scale = torch.zeros_like(self.d), sqrt[:, position, column]
                root[:, position, column] = scale
                if self.is_softmax:
                    root[:, position] -= scale.unsqueeze(1) * self.d[:, position]
                yield root

    def diagonal(self) -> Tensor:
        d = self.d.flatten(0, 1)
        return d * (1 - d) if self.is_softmax else d

    def total(self) -> Tensor:
        """Σ Λ over rows and positions."""
        d = self.d.flatten(0, 1)
        return d.sum(0).diag() - d.T @ d if self.is_softmax else d.sum(0).diag()


def in_runs(outputs: Tensor) -> Tensor:
    """Outputs of any shape as [rows, positions, width]."""
    return outputs.reshape(len(outputs), -1, outputs.shape[-1] if outputs.ndim > 1 else 1)
