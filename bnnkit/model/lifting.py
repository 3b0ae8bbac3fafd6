"""From a plain net and the user's rules to the table of sites."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from bnnkit import likelihoods, priors
from bnnkit.checks import listed
from bnnkit.data.arrays import check_finite
from bnnkit.errors import warn
from bnnkit.likelihoods.base import Likelihood
from bnnkit.model.bnn import BNN, Schema
from bnnkit.model.instances import copy_of, joined
from bnnkit.model.layers import is_first_dense, last_width, role_of
from bnnkit.model.network import Network
from bnnkit.model.scales import scale_sites
from bnnkit.model.site import Site
from bnnkit.priors import Prior
from bnnkit.runtime import on_usable_device
from bnnkit.torch_internals import (
    pre_hooks_of,
)

Rules = Mapping[Any, Prior | None]

_START_OF_LOG_SCALES = 0.2


def lift(
    net: nn.Module,
    prior: Prior | Rules = priors.Gaussian(),
    likelihood: Likelihood = likelihoods.Categorical(),
) -> BNN:
    """Turn any net into a Bayesian one. The net itself is copied and left untouched.

    Args:
        prior: One prior for all trainable tensors, or {name glob or module type: prior or None}.
            The first match wins. None, like `requires_grad=False`, keeps a tensor fixed.
            The default is `bk.priors.Gaussian()`.
        likelihood: How the outputs explain the targets. The default,
            `bk.likelihoods.Categorical()`, is for classes.

    Examples:
        >>> bnn = bk.lift(net, bk.priors.StudentT(df=3), bk.likelihoods.Categorical())
        >>> head_only = bk.lift(net, {"head.*": bk.priors.Gaussian(), "*": None})
    """
    check_net(net)
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"likelihood must be one such as bk.likelihoods.Categorical(), got {likelihood!r}."
        )
    rules = prior if isinstance(prior, Mapping) else {"*": prior}
    module = on_usable_device(copy_of(net))
    sites = {name: site_of(module, name, given) for name, given in _assign(module, rules).items()}
    _warn_of_lost_ties(net, sites)
    for given in filter(None, rules.values()):
        if isinstance(given.without_scales(), priors.Matern) and not any(
            site.prior == given.for_tensor(tuple(site.shape[2:])) for site in sites.values()
        ):
            raise ValueError(
                f"{given} correlates the taps of convolution filters, but it meets no filter in "
                "this net. Use priors.Gaussian, or assign it to a convolution."
            )
    return assemble(module, sites, likelihood)


def assemble(module: nn.Module, sites: dict[str, Site], likelihood: Likelihood) -> BNN:
    """The model around a net that nobody else holds."""
    _check_sites(module, sites, likelihood)
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False  # the prior makes every gradient dense
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False  # they warn, and zero the padding only in prediction
    padding = {name: s.padding_row for name, s in sites.items() if s.padding_row is not None}
    network = Network(module, sites, padding)
    sites = sites | scale_sites(sites)
    like = next(iter(sites.values())).loc
    for name, prior in likelihood.sites().items():
        loc, std = likelihood.site_centre(name, like), prior.log_std
        # The number of columns may be a guess, which each method corrects by y.
        guess = math.prod(likelihood.target_shape((1, last_width(module))))
        shape = loc.shape if isinstance(prior.median, tuple) else torch.Size([guess])
        start_std = min(std, _START_OF_LOG_SCALES)
        sites[name] = Site(name, shape, priors.Gaussian(std), loc, std, start_std)
    return BNN(network, sites, likelihood, Schema())


def site_of(net: nn.Module, name: str, prior: Prior) -> Site:
    path, _, attribute = name.rpartition(".")
    tensor = net.get_parameter(name).detach()
    role = role_of(net.get_submodule(path), attribute, tensor, prior.center == "zero")
    role = role._replace(is_first=is_first_dense(net, name))
    loc = tensor.clone() if prior.center == "net" else tensor.new_tensor(role.centre)
    std = prior.spread(role.std)
    # A wide prior would start a deep net with exploding activations, so He's scale is the cap.
    start_std = min(std, role.std) * (1.0 if role.is_matrix and prior.center == "zero" else 0.1)
    prior = prior.for_tensor(role.kernel)
    # No parameter can have these names, since tensors have no children.
    scales = tuple(
        _scale_site(f"{name}.{key}", *declared, tensor)
        for key, declared in prior.latent_scales(role).items()
    )
    site = Site(name, tensor.shape, prior, loc, std, start_std, role.padding_row, scales)
    if (correlation := prior.latent_correlation()) is None:
        return site
    for scale in scales:
        places = torch.arange(scale.size, device="cpu").view(scale.shape).expand(site.shape)
        if places.reshape(-1, correlation.block).diff().any():
            raise ValueError(
                f"The latent scale {scale.name} varies within a filter whose lengthscale is "
                "inferred. Give it one value for each filter, or fix the lengthscale."
            )
    lengthscale = _scale_site(f"{name}.log_lengthscale", correlation.prior, (), tensor)
    return replace(site, correlation=correlation, lengthscale=lengthscale)


def _scale_site(name: str, prior: Prior, shape: tuple[int, ...], tensor: Tensor) -> Site:
    sizes = zip(reversed(shape), reversed(tensor.shape), strict=False)
    if len(shape) > tensor.ndim or any(own not in (1, full) for own, full in sizes):
        raise ValueError(
            f"The latent scale {name} has shape {tuple(shape)}, which does not broadcast to its "
            f"tensor's, {tuple(tensor.shape)}. Derive it from role.shape."
        )
    std, zero = prior.spread(1.0), tensor.new_zeros(())
    return Site(name, torch.Size(shape), prior, zero, std, min(std, _START_OF_LOG_SCALES))


def check_net(net: object) -> None:
    if isinstance(net, BNN) or not isinstance(net, nn.Module):
        raise TypeError(f"net must be a plain torch.nn.Module, got {type(net).__name__}.")
    if isinstance(net, torch.jit.ScriptModule | nn.DataParallel):
        raise TypeError(f"net is a {type(net).__name__}. Pass the plain module that it wraps.")
    for name, tensor in net.named_parameters():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet. Run the net once on a batch, then lift it.")


def _assign(net: nn.Module, rules: Rules) -> dict[str, Prior]:
    """The prior of each random tensor."""
    for key, prior in rules.items():
        if not (isinstance(key, str) or (isinstance(key, type) and issubclass(key, nn.Module))):
            raise TypeError(f"A rule's key must be a name glob or a module type, got {key!r}.")
        if not (prior is None or isinstance(prior, Prior)):
            raise TypeError(f"prior must be one such as bk.priors.Gaussian(), got {prior!r}.")
    parameters = dict(net.named_parameters())
    matches = {key: _matching(net, key) for key in rules}
    for key, matched in matches.items():
        if not matched:
            raise ValueError(
                f"The rule {key!r} matches no parameter. The net has {listed(parameters, 12)}. "
                'A layer\'s tensors are matched by "layer.*".'
            )
    winners = {
        name: next((key for key in rules if id(tensor) in matches[key]), None)
        for name, tensor in parameters.items()
        if tensor.requires_grad and tensor.numel()
    }
    if uncovered := [name for name, key in winners.items() if key is None]:
        raise ValueError(
            f'No rule covers {listed(uncovered)}. End the rules with "*": a prior, or with '
            '"*": None to keep the rest fixed.'
        )
    for key, prior in rules.items():
        if prior is not None and key != "*" and key not in winners.values():
            warn(
                f"The rule {key!r} has no effect: all that it matches is frozen or taken by an "
                "earlier rule. Put narrow rules first."
            )
    return {name: prior for name, key in winners.items() if (prior := rules[key]) is not None}


def _matching(net: nn.Module, key: str | type) -> set[int]:
    if isinstance(key, str):
        named = net.named_parameters(remove_duplicate=False)
        return {id(tensor) for name, tensor in named if name == key or fnmatchcase(name, key)}
    layers = (layer for layer in net.modules() if isinstance(layer, key))
    return {id(tensor) for layer in layers for tensor in layer.parameters()}


def _warn_of_lost_ties(net: nn.Module, sites: Mapping[str, Site]) -> None:
    """A view of a weight, such as a decoder's `encoder.weight.t()`, does not follow its draws."""
    tensors: dict[str, Tensor] = dict(net.named_parameters())
    for path, layer in net.named_modules():
        if not pre_hooks_of(layer):  # Those of torch.nn.utils renew such attributes.
            tensors |= {joined(path, n): t for n, t in vars(layer).items() if type(t) is Tensor}
    by_address: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if is_plain and tensor.data_ptr():
            by_address.setdefault(tensor.data_ptr(), []).append(name)
    for names in by_address.values():
        if len(names) > 1 and not sites.keys().isdisjoint(names):
            warn(
                f"{listed(names)} share their memory, but each gets values of its own here. To "
                "keep them tied, use one Parameter, and take its view within forward."
            )


def _check_sites(net: nn.Module, sites: dict[str, Site], likelihood: Likelihood) -> None:
    if not sites:
        raise ValueError(
            "No weight is random: every parameter is frozen or assigned None. Give one a prior."
        )
    kinds = {(site.loc.dtype, site.loc.device) for site in sites.values()}
    if len(kinds) > 1 or kinds.pop()[0] not in (torch.float32, torch.float64):
        found = sorted({f"{site.loc.dtype} on {site.loc.device}" for site in sites.values()})
        raise ValueError(
            f"The weights must be all float32 or all float64, on one device, got {listed(found)}. "
            "Call net.float() or net.to(device) first."
        )
    for name, tensor in net.named_parameters():
        if name in (*likelihood.sites(), "obs", "rows"):
            raise ValueError(f"The model needs the name {name!r} for itself. Rename the parameter.")
        if not tensor.is_meta:
            check_finite(tensor.detach(), f"The net's {name}")
    for name, layer in net.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise ValueError(
                f"The embedding {name!r} has max_norm={layer.max_norm}, which rewrites its "
                "weights as it runs. Set it to None: the prior bounds them."
            )
