"""Named tensors side by side in one flat buffer."""

from collections.abc import Mapping

import torch
from torch import Tensor


class Layout:
    """Maps {name: [..., *shape]} to and from [..., size]."""

    def __init__(self, shapes: Mapping[str, torch.Size]) -> None:
        self.shapes = dict(shapes)
        self.sizes = [shape.numel() for shape in self.shapes.values()]
        self.size = sum(self.sizes)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Each tensor as a view, so that writing to it writes to `flat`."""
        parts = zip(self.shapes.items(), flat.split(self.sizes, dim=-1), strict=True)
        return {name: part.view((*flat.shape[:-1], *shape)) for (name, shape), part in parts}

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        parts = []
        for name, shape in self.shapes.items():
            tensor = tensors[name]
            parts.append(tensor.reshape(*tensor.shape[: tensor.ndim - len(shape)], shape.numel()))
        return torch.cat(parts, dim=-1)

    def means(self, flat: Tensor) -> Tensor:
        """The mean of each tensor: [..., size] to [..., tensors]."""
        return torch.stack([part.mean(-1) for part in flat.split(self.sizes, dim=-1)], dim=-1)

    def spread(self, values: Tensor) -> Tensor:
        """One value per tensor, repeated for each of its entries: [tensors] to [size]."""
        return torch.cat([v.expand(size) for v, size in zip(values, self.sizes, strict=True)])
