"""The Kronecker eigenbasis of each dense layer (George et al., 2018), for a preconditioner.

The units of a layer are correlated, so its stiff directions are not those of single weights. With
G the gradient of [weight, bias], they are nearly those of the eigenvectors of E[GG'] and E[G'G].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bnnkit.gradients.native.steps import Rotation
from bnnkit.run.context import Run

_MOST_UNITS = 128  # on either side. Beyond them, the rotations cost as much as a gradient.
_MEMORY = 0.5  # the share of the moments that outlasts an update


@dataclass
class EigenbasisState:
    """Both are [chains, entries]: the square matrices of each layer's two sides, in turn."""

    vectors: Tensor
    moments: Tensor


class Eigenbasis:
    """An orthogonal map of each chain's weights. It starts as the identity."""

    def __init__(self, run: Run, position: Tensor) -> None:
        self.layers = _layers(run)
        sides = [side for layer in self.layers for side in layer.sides]
        self._sizes = [side**2 for side in sides]
        identities = [torch.eye(side).to(position).flatten() for side in sides]
        vectors = torch.cat([position.new_empty(0), *identities]).repeat(len(position), 1)
        self.state = EigenbasisState(vectors, torch.zeros_like(vectors))

    def rotate(self, values: Tensor, back: bool = False) -> Tensor:
        """Into the basis, or back out of it, in place."""
        for layer, (left, right) in zip(self.layers, self._pairs(self.state.vectors), strict=True):
            matrix = _matrix(layer, values)
            _put(layer, left @ matrix @ right.mT if back else left.mT @ matrix @ right, values)
        return values

    def observe(self, gradient: Tensor) -> None:
        for layer, (left, right) in zip(self.layers, self._pairs(self.state.moments), strict=True):
            matrix = _matrix(layer, gradient)
            left.baddbmm_(matrix, matrix.mT)
            right.baddbmm_(matrix.mT, matrix)

    def update(self) -> None:
        """The eigenvectors come in order, so each coordinate keeps about its stiffness."""
        pairs = self._pairs(self.state.vectors), self._pairs(self.state.moments)
        for vectors, moments in zip(*(sum(each, ()) for each in pairs), strict=True):
            vectors.copy_(torch.linalg.eigh(moments.double().nan_to_num_(0, 0, 0)).eigenvectors)
        self.state.moments *= _MEMORY

    def _pairs(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        parts = iter(flat.split(self._sizes, dim=1) if self._sizes else ())
        return [
            (next(parts).view(-1, rows, rows), next(parts).view(-1, columns, columns))
            for rows, columns in (layer.sides for layer in self.layers)
        ]


def _layers(run: Run) -> list[Rotation]:
    sites, spans, layers = run.bnn.net_sites, run.layout.spans(), []
    for name, site in sites.items():
        if len(site.shape) == 2 and max(site.shape) <= _MOST_UNITS:
            bias = sites.get(name.removesuffix("weight") + "bias")
            is_own = bias is not None and bias.shape == site.shape[:1]
            start = spans[bias.name].start if bias is not None and is_own else -1
            layers.append(Rotation(*site.shape, spans[name].start, start))
    return layers


def _parts(layer: Rotation, flat: Tensor) -> list[Tensor]:
    rows, columns, weight, bias = layer
    spans = [(weight, columns)] + [(bias, 1)] * (bias >= 0)
    return [flat[:, at : at + rows * width].view(-1, rows, width) for at, width in spans]


def _matrix(layer: Rotation, flat: Tensor) -> Tensor:
    return torch.cat(_parts(layer, flat), dim=2)


def _put(layer: Rotation, matrix: Tensor, flat: Tensor) -> None:
    for part, values in zip(_parts(layer, flat), matrix.split(layer.columns, dim=2), strict=True):
        part.copy_(values)
