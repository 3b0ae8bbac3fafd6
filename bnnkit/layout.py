"""Named tensors side by side in one flat buffer."""

import itertools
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

    def spans(self) -> dict[str, slice]:
        """Where each tensor lies."""
        ends = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        return {name: slice(*pair) for name, pair in zip(self.shapes, ends, strict=True)}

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
