"""Derivatives of a batch's outputs by one site, kept as the two factors that layers give."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bnnkit.likelihoods.fisher import Fisher


class Jacobian(NamedTuple):
    """J[k, row] = Σ over positions of grads ⊗ inputs, for a site seen as [groups, out, in].

    k counts backward passes. If those start from the roots of Λ, Σ J'J is the curvature.
    """

    grads: Tensor  # [k, rows, positions, groups, out]
    inputs: Tensor  # [rows, positions, groups, in]

    @classmethod
    def of_dense(cls, dense: Tensor) -> "Jacobian":
        """From [k, rows, weights]."""
        return cls(dense[:, :, None, None], dense.new_ones(dense.shape[1], 1, 1, 1))

    @classmethod
    def of_uses(cls, uses: Sequence["Jacobian"]) -> "Jacobian":
        """A layer that runs twice has twice the positions."""
        if len(uses) == 1:
            return uses[0]
        return cls(torch.cat([u.grads for u in uses], 2), torch.cat([u.inputs for u in uses], 1))

    @property
    def is_shared(self) -> bool:
        return self.inputs.shape[1] > 1

    def dense(self) -> Tensor:
        """[k, rows, weights]."""
        return torch.einsum("kblgo,blgi->kbgoi", self.grads, self.inputs).flatten(2)

    def output_gram(self) -> Tensor:
        return gram(self.grads)

    def squares(self) -> Tensor:
        """The diagonal of Σ J'J, as [groups, out, in]."""
        if self.is_shared:
            return self.dense().square().sum((0, 1)).view(*self.grads.shape[3:], -1)
        return torch.einsum("blgo,blgi->goi", self.grads.square().sum(0), self.inputs.square())

    def footprint(self) -> int:
        """About how many numbers working with it takes."""
        dense = self.grads[:, :, 0].numel() * self.inputs.shape[-1] if self.is_shared else 0
        return self.grads.numel() + self.inputs.numel() + dense


class HeadJacobian(NamedTuple):
    """For a dense layer whose outputs are the net's. Its `grads` are the identity, times √Λ."""

    grads: Fisher | None
    inputs: Tensor  # [rows, positions, 1, in]

    def output_gram(self) -> Tensor:
        assert self.grads is not None
        return self.grads.total().unsqueeze(0)

    def squares(self) -> Tensor:
        assert self.grads is not None
        inputs = self.inputs.flatten(0, 2)
        return (self.grads.diagonal().to(inputs).T @ inputs.square()).unsqueeze(0)

    def footprint(self) -> int:
        return self.inputs.numel()


def gram(vectors: Tensor) -> Tensor:
    """Σ v v' for each group: [..., groups, n] to [groups, n, n]."""
    stacked = vectors.flatten(0, -3).transpose(0, 1)
    return stacked.mT @ stacked
