"""One random tensor of a model, and its prior in the units of that tensor."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from bnnkit.model.correlation import log_determinant, root_of, times_root
from bnnkit.priors import Gaussian, Prior
from bnnkit.priors.base import LatentCorrelation

_ALL = slice(None)
_WHITE = Gaussian()


@dataclass(frozen=True, eq=False)
class Site:
    """A tensor that is `loc + std * exp(Σ u) * z`, with z drawn from `prior`.

    Under an inferred correlation K = L L', z is white noise, and L multiplies each block of it.

    Attributes:
        loc: Broadcasts to `shape`, and carries the site's dtype and device.
        start_std: The spread around `loc` of a fresh start.
        padding_row: A row of an embedding that the net ignores in favour of its own.
        scales: The sites of the log scales u, if the prior has any.
        lengthscale: The site of the log lengthscale of `correlation`, if that is inferred.
    """

    name: str
    shape: torch.Size
    prior: Prior
    loc: Tensor
    std: float
    start_std: float
    padding_row: int | None = None
    scales: tuple["Site", ...] = ()
    correlation: LatentCorrelation | None = None
    lengthscale: "Site | None" = None

    @property
    def latents(self) -> tuple["Site", ...]:
        """All the sites that this one's prior depends on."""
        return self.scales if self.lengthscale is None else (*self.scales, self.lengthscale)

    @property
    def size(self) -> int:
        return self.shape.numel()

    @property
    def density(self) -> Prior:
        """The law of z."""
        return self.prior.without_scales() if self.correlation is None else _WHITE

    @property
    def _law(self) -> Prior:
        return self.prior if self.correlation is None else _WHITE

    def log_prob(
        self, value: Tensor, log_scale: Tensor | None = None, root: Tensor | None = None
    ) -> Tensor:
        """Log density of the whole tensor, given Σ u and L. Leading dimensions are kept."""
        z = (value - self.loc) / self.std
        if log_scale is not None:
            z = z / log_scale.exp()
        if root is not None:
            z = times_root(z, root, self.shape, -1)
        leading = z.shape[: z.ndim - len(self.shape)]
        total = self._law.log_prob(z).reshape(*leading, -1).sum(-1)
        if root is not None:
            total = total - self.size // root.shape[-1] * log_determinant(root).to(z.dtype)
        if log_scale is not None:
            total = total - log_scale.expand(z.shape).reshape(*leading, -1).sum(-1)
        return total - self.size * math.log(self.std)

    def sample(self, leading: tuple[int, ...] = ()) -> Tensor:
        return self.loc + self.std * self._law.sample(self.loc.new_empty((*leading, *self.shape)))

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

    def root(self, values: Mapping[str, Tensor]) -> Tensor | None:
        """L, or None unless the correlation is inferred."""
        if self.correlation is None or self.lengthscale is None:
            return None
        return root_of(self.correlation, values[self.lengthscale.name])

    def transformed(
        self, value: Tensor, log_scale: Tensor | None, root: Tensor | None, power: int = 1
    ) -> Tensor:
        """From z to w or, with `power` -1, back. The scales are constant within L's blocks."""
        if root is not None:
            value = self.loc + times_root(value - self.loc, root, self.shape, power)
        return value if log_scale is None else self.scaled(value, power * log_scale)

    def without_scales(self) -> "Site":
        if not self.latents:
            return self
        prior = self.prior.without_scales()
        return replace(self, prior=prior, scales=(), correlation=None, lengthscale=None)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Site":
        """In another dtype, or on another device."""
        scales = tuple(scale.converted(convert) for scale in self.scales)
        lengthscale = self.lengthscale and self.lengthscale.converted(convert)
        return replace(self, loc=convert(self.loc), scales=scales, lengthscale=lengthscale)

    def distribution(
        self, log_scale: Tensor | None = None, root: Tensor | None = None
    ) -> TorchDistribution:
        batch = () if log_scale is None else log_scale.shape[: log_scale.ndim - len(self.shape)]
        batch = batch if root is None else torch.broadcast_shapes(batch, root.shape[:-2])
        return _SitePrior(self, log_scale, root, batch)

    def __repr__(self) -> str:
        return f"Site({self.name!r}, {tuple(self.shape)}, {self.prior}, std={self.std:.3g})"


class _SitePrior(TorchDistribution):
    """Pyro's view of a site."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = True

    def __init__(
        self, site: Site, log_scale: Tensor | None, root: Tensor | None, batch_shape: Any
    ) -> None:
        self.site, self.log_scale, self.root = site, log_scale, root
        super().__init__(torch.Size(batch_shape), site.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.site.shape))

    @property
    def mean(self) -> Tensor:
        return self.site.loc.expand(self.shape())

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_SitePrior":
        return _SitePrior(self.site, self.log_scale, self.root, batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        value = self.site.sample((*sample_shape, *self.batch_shape))
        return self.site.transformed(value, self.log_scale, self.root)

    def log_prob(self, value: Tensor) -> Tensor:
        value = value.expand(torch.broadcast_shapes(value.shape, self.shape()))
        return self.site.log_prob(value, self.log_scale, self.root)

    def __repr__(self) -> str:
        return repr(self.site)
