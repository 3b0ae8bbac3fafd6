"""The mass M = J' Λ J + P, as a full matrix or as Kronecker factors.

Each form gives a root R with R R' = M⁻¹. It acts on [chains, entries], in `LinearModel`'s order.
The field names are stored keys.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

_JITTER = 1e-15  # per row of the matrix, as a share of its diagonal, for exactly collinear columns


class DenseRoot(NamedTuple):
    matrix: Tensor  # R, upper triangular: one for each chain, or one for all

    def times(self, vectors: Tensor) -> Tensor:
        return DenseRoot(self.matrix.mT).transposed_times(vectors)

    def transposed_times(self, vectors: Tensor) -> Tensor:
        if self.matrix.ndim == 2:
            return vectors @ self.matrix
        return (vectors.unsqueeze(1) @ self.matrix).squeeze(1)

    def log_determinant(self) -> Tensor:
        return self.matrix.diagonal(dim1=-2, dim2=-1).log().sum(-1)


@dataclass(frozen=True)
class Dense:
    """The log-likelihood is about d' pull - d' information d / 2, at d = w - loc."""

    information: Tensor
    pull: Tensor
    precision: Tensor  # of the prior of z

    def root(self, factors: Tensor | None = None) -> DenseRoot:
        """For z, where d = factors (z - loc)."""
        matrix = self.information
        matrix = matrix.clone() if factors is None else matrix * _outer(factors)
        diagonal = matrix.diagonal(dim1=-2, dim2=-1)
        diagonal.add_(self.precision).mul_(1 + _JITTER * len(self.precision))
        upper, failed = torch.linalg.cholesky_ex(matrix, upper=True)
        if failed.any():  # Any mass is valid.
            upper = torch.where(failed[..., None, None] > 0, diagonal.sqrt().diag_embed(), upper)
        identity = torch.ones_like(self.precision).diag()
        return DenseRoot(torch.linalg.solve_triangular(upper, identity, upper=True))

    def diagonal(self) -> Tensor:
        return self.information.diagonal() + self.precision

    def stiffness(self, diagonal: Tensor) -> float:
        """The least c for which c diag(`diagonal`) is as heavy as M in every direction."""
        scaled = (self.information + self.precision.diag()) * _outer(diagonal.rsqrt())
        return float(torch.linalg.eigvalsh(scaled)[-1])


@dataclass(frozen=True)
class Kronecker:
    """M = P^½ (I + A ⊗ B) P^½ for W, and a diagonal for the likelihood's own sites.

    With fewer rows than inputs, B has as many directions as there are rows.
    """

    output_basis: Tensor  # the eigenvectors of A
    input_basis: Tensor  # of B
    eigenvalues: Tensor  # of A ⊗ B, as [outputs, directions]
    precision: Tensor  # of the prior, for each input
    own: Tensor
    centre: Tensor  # the likelihood's own sites where it was measured

    def root(self, factors: Tensor | None = None) -> "Kronecker":
        return self

    def at_noise(self, log_noise: Tensor) -> "Kronecker":
        """A root for each chain's `log_noise` [chains, 1], under which the noise stands still."""
        eigenvalues = self.eigenvalues * (2 * (self.centre - log_noise)).exp().unsqueeze(2)
        return replace(self, eigenvalues=eigenvalues, own=torch.full_like(self.own, torch.inf))

    def times(self, vectors: Tensor) -> Tensor:
        matrices, own = self._split(vectors)
        matrices = self._scaled(matrices, self._shrinkage) * self.precision.rsqrt()
        return torch.cat([matrices.flatten(1), own * self.own.rsqrt()], dim=1)

    def transposed_times(self, vectors: Tensor) -> Tensor:
        matrices, own = self._split(vectors)
        matrices = self._scaled(matrices * self.precision.rsqrt(), self._shrinkage)
        return torch.cat([matrices.flatten(1), own * self.own.rsqrt()], dim=1)

    def solve(self, vectors: Tensor) -> Tensor:
        """Undoes `times` in W, and leaves the rest as it is."""
        matrices, own = self._split(vectors)
        matrices = self._scaled(matrices * self.precision.sqrt(), (1 + self.eigenvalues).sqrt() - 1)
        return torch.cat([matrices.flatten(1), own], dim=1)

    def log_determinant(self) -> Tensor:
        prior = len(self.output_basis) * self.precision.log().sum()
        return -(prior + self.eigenvalues.log1p().sum() + self.own.log().sum()) / 2

    def diagonal(self) -> Tensor:
        data = self.output_basis.square() @ self.eigenvalues @ self.input_basis.square().T
        return torch.cat([((1 + data) * self.precision).flatten(), self.own])

    def stiffness(self, diagonal: Tensor) -> float:
        """As for `Dense`, but only a bound."""
        matrices, own = self._split(diagonal.unsqueeze(0))
        net = (1 + self.eigenvalues.max()) * (self.precision / matrices).max()
        return float(torch.cat([net.view(1), self.own / own[0]]).max())

    @cached_property
    def _shrinkage(self) -> Tensor:
        return (1 + self.eigenvalues).rsqrt() - 1

    def _scaled(self, matrices: Tensor, change: Tensor) -> Tensor:
        """Times 1 + `change` along each eigenvector of A ⊗ B."""
        along = self.output_basis.T @ (matrices @ self.input_basis)
        return matrices + self.output_basis @ (along * change) @ self.input_basis.T

    def _split(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        shape = len(self.output_basis), len(self.precision)
        matrices, own = vectors.split([shape[0] * shape[1], len(self.own)], dim=1)
        return matrices.unflatten(1, shape), own


Matrix = Dense | Kronecker
Root = DenseRoot | Kronecker


def to_tensors(matrix: Matrix) -> dict[str, Tensor]:
    return {field.name: getattr(matrix, field.name) for field in fields(matrix)}


def from_tensors(tensors: dict[str, Tensor]) -> Matrix:
    return (Dense if "information" in tensors else Kronecker)(**tensors)


def _outer(vectors: Tensor) -> Tensor:
    return vectors.unsqueeze(-1) * vectors.unsqueeze(-2)
