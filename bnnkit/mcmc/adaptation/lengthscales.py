"""Metropolis moves of an inferred lengthscale that leave the filters as they are: the centred half
of the interleaving that `scales.py` describes."""

import math

import numpy as np
import torch
from torch import Tensor

from bnnkit.model.correlation import log_determinant, root_of
from bnnkit.model.site import Site
from bnnkit.run.context import Run

_TRIES = 8
_STEP = 2.4  # in sds of the conditional


class LengthscaleUpdate:
    """Proposes u + δ for one tensor, while each block of z - loc goes to L(u + δ)⁻¹ L(u) times it.

    Given the weights, u is as free as under its prior where the taps are independent, and known
    to about 1 / sqrt(weights) where they are smooth. So the steps run from the one to the other.
    """

    def __init__(self, run: Run, site: Site, temperature: float) -> None:
        assert site.correlation is not None
        assert site.lengthscale is not None
        self._run, self._site, self._temperature = run, site, temperature
        self._correlation, self._latent = site.correlation, site.lengthscale
        widest = self._latent.std * math.sqrt(temperature)
        sds = np.geomspace(widest, min(widest, site.size**-0.5), _TRIES)
        self._steps = site.loc.new_tensor(_STEP * sds)[:, None]

    def update(self, position: Tensor) -> None:
        views, site = self._run.layout.views(position), self._site
        z, u = views[site.name], views[self._latent.name]
        white = (z - site.loc).reshape(len(z), -1, self._correlation.block).double()
        filters = root_of(self._correlation, u) @ white.mT
        steps = self._run.randn(_TRIES, len(u)).mul_(self._steps)
        thresholds = torch.empty_like(steps).uniform_(generator=self._run.generator).log_()
        now = self._log_prob(filters, u)
        for step, threshold in zip(steps, thresholds, strict=True):
            proposed = self._log_prob(filters, u + step)
            is_accepted = threshold < proposed - now
            u.copy_(torch.where(is_accepted, u + step, u))
            now = torch.where(is_accepted, proposed, now)
        white = torch.linalg.solve_triangular(root_of(self._correlation, u), filters, upper=False)
        z.copy_(white.mT.reshape(z.shape) + site.loc)

    def _log_prob(self, filters: Tensor, u: Tensor) -> Tensor:
        """Of u, given filters of [chains, block, blocks]. The Jacobian is not tempered."""
        root = root_of(self._correlation, u)
        white = torch.linalg.solve_triangular(root, filters, upper=False)
        log_prior = self._latent.log_prob(u) - white.square().sum((1, 2)) / (2 * self._site.std**2)
        return log_prior / self._temperature - filters.shape[2] * log_determinant(root)
