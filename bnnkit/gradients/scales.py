"""The chain rule through latent scales, on flat buffers."""

import torch
from torch import Tensor

from bnnkit.layout import Layout
from bnnkit.model.scales import Sites


class ScaleTransform:
    """Keeps `values` at `apply_scales(source, power)`, and carries a gradient back to `source`.

    All three are [chains, size] buffers. A function of `values` adds its gradient to `gradient`.
    """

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
