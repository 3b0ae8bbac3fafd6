"""The Cholesky factor L(u) of an inferred correlation, and its action on blocks of a tensor."""

import torch
from torch import Tensor

from bnnkit.priors.base import LatentCorrelation


def root_of(correlation: LatentCorrelation, u: Tensor) -> Tensor:
    """L, as [*u.shape, block, block] in float64. Autograd can go through it."""
    return torch.linalg.cholesky_ex(correlation.matrices(u.double())[0]).L


def root_and_rate(correlation: LatentCorrelation, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """L, its inverse, and the lower-triangular R with dL/du = L R, in the dtype of `u`.

    Differentiating K = L L' gives R + R' = L⁻¹ (dK/du) L⁻ᵀ.
    """
    matrix, slope = correlation.matrices(u.double())
    root = torch.linalg.cholesky_ex(matrix).L
    identity = torch.eye(correlation.block, dtype=root.dtype, device=root.device)
    inverse = torch.linalg.solve_triangular(root, identity, upper=False)
    rate = (inverse @ slope @ inverse.mT).tril_()
    rate.diagonal(dim1=-2, dim2=-1).mul_(0.5)
    return root.to(u.dtype), inverse.to(u.dtype), rate.to(u.dtype)


def times_root(values: Tensor, root: Tensor, shape: torch.Size, power: int = 1) -> Tensor:
    """L^`power` times each block of `values`, [..., *shape]. Leading dimensions broadcast."""
    blocks = values.reshape(*values.shape[: values.ndim - len(shape)], -1, root.shape[-1])
    upper = root.to(values.dtype).mT
    if power == 1:
        result = blocks @ upper
    else:
        result = torch.linalg.solve_triangular(upper, blocks, upper=True, left=False)
    return result.reshape(*result.shape[:-2], *shape).contiguous()


def log_determinant(root: Tensor) -> Tensor:
    return root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
