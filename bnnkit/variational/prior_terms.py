"""E_q log p(z) and its gradient, for neighbouring sites that can be treated alike."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from bnnkit import priors
from bnnkit.gradients.joint import LatentTransform, PriorGradient
from bnnkit.layout import Layout
from bnnkit.model.scales import log_prior
from bnnkit.model.site import Site


class AtPoint:
    """log p at `point`, a [chains, size] buffer: a point estimate, or a draw from the guide."""

    def __init__(self, sites: list[Site], point: Tensor) -> None:
        self._sites, self._point = {site.name: site for site in sites}, point
        self._layout = Layout({site.name: site.shape for site in sites})
        self._values = self._layout.views(point)
        self._score = PriorGradient(sites, point)

    def value(self, variance: Tensor | None = None) -> Tensor:
        return log_prior(self._sites, self._values).double()

    def add_gradient(self, out: Tensor, alpha: float) -> None:
        self._score.add_to(out, alpha)


class WithScales(AtPoint):
    """log p at `point` for all sites of a model with latent scales."""

    def __init__(self, sites: list[Site], point: Tensor) -> None:
        super().__init__(sites, point)
        self._scales = LatentTransform(self._sites, point, -1)
        self._score = PriorGradient(sites, self._scales.values)

    def add_gradient(self, out: Tensor, alpha: float) -> None:
        self._scales.update()
        super().add_gradient(self._scales.gradient, alpha)
        self._scales.add_gradient(out)
        self._scales.add_volume_gradient(out, alpha)


class ClosedForm(AtPoint, ABC):
    """An expectation that needs only the guide's means, which are `point`, and its variances."""

    @abstractmethod
    def add_gradients(self, out: Tensor, variance: Tensor, alpha: float) -> Tensor:
        """Add `alpha` times the gradient by the means, and return -2 × that by the variances."""


class Quadratic(ClosedForm):
    """Gaussian priors of precision P: log p(mean) - Σ P_ii variance_i / 2."""

    def __init__(self, sites: list[Site], point: Tensor) -> None:
        super().__init__(sites, point)
        self._precision = self._layout.flatten({s.name: _precision(s) for s in sites})

    def value(self, variance: Tensor | None = None) -> Tensor:
        spread = 0.0 if variance is None else (self._precision * variance).sum(-1) / 2
        return super().value() - spread

    def add_gradients(self, out: Tensor, variance: Tensor, alpha: float) -> Tensor:
        self.add_gradient(out, alpha)
        return self._precision


class Folded(ClosedForm):
    """Laplace priors, for which E|z - centre| is the mean of a folded normal."""

    def __init__(self, sites: list[Site], point: Tensor) -> None:
        super().__init__(sites, point)
        self._centre = self._layout.flatten({s.name: s.loc.expand(s.shape) for s in sites})
        self._rate = self._layout.spread(point.new_tensor([math.sqrt(2) / s.std for s in sites]))

    def value(self, variance: Tensor | None = None) -> Tensor:
        assert variance is not None
        offset, sign, peak = self._parts(variance)
        excess = offset * sign + variance * peak - offset.abs()
        return super().value() - (self._rate * excess).sum(-1)

    def add_gradients(self, out: Tensor, variance: Tensor, alpha: float) -> Tensor:
        _, sign, peak = self._parts(variance)
        out.addcmul_(sign, self._rate, value=-alpha)
        return peak.mul_(self._rate)

    def _parts(self, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """mean - centre, the mean sign of z - centre, and twice the density of z at the centre."""
        offset, inverse = self._point - self._centre, (2 * variance).rsqrt_()
        z = (offset * inverse).clamp_(-6, 6)  # Further out, exp is zero but slow.
        peak = z.square().neg_().exp_().mul_(inverse).mul_(2 / math.sqrt(math.pi))
        return offset, z.erf_(), peak


def prior_terms(
    sites: list[Site], mean: Tensor, draw: Tensor, *, is_diagonal: bool
) -> Iterator[tuple[slice, AtPoint]]:
    """Terms that cover `sites`, each with its span of the [chains, size] buffers."""
    if any(site.latents for site in sites):
        yield slice(None), WithScales(sites, draw)
        return
    # By exact type, as a user's subclass may have another density.
    kinds: dict[type, type[AtPoint]] = {priors.Gaussian: Quadratic, priors.Laplace: Folded}
    if is_diagonal:
        kinds[priors.Matern] = Quadratic
    start = 0
    for kind, members in itertools.groupby(sites, lambda s: kinds.get(type(s.density), AtPoint)):
        group = list(members)
        span = slice(start, start + sum(site.size for site in group))
        yield span, kind(group, (draw if kind is AtPoint else mean)[:, span])
        start = span.stop


def _precision(site: Site) -> Tensor:
    """The diagonal of a Gaussian site's precision matrix."""
    unit = site.loc.new_ones(())
    if (root := site.density.covariance_root()) is not None:
        unit = torch.cholesky_inverse(torch.tensor(root)).diagonal().to(unit)
    return (unit / site.std**2).repeat(site.size // unit.numel()).view(site.shape)
