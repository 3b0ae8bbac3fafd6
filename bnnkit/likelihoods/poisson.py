"""The likelihood of counts whose variance equals their mean."""

from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

from bnnkit.likelihoods.base import BuiltIn
from bnnkit.likelihoods.fisher import Fisher


@dataclass(frozen=True, repr=False)
class Poisson(BuiltIn):
    """Counts, from a net that returns the log of their mean.

    Attributes:
        missing: "skip" leaves out targets that are NaN.

    Examples:
        >>> bnn = bk.lift(nn.Linear(4, 1), likelihood=bk.likelihoods.Poisson())
    """

    has_log_link = True

    def distribution(self, log_mean: Tensor) -> dist.Poisson:
        return _Poisson(log_mean.exp(), validate_args=False)

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        return y * outputs - outputs.exp() - torch.lgamma(y + 1)

    def fisher(self, outputs: Tensor, weights: Tensor) -> Fisher:
        return Fisher(weights * outputs.exp())


class _Poisson(dist.Poisson):
    def cdf(self, value: Tensor) -> Tensor:
        return torch.special.gammaincc(value.floor() + 1, self.rate)
