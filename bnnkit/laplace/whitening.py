"""Coordinates in which every prior is N(0, I): w = loc + S z, where S S' is its covariance."""

import numpy as np
from torch import Tensor

from bnnkit.model.site import Site
from bnnkit.priors.matern import times_blocks


class Whitening:
    """S for one site. Each method acts on tensors whose last dimensions hold whole filters."""

    def __init__(self, site: Site) -> None:
        root = site.density.covariance_root()
        root = site.std * (np.eye(1) if root is None else root)
        self._root, self._inverse = map(site.loc.new_tensor, (root, np.linalg.inv(root)))
        self.log_determinant = site.size * float(np.log(root.diagonal()).mean())

    def to_weights(self, z: Tensor) -> Tensor:
        """S z."""
        return times_blocks(z, self._root)

    def from_weights(self, deviation: Tensor) -> Tensor:
        """S⁻¹ (w - loc)."""
        return times_blocks(deviation, self._inverse)

    def gradient(self, gradient: Tensor) -> Tensor:
        """S' g: a derivative by w, as one by z."""
        return times_blocks(gradient, self._root.T)
