"""Convolution filters whose neighbouring taps are correlated (Fortuin et al., 2022)."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from bnnkit.checks import check_choice, check_positive
from bnnkit.data.arrays import constant
from bnnkit.priors.base import AddScore, Prior
from bnnkit.priors.independent import Gaussian

_MOST_TAPS = 4096
_WORST_CONDITION = 1e12


@dataclass(frozen=True, eq=False, repr=False)
class Matern(Prior):
    """Each filter is N(0, std² K), with K the Matérn correlation between its taps.

    Tensors that are not filters get the plain Gaussian with the same `std`, `gain` and `center`.

    Attributes:
        nu: Smoothness: 0.5, 1.5 or 2.5.
        lengthscale: In pixels.
        kernel: The shape of the filters, which `lift` fills in for each tensor.

    Examples:
        >>> bnn = bk.lift(bk.nets.cnn(), bk.priors.Matern(nu=1.5, lengthscale=2.0))
    """

    nu: float = 0.5
    lengthscale: float = 1.0
    kernel: tuple[int, ...] = field(default=(), kw_only=True, repr=False)  # set by `lift`

    independent: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("nu", self.nu, (0.5, 1.5, 2.5))
        object.__setattr__(self, "nu", float(self.nu))
        object.__setattr__(self, "lengthscale", check_positive("lengthscale", self.lengthscale))
        object.__setattr__(self, "kernel", tuple(self.kernel))
        if math.prod(self.kernel) > _MOST_TAPS:
            raise ValueError(
                f"A {self.kernel} kernel has more than the {_MOST_TAPS} taps that Matern "
                "handles. Give that layer another prior."
            )
        if np.linalg.cond(self.correlation) > _WORST_CONDITION:
            raise ValueError(
                f"lengthscale={self.lengthscale} makes the taps of a {self.kernel} kernel "
                "identical to rounding error. Lower it."
            )

    def for_tensor(self, kernel: tuple[int, ...] | None) -> Prior:
        if kernel is None:
            return Gaussian(self.std, gain=self.gain, center=self.center)
        return replace(self, kernel=kernel)

    @cached_property
    def correlation(self) -> np.ndarray:
        """K, with the taps in the order in which a filter flattens."""
        taps = np.array(list(np.ndindex(*self.kernel)), dtype=np.float64)
        distance = np.linalg.norm(taps[:, None] - taps, axis=-1)
        r = math.sqrt(2 * self.nu) * distance / self.lengthscale
        return {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[self.nu] * np.exp(-r)

    @cached_property
    def cholesky(self) -> np.ndarray:
        """The lower-triangular L with K = L L'."""
        return np.linalg.cholesky(self.correlation)

    def covariance_root(self) -> np.ndarray:
        return self.cholesky

    @cached_property
    def _whitener(self) -> np.ndarray:
        return np.linalg.inv(self.cholesky)

    def log_prob(self, z: Tensor) -> Tensor:
        whitener = constant(self, "_whitener", z)
        log_diagonal = whitener.diagonal().log().view(self.kernel)
        return Gaussian().log_prob(times_blocks(z, whitener)) + log_diagonal

    def sample(self, like: Tensor) -> Tensor:
        return times_blocks(torch.randn_like(like), constant(self, "cholesky", like))

    def scorer(self, std: Tensor) -> AddScore:
        # Two triangular factors lose half as many digits as the precision matrix would.
        whitener = std.new_tensor(self._whitener) / std
        return lambda out, deviation, alpha: out.sub_(
            times_blocks(times_blocks(deviation, whitener), whitener.T), alpha=alpha
        )


def times_blocks(filters: Tensor, matrix: Tensor) -> Tensor:
    """`matrix` times each block of as many consecutive entries as it has columns."""
    if len(matrix) == 1:
        return filters * matrix[0, 0]
    return (filters.reshape(-1, len(matrix)) @ matrix.T).view(filters.shape)
