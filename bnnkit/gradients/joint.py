"""The gradient of a model's log joint, for all chains at once."""

import itertools
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from bnnkit.data.batches import Batch
from bnnkit.gradients.correlation import CorrelationTransform
from bnnkit.gradients.declining import first_path
from bnnkit.gradients.gradient import Gradient
from bnnkit.gradients.native.backend import native_kernel
from bnnkit.gradients.native.kernel import Kernel
from bnnkit.layout import Layout
from bnnkit.model.network import Mode
from bnnkit.model.scales import Sites, scale_sites
from bnnkit.model.site import Site
from bnnkit.run.context import Run


def likelihood_gradient(run: Run, position: Tensor, mode: Mode, steps: int) -> Kernel | Gradient:
    """The back ends in order: the C++ kernel, then `Gradient` with its traces and its loop."""

    def objective(weights: dict[str, Tensor], batch: Batch) -> Tensor:
        return run.bnn.log_likelihood(weights, batch[0], batch[1], mode)

    back_ends: list[Callable[[], Kernel | Gradient]] = [
        lambda: native_kernel(run, position, mode, steps),
        lambda: Gradient(objective, run.layout, position, run, steps=steps, row_parts=2),
    ]
    return first_path(*back_ends)


class JointGradient:
    """∇ of (N / B) Σ log p(y | x, w) + log p(w) at `position`, a [chains, weights] buffer.

    The position is non-centred: it holds z, the weights without their latent scales. In w, a scale
    is pinned by all the weights that it covers, and at a temperature below 1 it would collapse.
    """

    def __init__(
        self,
        run: Run,
        position: Tensor,
        mode: Mode = "sample",
        steps: int = 0,
        likelihood: Callable[[Tensor], Any] | None = None,
    ) -> None:
        """`steps` is the length of the run, which decides whether compiling will repay.

        `likelihood` replaces the choice of a back end. It is given the buffer of the weights.
        """
        self.prior = PriorGradient(list(run.bnn.sites.values()), position)
        self._scales = None
        if scale_sites(run.bnn.sites):
            self._scales = LatentTransform(run.bnn.sites, position, 1)
            position = self._scales.values
        likelihood = likelihood or partial(likelihood_gradient, run, mode=mode, steps=steps)
        self.likelihood: Kernel | Gradient = likelihood(position)
        self._num_rows = run.num_rows

    def add_to(self, out: Tensor, batch: Batch, alpha: float) -> Tensor:
        """Add `alpha` times the gradient to `out`, and return the batch's own log-likelihoods."""
        self.prior.add_to(out, alpha)
        alpha *= self._num_rows / batch.y.shape[1]
        if self._scales is None:
            return self.likelihood.add_to(out, batch, alpha)
        self._scales.update()
        values = self.likelihood.add_to(self._scales.gradient, batch, alpha)
        self._scales.add_gradient(out)
        return values


class PriorGradient:
    """∇ log p(w) in closed form. Neighbouring sites of one family are handled as one tensor."""

    def __init__(self, sites: list[Site], position: Tensor) -> None:
        self._groups = []
        start = 0
        for _, members in itertools.groupby(sites, _family):
            group = list(members)
            stop = start + sum(site.size for site in group)
            loc = torch.cat([site.loc.expand(site.shape).flatten() for site in group])
            std = torch.cat([site.loc.new_full((site.size,), site.std) for site in group])
            prior, weights = group[0].density, position[:, start:stop]
            if not prior.independent:
                loc, std = loc.view(group[0].shape), std[0]
                weights = weights.view(-1, *group[0].shape)
            centre = loc if loc.any() else None
            self._groups.append((slice(start, stop), weights, centre, prior.scorer(std)))
            start = stop
        self._target: tuple[Tensor, list[Tensor]] | None = None

    def add_to(self, out: Tensor, alpha: float) -> None:
        if self._target is None or self._target[0] is not out:
            self._target = out, [out[:, span].view_as(w) for span, w, *_ in self._groups]
        for part, (_, weights, centre, add) in zip(self._target[1], self._groups, strict=True):
            add(part, weights if centre is None else weights - centre, alpha)


def _family(site: Site) -> object:
    return site.density if site.density.independent else site.name


class LatentTransform:
    """Keeps `values` at `apply_scales(source, power)`, and carries a gradient back to `source`.

    All three are [chains, size] buffers. A function of `values` adds its gradient to `gradient`.
    """

    def __init__(self, sites: Sites, source: Tensor, power: int) -> None:
        self._stages: list[ScaleTransform | CorrelationTransform] = []
        if any(site.scales for site in sites.values()):
            self._stages.append(ScaleTransform(sites, source, power))
            source = self._stages[0].values
        if any(site.lengthscale for site in sites.values()):
            self._stages.append(CorrelationTransform(sites, source, power))
        self.values, self.gradient = self._stages[-1].values, self._stages[-1].gradient

    def update(self) -> None:
        """Follow `source`, and clear `gradient`."""
        for stage in self._stages:
            stage.update()

    def add_gradient(self, out: Tensor) -> None:
        for earlier, later in itertools.pairwise(self._stages):
            later.add_gradient(earlier.gradient)
        self._stages[0].add_gradient(out)

    def add_volume_gradient(self, out: Tensor, alpha: float) -> None:
        """Add `alpha` times the gradient of the log Jacobian."""
        for stage in self._stages:
            stage.add_volume_gradient(out, alpha)


class ScaleTransform:
    """The stage of `LatentTransform` that applies exp(Σ u)."""

    def __init__(self, sites: Sites, source: Tensor, power: int) -> None:
        self._source, self._power = source, power
        self.values, self.gradient = source.clone(), source.new_zeros(source.shape)
        layout = Layout({name: site.shape for name, site in sites.items()})
        centre = layout.flatten({name: s.loc.expand(s.shape) for name, s in sites.items()})
        self._centre = centre if centre.any() else None
        self._factors = torch.ones_like(self.values)
        self._scaled, self._sums = [], []
        sources, factors, gradients = map(layout.views, (source, self._factors, self.gradient))
        spans = layout.spans()
        for name, site in sites.items():
            if log_scales := site.log_scales(sources):
                self._scaled.append((factors[name], log_scales))
            for scale, u in zip(site.scales, log_scales, strict=True):
                self._sums.append((spans[scale.name], gradients[name], u.shape))

    def update(self) -> None:
        """Follow `source`, and clear `gradient`."""
        for factors, (first, *others) in self._scaled:
            factors.copy_(sum(others, first).mul(self._power).exp_())
        if self._centre is None:
            torch.mul(self._source, self._factors, out=self.values)
        else:
            torch.lerp(self._centre, self._source, self._factors, out=self.values)
        self.gradient.zero_()

    def add_gradient(self, out: Tensor) -> None:
        out.addcmul_(self.gradient, self._factors)
        self.gradient.mul_(self.values if self._centre is None else self.values - self._centre)
        for span, terms, shape in self._sums:
            out[:, span].add_(terms.sum_to_size(shape).reshape(len(out), -1), alpha=self._power)

    def add_volume_gradient(self, out: Tensor, alpha: float) -> None:
        out.add_(self._volume, alpha=alpha * self._power)

    @cached_property
    def _volume(self) -> Tensor:
        """The log Jacobian is linear in each log scale, with the number of weights it covers."""
        volume = torch.zeros_like(self._source[0])
        for span, terms, shape in self._sums:
            volume[span] = terms.numel() / shape.numel()
        return volume
