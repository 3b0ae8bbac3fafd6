"""Convolution filters whose neighbouring taps are correlated (Fortuin et al., 2022)."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bnnkit.checks import check_choice, check_positive
from bnnkit.data.arrays import constant
from bnnkit.priors.base import AddScore, LatentCorrelation, Prior
from bnnkit.priors.independent import Gaussian

_MOST_TAPS = 4096
_MOST_TAPS_IF_INFERRED = 512  # Each step factorises K.
_WORST_CONDITION = 1e12
_LOG_LENGTHSCALE_STD = 1.5  # Below 0.25 pixels, where taps are independent, lies 18% of the prior.
_NUGGET = 1e-4  # It keeps K's condition number below taps / nugget at any lengthscale.
_FURTHEST = 40.0  # K is zero to rounding beyond this r, and subnormal numbers are slow.


@dataclass(frozen=True, eq=False, repr=False)
class Matern(Prior):
    """Each filter is N(0, std² K), with K the Matérn correlation between its taps.

    Tensors that are not filters get the plain Gaussian with the same `std`, `gain` and `center`.

    Attributes:
        nu: Smoothness: 0.5, 1.5 or 2.5.
        lengthscale: In pixels. None infers one for each layer, as the site
            `"<name>.log_lengthscale"` with the prior N(0, 1.5²), and makes 0.01% of each tap's
            variance independent. Methods that seek a mode, such as `bk.train`, then use 1.
        kernel: The shape of the filters, which `lift` fills in for each tensor.

    Examples:
        >>> bnn = bk.lift(bk.nets.cnn(), bk.priors.Matern(nu=1.5, lengthscale=2.0))
        >>> inferred = bk.lift(bk.nets.cnn(), bk.priors.Matern(lengthscale=None))
    """

    nu: float = 0.5
    lengthscale: float | None = 1.0
    kernel: tuple[int, ...] = field(default=(), kw_only=True, repr=False)  # set by `lift`

    independent: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("nu", self.nu, (0.5, 1.5, 2.5))
        object.__setattr__(self, "nu", float(self.nu))
        object.__setattr__(self, "kernel", tuple(self.kernel))
        if self.lengthscale is not None:
            object.__setattr__(self, "lengthscale", check_positive("lengthscale", self.lengthscale))
        elif math.prod(self.kernel) > _MOST_TAPS_IF_INFERRED:
            raise ValueError(
                f"A {self.kernel} kernel has more than the {_MOST_TAPS_IF_INFERRED} taps for "
                "which Matern can infer the lengthscale. Give that layer a fixed one."
            )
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

    def latent_correlation(self) -> LatentCorrelation | None:
        is_inferred = self.lengthscale is None and math.prod(self.kernel) > 1
        return _InferredMatern(self.nu, self.kernel) if is_inferred else None

    def without_scales(self) -> Prior:
        return replace(self, lengthscale=1.0) if self.lengthscale is None else self

    @cached_property
    def correlation(self) -> np.ndarray:
        """K, with the taps in the order in which a filter flattens."""
        r = math.sqrt(2 * self.nu) * _distances(self.kernel) / (self.lengthscale or 1.0)
        return _polynomials(self.nu, r)[0] * np.exp(-r)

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


@dataclass(frozen=True)
class _InferredMatern(LatentCorrelation):
    nu: float
    kernel: tuple[int, ...]

    @property
    def block(self) -> int:
        return math.prod(self.kernel)

    @property
    def prior(self) -> Prior:
        return Gaussian(_LOG_LENGTHSCALE_STD)

    @property
    def _unit_r(self) -> np.ndarray:
        return math.sqrt(2 * self.nu) * _distances(self.kernel)

    @property
    def _nugget(self) -> np.ndarray:
        return _NUGGET * np.eye(self.block)

    def matrices(self, u: Tensor) -> tuple[Tensor, Tensor]:
        inverse_lengthscale = u.clamp(min=-math.log(_FURTHEST)).neg().exp()[..., None, None]
        r = (constant(self, "_unit_r", u) * inverse_lengthscale).clamp(max=_FURTHEST)
        decay, (value, slope) = (1 - _NUGGET) * r.neg().exp(), _polynomials(self.nu, r)
        return value * decay + constant(self, "_nugget", u), slope * decay


def _distances(kernel: tuple[int, ...]) -> np.ndarray:
    taps = np.array(list(np.ndindex(*kernel)), dtype=np.float64)
    return np.linalg.norm(taps[:, None] - taps, axis=-1)


def _polynomials(nu: float, r: Any) -> tuple[Any, Any]:
    """What multiplies exp(-r) in the correlation, and in its slope by the log lengthscale."""
    if nu == 0.5:
        return 1, r
    return (1 + r, r**2) if nu == 1.5 else (1 + r + r**2 / 3, r**2 * (1 + r) / 3)


def times_blocks(filters: Tensor, matrix: Tensor) -> Tensor:
    """`matrix` times each block of as many consecutive entries as it has columns."""
    if len(matrix) == 1:
        return filters * matrix[0, 0]
    return (filters.reshape(-1, len(matrix)) @ matrix.T).view(filters.shape)
