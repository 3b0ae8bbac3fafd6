"""One random tensor of a model, and its prior in the units of that tensor."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from bnnkit.priors import Prior


@dataclass(frozen=True, eq=False)
class Site:
    """A tensor that is `loc + std * z`, with z drawn from `prior`.

    Attributes:
        loc: Broadcasts to `shape`, and carries the site's dtype and device.
        start_std: The spread around `loc` of a fresh start.
        padding_row: A row of an embedding that the net ignores in favour of its own.
    """

    name: str
    shape: torch.Size
    prior: Prior
    loc: Tensor
    std: float
    start_std: float
    padding_row: int | None = None

    @property
    def size(self) -> int:
        return self.shape.numel()

    def log_prob(self, value: Tensor) -> Tensor:
        """Log density of the whole tensor. Leading dimensions of `value` are kept."""
        terms = self.prior.log_prob((value - self.loc) / self.std)
        leading = value.shape[: value.ndim - len(self.shape)]
        return terms.reshape(*leading, -1).sum(-1) - self.size * math.log(self.std)

    def sample(self, leading: tuple[int, ...] = ()) -> Tensor:
        return self.loc + self.std * self.prior.sample(self.loc.new_empty((*leading, *self.shape)))

    def stretched(self, value: Tensor, log_gain: Tensor) -> Tensor:
        """`value`, exp(`log_gain`) times as far from `loc`. Leading dimensions are kept."""
        return self.loc + log_gain.exp()[(..., *[None] * len(self.shape))] * (value - self.loc)

    def distribution(self, log_gain: Tensor | None = None) -> TorchDistribution:
        return _SitePrior(self, log_gain, () if log_gain is None else log_gain.shape)

    def __repr__(self) -> str:
        return f"Site({self.name!r}, {tuple(self.shape)}, {self.prior}, std={self.std:.3g})"


class _SitePrior(TorchDistribution):
    """Pyro's view of a site."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = True

    def __init__(self, site: Site, log_gain: Tensor | None, batch_shape: tuple[int, ...]) -> None:
        self.site, self.log_gain = site, log_gain
        super().__init__(torch.Size(batch_shape), site.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.site.shape))

    @property
    def mean(self) -> Tensor:
        return self.site.loc.expand(self.shape())

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_SitePrior":
        return _SitePrior(self.site, self.log_gain, batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        value = self.site.sample((*sample_shape, *self.batch_shape))
        return value if self.log_gain is None else self.site.stretched(value, self.log_gain)

    def log_prob(self, value: Tensor) -> Tensor:
        site, value = self.site, value.expand(torch.broadcast_shapes(value.shape, self.shape()))
        if self.log_gain is None:
            return site.log_prob(value)
        return site.log_prob(site.stretched(value, -self.log_gain)) - site.size * self.log_gain

    def __repr__(self) -> str:
        return repr(self.site)
