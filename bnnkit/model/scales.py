"""Latent scales: w = loc + exp(Σ u) (z - loc), where z and each log scale u are independent.

The net and all results hold w, the centred form. Samplers move z, the non-centred form. An inferred
lengthscale counts as a latent scale: it sets the L that multiplies each filter of z - loc.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from bnnkit.model.site import Site

Sites = Mapping[str, Site]


def scale_sites(sites: Sites) -> dict[str, Site]:
    return {scale.name: scale for site in sites.values() for scale in site.latents}


def apply_scales(sites: Sites, values: Mapping[str, Tensor], power: int = 1) -> dict[str, Tensor]:
    """From z to w or, with `power` -1, from w to z. Leading dimensions are kept."""
    return dict(values) | {
        name: site.transformed(values[name], site.log_scale(values), site.root(values), power)
        for name, site in sites.items()
        if site.latents
    }


def noncentred_log_prior(sites: Sites, z: Mapping[str, Tensor]) -> Tensor:
    """log p(z, u), which is log p(w) where no prior has latent scales."""
    return torch.stack([site.log_prob(z[name]) for name, site in sites.items()]).sum(0)


def log_prior(sites: Sites, w: Mapping[str, Tensor]) -> Tensor:
    """log p(w, u)."""
    terms = [
        site.log_prob(w[name], site.log_scale(w), site.root(w)) for name, site in sites.items()
    ]
    return torch.stack(terms).sum(0)
