"""The likelihood of real values with outliers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from bnnkit.checks import check_positive
from bnnkit.likelihoods.base import ScalePrior
from bnnkit.likelihoods.fisher import Fisher
from bnnkit.likelihoods.regression import Homoscedastic


@dataclass(frozen=True, repr=False)
class StudentT(Homoscedastic):
    """Noise with heavy tails, so that outliers pull the fit far less than under `Gaussian`.

    Attributes:
        df: The degrees of freedom. Fewer give heavier tails.
        std: As for `Gaussian`, the noise sd: the law's scale times sqrt(df / (df - 2)). For a
            `df` of 2 or less the sd is infinite, and this is the scale itself.
        standardize: As for `Gaussian`, and so are `noise_prior` and `missing`.

    Examples:
        >>> bnn = bk.lift(net, likelihood=bk.likelihoods.StudentT(standardize=y_train))
    """

    df: float = 4.0
    std: float | Sequence[float] | None = None
    standardize: Any = None
    noise_prior: ScalePrior | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "df", check_positive("df", self.df))

    def parameters(self, outputs: Tensor, log_noise: Tensor | None = None) -> tuple[Tensor, ...]:
        scale = self._noise(outputs, log_noise) * math.sqrt(1 - 2 / self.df if self.df > 2 else 1)
        return self._in_units_of_y(outputs), scale.expand_as(outputs)

    def distribution(self, centre: Tensor, scale: Tensor) -> dist.StudentT:
        return _StudentT(self.df, centre, scale, validate_args=False)

    def log_prob(self, outputs: Tensor, y: Tensor, log_noise: Tensor | None = None) -> Tensor:
        (centre, scale), df = self.parameters(outputs, log_noise), self.df
        height = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        return height - scale.log() - (df + 1) / 2 * (((y - centre) / scale).square() / df).log1p()

    def moments(self, outputs: Tensor, log_noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        noise = self._noise(outputs, log_noise)
        return self._in_units_of_y(outputs), noise if self.df > 2 else noise * torch.inf

    def fisher(self, outputs: Tensor, weights: Tensor, *sites: Tensor) -> Fisher:
        precision = self._precision(self.parameters(outputs, *sites)[1])
        return Fisher(weights * precision * (self.df + 1) / (self.df + 3))


class _StudentT(dist.StudentT):
    def cdf(self, value: Tensor) -> Tensor:
        from scipy.special import stdtr

        z = (value - self.loc) / self.scale
        return z.new_tensor(stdtr(self.df.numpy(force=True), z.numpy(force=True)))
