"""Coordinates in which every prior is N(0, I): w = loc + S z, where S S' is its covariance."""

import math

import numpy as np
from torch import Tensor

from bnnkit.model.site import Site


class Whitening:
    """S for one site. Each method acts on tensors whose last dimensions hold whole filters."""

    def __init__(self, site: Site) -> None:
        self._std = site.std
        self._root = self._inverse = None
        self.log_determinant = site.size * math.log(site.std)
        if (root := site.density.covariance_root()) is not None:
            self._root, self._inverse = map(site.loc.new_tensor, (root, np.linalg.inv(root)))
            self.log_determinant += site.size * float(np.log(root.diagonal()).mean())

    def to_weights(self, z: Tensor) -> Tensor:
        """S z."""
        return self._std * (z if self._root is None else _times(z, self._root.T))

    def from_weights(self, deviation: Tensor) -> Tensor:
        """S⁻¹ (w - loc)."""
        z = deviation / self._std
        return z if self._inverse is None else _times(z, self._inverse.T)

    def gradient(self, gradient: Tensor) -> Tensor:
        """S' g: a derivative by w, as one by z."""
        return self._std * (gradient if self._root is None else _times(gradient, self._root))


def _times(filters: Tensor, matrix: Tensor) -> Tensor:
    return (filters.reshape(-1, len(matrix)) @ matrix).view(filters.shape)
