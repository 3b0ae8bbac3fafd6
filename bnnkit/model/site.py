"""One random tensor of a model, and its prior in the units of that tensor."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from bnnkit.priors import Prior

_ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Site:
    """A tensor that is `loc + std * exp(Σ u) * z`, with z drawn from `prior`.

    Attributes:
        loc: Broadcasts to `shape`, and carries the site's dtype and device.
        start_std: The spread around `loc` of a fresh start.
        padding_row: A row of an embedding that the net ignores in favour of its own.
        scales: The sites of the log scales u, if the prior has any.
    """

    name: str
    shape: torch.Size
    prior: Prior
    loc: Tensor
    std: float
    start_std: float
    padding_row: int | None = None
    scales: tuple["Site", ...] = ()

    @property
    def size(self) -> int:
        return self.shape.numel()

    @property
    def density(self) -> Prior:
        """The law of z."""
        return self.prior.without_scales()

    def log_prob(self, value: Tensor, log_scale: Tensor | None = None) -> Tensor:
        """Log density of the whole tensor, given Σ u. Leading dimensions of `value` are kept."""
        z = (value - self.loc) / self.std
        if log_scale is not None:
            z = z / log_scale.exp()
        leading = z.shape[: z.ndim - len(self.shape)]
        total = self.prior.log_prob(z).reshape(*leading, -1).sum(-1)
        if log_scale is not None:
            total = total - log_scale.expand(z.shape).reshape(*leading, -1).sum(-1)
        return total - self.size * math.log(self.std)

    def sample(self, leading: tuple[int, ...] = ()) -> Tensor:
        return self.loc + self.std * self.prior.sample(self.loc.new_empty((*leading, *self.shape)))

    def log_scales(self, values: Mapping[str, Tensor]) -> list[Tensor]:
        """Views of each u in `values` that broadcast against the tensor. Leading dimensions too."""
        return [
            values[u.name][..., *[None] * (len(self.shape) - len(u.shape)), *[_ALL] * len(u.shape)]
            for u in self.scales
        ]

    def log_scale(self, values: Mapping[str, Tensor]) -> Tensor | None:
        """Σ u, or None for a fixed scale."""
        parts = self.log_scales(values)
        return sum(parts[1:], parts[0]) if parts else None

    def scaled(self, value: Tensor, log_scale: Tensor) -> Tensor:
        """`value`, exp(`log_scale`) times as far from `loc`."""
        return self.loc + log_scale.exp() * (value - self.loc)

    def without_scales(self) -> "Site":
        return replace(self, prior=self.density, scales=()) if self.scales else self

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Site":
        """In another dtype, or on another device."""
        scales = tuple(scale.converted(convert) for scale in self.scales)
        return replace(self, loc=convert(self.loc), scales=scales)

    def distribution(self, log_scale: Tensor | None = None) -> TorchDistribution:
        batch = () if log_scale is None else log_scale.shape[: log_scale.ndim - len(self.shape)]
        return _SitePrior(self, log_scale, batch)

    def __repr__(self) -> str:
        return f"Site({self.name!r}, {tuple(self.shape)}, {self.prior}, std={self.std:.3g})"


class _SitePrior(TorchDistribution):
    """Pyro's view of a site."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = True

    def __init__(self, site: Site, log_scale: Tensor | None, batch_shape: tuple[int, ...]) -> None:
        self.site, self.log_scale = site, log_scale
        super().__init__(torch.Size(batch_shape), site.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.site.shape))

    @property
    def mean(self) -> Tensor:
        return self.site.loc.expand(self.shape())

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_SitePrior":
        return _SitePrior(self.site, self.log_scale, batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        value = self.site.sample((*sample_shape, *self.batch_shape))
        return value if self.log_scale is None else self.site.scaled(value, self.log_scale)

    def log_prob(self, value: Tensor) -> Tensor:
        value = value.expand(torch.broadcast_shapes(value.shape, self.shape()))
        return self.site.log_prob(value, self.log_scale)

    def __repr__(self) -> str:
        return repr(self.site)
