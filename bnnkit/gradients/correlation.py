"""Inferred correlations, applied to a buffer of all chains, with the chain rule in closed form."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from bnnkit.layout import Layout
from bnnkit.model.correlation import root_and_rate
from bnnkit.model.scales import Sites
from bnnkit.priors.base import LatentCorrelation


@dataclass
class _Tensor:
    """A tensor's blocks in each buffer, as [chains, blocks, block], and the column of its u."""

    source: Tensor
    values: Tensor
    gradient: Tensor
    centre: Tensor | None
    column: int
    matrix: Tensor = field(init=False)  # L to the power, at the latest update
    rate: Tensor = field(init=False)  # L⁻¹ dL/du

    def deviation(self, blocks: Tensor) -> Tensor:
        return blocks if self.centre is None else blocks - self.centre


class CorrelationTransform:
    """Keeps `values` at `source`, but for L(u)^`power` times each block. As `ScaleTransform`."""

    def __init__(self, sites: Sites, source: Tensor, power: int) -> None:
        self._source, self._power = source, power
        self.values, self.gradient = source.clone(), source.new_zeros(source.shape)
        spans = Layout({name: site.shape for name, site in sites.items()}).spans()
        # Layers with filters of one shape share each call to the linear algebra.
        self._groups: dict[LatentCorrelation, list[_Tensor]] = {}
        for name, site in sites.items():
            if site.correlation is not None and site.lengthscale is not None:
                shape = (-1, site.correlation.block)
                buffers = source, self.values, self.gradient
                own, values, gradient = (b[:, spans[name]].unflatten(1, shape) for b in buffers)
                centre = site.loc.expand(site.shape).reshape(shape) if site.loc.any() else None
                tensor = _Tensor(own, values, gradient, centre, spans[site.lengthscale.name].start)
                self._groups.setdefault(site.correlation, []).append(tensor)
        self._tensors = [tensor for group in self._groups.values() for tensor in group]

    def update(self) -> None:
        """Follow `source`, and clear `gradient`."""
        self.values.copy_(self._source)
        for correlation, group in self._groups.items():
            u = torch.stack([self._source[:, tensor.column] for tensor in group])
            root, inverse, rates = root_and_rate(correlation, u)
            matrices = root if self._power == 1 else inverse
            for tensor, matrix, rate in zip(group, matrices, rates, strict=True):
                tensor.matrix, tensor.rate = matrix, rate
                moved = tensor.deviation(tensor.source) @ matrix.mT
                tensor.values.copy_(moved if tensor.centre is None else moved.add_(tensor.centre))
        self.gradient.zero_()

    def add_gradient(self, out: Tensor) -> None:
        for tensor in self._tensors:
            by_source = tensor.gradient @ tensor.matrix
            # dw/du = L R z for w = L z, and dz/du = -R z for z = L⁻¹ w.
            by_z, z = (by_source, tensor.source)
            if self._power == -1:
                by_z, z = tensor.gradient, tensor.values
            slope = (by_z.mT @ tensor.deviation(z)).mul_(tensor.rate).sum((1, 2))
            self.gradient[:, tensor.column].add_(slope, alpha=self._power)
            tensor.gradient.copy_(by_source)
        out.add_(self.gradient)

    def add_volume_gradient(self, out: Tensor, alpha: float) -> None:
        """Add `alpha` times the gradient of the log Jacobian, in which d log det L / du = tr R."""
        for tensor in self._tensors:
            trace = tensor.rate.diagonal(dim1=1, dim2=2).sum(1)
            out[:, tensor.column].add_(trace, alpha=alpha * self._power * tensor.source.shape[1])
