"""Priors under which all weights are independent."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bnnkit.checks import check_positive
from bnnkit.priors.base import AddScore, Prior


@dataclass(frozen=True, eq=False, repr=False)
class Gaussian(Prior):
    """Normal weights. See `Prior` for `std`, `gain` and `center`.

    Examples:
        >>> bnn = bk.lift(net, bk.priors.Gaussian(gain=3.0))
    """

    std: float | None = None

    def log_prob(self, z: Tensor) -> Tensor:
        return -0.5 * z.square() - 0.5 * math.log(2 * math.pi)

    def sample(self, like: Tensor) -> Tensor:
        return torch.randn_like(like)

    def scorer(self, std: Tensor) -> AddScore:
        precision = std**-2
        return lambda out, deviation, alpha: out.addcmul_(deviation, precision, value=-alpha)


@dataclass(frozen=True, eq=False, repr=False)
class Laplace(Prior):
    """Weights with density exp(-|w| / b) / (2 b), where b = std / sqrt(2).

    Examples:
        >>> bnn = bk.lift(net, bk.priors.Laplace(std=0.1))
    """

    std: float | None = None

    def log_prob(self, z: Tensor) -> Tensor:
        return -math.sqrt(2) * z.abs() - 0.5 * math.log(2)

    def sample(self, like: Tensor) -> Tensor:
        first, second = (torch.empty_like(like).exponential_() for _ in range(2))
        return (first - second) / math.sqrt(2)

    def scorer(self, std: Tensor) -> AddScore:
        rate = math.sqrt(2) / std
        return lambda out, deviation, alpha: out.addcmul_(deviation.sign(), rate, value=-alpha)


@dataclass(frozen=True, eq=False, repr=False)
class StudentT(Prior):
    """Heavy-tailed weights with `df` degrees of freedom and scale std * sqrt((df - 2) / df).

    With df <= 2 there is no standard deviation, so give `scale` in place of `std`.

    Examples:
        >>> bnn = bk.lift(net, bk.priors.StudentT(df=3))
        >>> cauchy = bk.priors.StudentT(df=1, scale=0.05)
    """

    df: float = 3.0
    scale: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "df", check_positive("df", self.df))
        if self.scale is not None:
            object.__setattr__(self, "scale", check_positive("scale", self.scale))
            if self.std is not None:
                raise ValueError(f"Give std or scale, not both: got {self.std} and {self.scale}.")
        elif self.df <= 2:
            raise ValueError(
                f"With df={self.df} the variance is infinite, so std has no meaning. "
                "Give scale=, or a df above 2."
            )

    @property
    def _unit_scale(self) -> float:
        return math.sqrt((self.df - 2) / self.df) if self.df > 2 else 1.0

    @property
    def width(self) -> float:
        """The density of z falls as a power of 1 + z² / width."""
        return self.df * self._unit_scale**2

    def spread(self, default: float) -> float:
        return super().spread(default if self.scale is None else self.scale / self._unit_scale)

    def log_prob(self, z: Tensor) -> Tensor:
        width = self.width
        half = (self.df + 1) / 2
        constant = math.lgamma(half) - math.lgamma(self.df / 2) - 0.5 * math.log(math.pi * width)
        return constant - half * torch.log1p(z.square() / width)

    def sample(self, like: Tensor) -> Tensor:
        law = torch.distributions.StudentT(like.new_full((), self.df), scale=self._unit_scale)
        return law.sample(like.shape)

    def scorer(self, std: Tensor) -> AddScore:
        width = self.width * std**2
        return lambda out, deviation, alpha: out.addcdiv_(
            deviation, torch.addcmul(width, deviation, deviation), value=-alpha * (self.df + 1)
        )


@dataclass(frozen=True, eq=False, repr=False)
class Secant(Prior):
    """Density sech(π z / 2) / 2. With std = π / 2 it is the law of the log of a half-Cauchy."""

    std: float | None = None

    def log_prob(self, z: Tensor) -> Tensor:
        return -torch.logaddexp(z * (math.pi / 2), z * (-math.pi / 2))

    def sample(self, like: Tensor) -> Tensor:
        uniform = torch.rand_like(like).clamp_(min=torch.finfo(like.dtype).eps) * (math.pi / 2)
        return uniform.tan_().abs_().log_().mul_(2 / math.pi)

    def scorer(self, std: Tensor) -> AddScore:
        rate = math.pi / 2 / std
        return lambda out, deviation, alpha: out.addcmul_(
            (deviation * rate).tanh_(), rate, value=-alpha
        )
