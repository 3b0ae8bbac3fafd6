"""The gains of hierarchical priors: w = centre + gain × (z - centre).

Under the prior, z and the gains are independent. These functions go between the two forms.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from bnnkit.model.site import Site
from bnnkit.priors import Gaussian, Hierarchical

Sites = Mapping[str, Site]

_START_STD = 0.2


def gain_names(sites: Sites) -> dict[str, str]:
    """{tensor with an inferred gain: the site of its log gain}."""
    return {
        name: f"{name}.log_gain"  # No parameter can have this name, since tensors have no children.
        for name, site in sites.items()
        if isinstance(site.prior, Hierarchical)
    }


def gain_sites(sites: Sites) -> dict[str, Site]:
    found = {}
    for name, gain in gain_names(sites).items():
        prior, zero = sites[name].prior, sites[name].loc.new_zeros(())
        assert isinstance(prior, Hierarchical)
        std = prior.log_gain_std
        found[gain] = Site(gain, torch.Size(), Gaussian(std), zero, std, min(std, _START_STD))
    return found


def with_gains(sites: Sites, values: Mapping[str, Tensor], power: int = 1) -> dict[str, Tensor]:
    """From z to w or, with `power` -1, from w to z. Leading dimensions are kept."""
    return dict(values) | {
        name: sites[name].stretched(values[name], power * values[gain])
        for name, gain in gain_names(sites).items()
    }


def independent_log_prior(sites: Sites, z: Mapping[str, Tensor]) -> Tensor:
    """log p(z, log gains), which is log p(w) where no prior is hierarchical."""
    return torch.stack([site.log_prob(z[name]) for name, site in sites.items()]).sum(0)


def log_prior(sites: Sites, weights: Mapping[str, Tensor]) -> Tensor:
    """log p(w, log gains)."""
    volume = sum(sites[name].size * weights[gain] for name, gain in gain_names(sites).items())
    return independent_log_prior(sites, with_gains(sites, weights, -1)) - volume
