"""The likelihood of counts that vary more than a Poisson law allows."""

from dataclasses import dataclass, field

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from bnnkit.likelihoods.base import BuiltIn, ScalePrior
from bnnkit.likelihoods.fisher import Fisher


@dataclass(frozen=True, repr=False)
class NegativeBinomial(BuiltIn):
    """Counts of variance μ + α μ², from a net that returns log μ.

    The dispersion α is inferred per column, as the site "log_dispersion".

    Attributes:
        dispersion_prior: None is `ScalePrior(median=0.3, log_std=2)`.
        missing: "skip" leaves out targets that are NaN.

    Examples:
        >>> bnn = bk.lift(nn.Linear(4, 1), likelihood=bk.likelihoods.NegativeBinomial())
    """

    has_log_link = True
    dispersion_prior: ScalePrior | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        prior = ScalePrior.given("dispersion_prior", self.dispersion_prior)
        object.__setattr__(self, "dispersion_prior", prior)

    def sites(self) -> dict[str, ScalePrior]:
        return {"log_dispersion": self.dispersion_prior or ScalePrior(0.3)}

    def distribution(self, log_mean: Tensor, dispersion: Tensor) -> dist.NegativeBinomial:
        logits = log_mean + dispersion.log()
        return _NegativeBinomial(1 / dispersion, logits=logits, validate_args=False)

    def log_prob(self, outputs: Tensor, y: Tensor, log_dispersion: Tensor) -> Tensor:
        size, logits = (-log_dispersion).exp(), outputs + log_dispersion
        ways = torch.lgamma(y + size) - torch.lgamma(size) - torch.lgamma(y + 1)
        return ways + size * logsigmoid(-logits) + y * logsigmoid(logits)

    def fisher(self, outputs: Tensor, weights: Tensor, log_dispersion: Tensor) -> Fisher:
        return Fisher(weights / ((-outputs).exp() + log_dispersion.exp()))


class _NegativeBinomial(dist.NegativeBinomial):
    def cdf(self, value: Tensor) -> Tensor:
        from scipy.special import betainc

        arguments = self.total_count, value.floor() + 1, (-self.logits).sigmoid()
        return value.new_tensor(betainc(*(t.numpy(force=True) for t in arguments)))
