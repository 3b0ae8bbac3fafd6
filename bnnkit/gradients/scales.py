"""The chain rule through the gains of hierarchical priors, on flat buffers."""

import torch
from torch import Tensor

from bnnkit.layout import Layout
from bnnkit.model.gains import Sites, gain_names


class Stretch:
    """Keeps `values` at `with_gains(source, power)`, and carries a gradient there back to `source`.

    All three are [chains, size] buffers. A function of `values` adds its gradient to `gradient`.
    """

    def __init__(self, sites: Sites, source: Tensor, power: int) -> None:
        self._source, self._power = source, power
        self.values, self.gradient = source.clone(), source.new_zeros(source.shape)
        layout = Layout({name: site.shape for name, site in sites.items()})
        centre = layout.flatten({name: s.loc.expand(s.shape) for name, s in sites.items()})
        self._centre = centre if centre.any() else None
        self._factors = torch.ones_like(self.values)
        places = layout.spans()
        self._spans = [(places[name], places[gain]) for name, gain in gain_names(sites).items()]

    def update(self) -> None:
        """Follow `source`, and clear `gradient`."""
        for span, gain in self._spans:
            self._factors[:, span] = self._source[:, gain].mul(self._power).exp_()
        if self._centre is None:
            torch.mul(self._source, self._factors, out=self.values)
        else:
            torch.lerp(self._centre, self._source, self._factors, out=self.values)
        self.gradient.zero_()

    def add_gradient(self, out: Tensor) -> None:
        out.addcmul_(self.gradient, self._factors)
        self.gradient.mul_(self.values if self._centre is None else self.values - self._centre)
        for span, gain in self._spans:
            out[:, gain].add_(self.gradient[:, span].sum(1, keepdim=True), alpha=self._power)
