"""The curvature by the whitened weights, as independent blocks in their eigenbases."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnnkit.laplace.linearisation import Local, Plan
from bnnkit.laplace.taps import HeadJacobian, Jacobian, gram
from bnnkit.likelihoods.fisher import from_runs


class Block(NamedTuple):
    """H = (left ⊗ right) diag(eigenvalues) (left ⊗ right)', for each group of a site.

    A diagonal block has no bases. The full matrix is one block over all sites, with in = 1.
    """

    eigenvalues: Tensor  # [groups, out, in], float64
    left: Tensor | None = None  # [groups, out, out]
    right: Tensor | None = None  # [groups, in, in]

    def from_eigenbasis(self, values: Tensor) -> Tensor:
        """[..., size] to [..., size]."""
        if self.left is None or self.right is None:
            return values
        matrices = values.to(self.left).unflatten(-1, self.eigenvalues.shape)
        return (self.left @ matrices @ self.right.mT).flatten(-3).to(values)

    def to_eigenbasis(self, values: Tensor) -> Tensor:
        if self.left is None or self.right is None:
            return values
        return Block(self.eigenvalues, self.left.mT, self.right.mT).from_eigenbasis(values)

    def variances(self, precision: float) -> Tensor:
        return (self.eigenvalues + precision).reciprocal()


class Curvature:
    """Sums Σ J'ΛJ over runs of rows, in float64."""

    def __init__(self, plan: Plan) -> None:
        factored = [plan.structure == "kron" and name in plan.factored for name in plan.sites]
        self._is_factored = [True] if plan.structure == "full" else factored
        self._sums: list[list[Tensor]] = []
        self._positions: list[Any] = [0] * len(self._is_factored)

    def add(self, local: Local, weights: Tensor) -> None:
        """`weights`, one per row or per run of outputs, say how much the inputs there count."""
        output_grams: dict[int, Tensor] = {}  # A layer's weight and bias often have the same.
        for place, jacobian in enumerate(local.jacobians):
            rows, positions = jacobian.inputs.shape[:2]
            is_by_run = isinstance(jacobian, HeadJacobian)
            shares = weights if is_by_run else weights.mean(1, keepdim=True).expand(rows, positions)
            if self._is_factored[place]:
                if id(jacobian.grads) not in output_grams:
                    output_grams[id(jacobian.grads)] = jacobian.output_gram()
                inputs = jacobian.inputs * shares.sqrt().to(jacobian.inputs)[..., None, None]
                terms = [output_grams[id(jacobian.grads)], gram(inputs)]
            else:
                terms = [jacobian.squares()]
            if place == len(self._sums):
                self._sums.append([torch.zeros_like(t, dtype=torch.float64) for t in terms])
            for total, term in zip(self._sums[place], terms, strict=True):
                total.add_(term)
            self._positions[place] += shares.sum()

    def blocks(self, dtype: torch.dtype) -> list[Block]:
        if not all(total.isfinite().all() for sums in self._sums for total in sums):
            raise ValueError(
                "The curvature is not finite: on some training row, the net's outputs or their "
                "derivatives overflow. Check that the inputs are scaled as they were in training."
            )
        blocks, previous = [], None
        for sums, positions in zip(self._sums, self._positions, strict=True):
            if len(sums) == 1:
                blocks.append(Block(sums[0]))
                continue
            if previous is None or not torch.equal(previous, sums[0]):
                previous, (of_outputs, left) = sums[0], _eigenpairs(sums[0], dtype)
            of_inputs, right = _eigenpairs(sums[1] / positions, dtype)
            blocks.append(Block(of_outputs.unsqueeze(2) * of_inputs.unsqueeze(1), left, right))
        return blocks


class Spread(NamedTuple):
    """The covariance of each run of outputs, basis diag(variances) basis'."""

    variances: Tensor  # [runs, width]
    basis: Tensor | None  # [runs, width, width], one for all runs, or None for the identity
    shape: torch.Size  # of the outputs
    dim: int  # along which their runs lie
    joint: Tensor | None = None  # [draws, runs, width]: from draws of the weights

    def marginal(self) -> Tensor:
        """Shaped like the outputs."""
        runs = self.variances
        if self.basis is not None:
            runs = runs.unsqueeze(1) @ self.basis.square().mT
        return from_runs(runs, self.shape, self.dim)

    def covariance(self) -> Tensor:
        if self.basis is None:
            return self.variances.diag_embed()
        return (self.basis * self.variances.unsqueeze(1)) @ self.basis.mT

    def deviations(self, normals: Tensor) -> Tensor:
        """[draws, width] to [draws, *shape], by the one square root that is symmetric."""
        scale = self.variances.sqrt().unsqueeze(1)
        if self.joint is not None:
            runs = self.joint.transpose(0, 1)
        elif self.basis is None:
            runs = normals * scale
        else:
            runs = (normals @ self.basis * scale) @ self.basis.mT
        dim = self.dim % len(self.shape) + 1
        return from_runs(runs.transpose(0, 1), (len(normals), *self.shape), dim)


def spread_of(local: Local, blocks: Sequence[Block], plan: Plan) -> Callable[[float], Spread]:
    """J Cov J' as a function of the prior precision, with all that is free of it done once."""
    terms = [_projected(j, block) for j, block in zip(local.jacobians, blocks, strict=True)]
    layout = local.outputs.shape, plan.dim

    def spread(precision: float) -> Spread:
        total = sum(
            _covariance(*term, block.variances(precision), plan.width)
            for term, block in zip(terms, blocks, strict=True)
        )
        assert isinstance(total, Tensor)
        if plan.is_head:  # Its weight and bias share their basis.
            return Spread(total, None if blocks[0].left is None else blocks[0].left[0], *layout)
        is_finite = total.isfinite().flatten(1).all(1, keepdim=True)
        variances, basis = _eigenpairs(total.where(is_finite.unsqueeze(2), 0), local.outputs.dtype)
        return Spread(variances.where(is_finite, torch.nan).to(basis), basis, *layout)

    return spread


def shifts_of(local: Local, steps: Sequence[Tensor]) -> Tensor:
    """J z as [draws, values], run by run, for whitened steps z of [draws, size] per block."""
    total = local.outputs.new_zeros(len(steps[0]), local.outputs.numel())
    for jacobian, step in zip(local.jacobians, steps, strict=True):
        inputs = jacobian.inputs
        matrices = step.to(inputs).view(len(step), inputs.shape[2], -1, inputs.shape[3])
        if isinstance(jacobian, HeadJacobian):
            shift = torch.einsum("blgi,dgoi->dblo", inputs, matrices)
        elif jacobian.is_shared or inputs.shape[3] == 1:
            shift = torch.einsum("kbw,dw->dbk", jacobian.dense(), matrices.flatten(1))
        else:  # Draw by draw, so that the layer's activations are held only once.
            moved = (torch.einsum("blgi,goi->blgo", inputs, matrix) for matrix in matrices)
            shift = torch.stack([torch.einsum("kblgo,blgo->bk", jacobian.grads, m) for m in moved])
        total += shift.reshape(total.shape)
    return total


def _projected(
    jacobian: Jacobian | HeadJacobian, block: Block
) -> tuple[Tensor | None, Tensor | None]:
    """In the block's eigenbasis: derivatives as [rows, outputs, n], and squared inputs.

    The first is None for the identity. The second is None where it is folded into the first.
    """
    inputs = _rotated(jacobian.inputs, block.right)
    if isinstance(jacobian, HeadJacobian):
        return None, inputs.flatten(0, 1).square()
    rotated = Jacobian(_rotated(jacobian.grads, block.left), inputs)
    if rotated.is_shared:
        return rotated.dense().transpose(0, 1), None
    return rotated.grads.flatten(2).transpose(0, 1), inputs.squeeze(1).square()


def _covariance(
    grads: Tensor | None, squares: Tensor | None, variances: Tensor, width: int
) -> Tensor:
    if squares is None:
        weights = variances.view(1, -1)
    else:
        weights = torch.einsum("bgi,goi->bgo", squares, variances.to(squares)).flatten(1)
    if grads is None:
        return weights
    runs = grads.unflatten(1, (-1, width))
    return ((runs * weights.to(runs)[:, None, None]) @ runs.mT).flatten(0, 1).double()


def _rotated(vectors: Tensor, basis: Tensor | None) -> Tensor:
    if basis is None:
        return vectors
    return torch.einsum("...gn,gnm->...gm", vectors.to(basis), basis)


def _eigenpairs(matrices: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrices)
    return values.clamp(min=0), vectors.to(dtype).contiguous()
