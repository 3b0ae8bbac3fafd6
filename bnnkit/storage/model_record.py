"""A model as it is stored: everything but the code of its net."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from bnnkit import likelihoods, priors
from bnnkit.checks import listed
from bnnkit.data.inputs import Inputs, map_inputs
from bnnkit.data.magnitudes import Magnitude
from bnnkit.files import nest, unnest
from bnnkit.model.bnn import BNN, Schema
from bnnkit.model.indices import checked_indices
from bnnkit.model.instances import copy_of
from bnnkit.model.lifting import assemble, site_of
from bnnkit.model.site import Site
from bnnkit.runtime import on_usable_device, seeded
from bnnkit.storage.identity import OTHER_OUTPUTS, agree, leaf_layers

_WIDE = 16.0  # times the made-up rows
_PATTERN = 0.3  # of the prior's std
_NUDGE = 3e-4  # of the weights: more than another device's rounding
_TARGETS = 4  # made-up ones, for each made-up row
_FAMILIES = {"prior": priors, "likelihood": likelihoods}


def record_model(bnn: BNN) -> tuple[dict[str, Tensor], dict[str, Any]]:
    own = tensors_of(bnn.net)
    sparse = {name: t.to_sparse_coo().coalesce() for name, t in own.items() if _is_sparse(t)}
    tensors = nest("net", {name: t for name, t in own.items() if name not in sparse})
    tensors |= nest("sparse_indices", {name: t.indices() for name, t in sparse.items()})
    tensors |= nest("sparse_values", {name: t.values() for name, t in sparse.items()})
    example = bnn.schema.example
    if example is not None and (outputs := _outputs_for(bnn, example)) is not None:
        tensors["example_outputs"] = outputs
        if "custom" in record_value("likelihood", bnn.likelihood):
            tensors |= _example_of_likelihood(bnn, outputs)
        if (outputs := _outputs_for(bnn, example, is_wide=True)) is not None:
            tensors["wide_outputs"] = outputs
        tensors |= nest("example", example) if isinstance(example, dict) else {"example": example}
    return tensors, {
        "layers": _layers_of(bnn.net),
        "sites": {
            name: {"prior": record_value("prior", s.prior), "std": s.std, "scales": len(s.latents)}
            for name, s in bnn.net_sites.items()
        },
        "likelihood": record_value("likelihood", bnn.likelihood),
        "noise_columns": next((site.size for site in bnn.likelihood_sites.values()), None),
        "columns": bnn.schema.columns,
        "names": bnn.schema.names,
        "magnitudes": bnn.schema.magnitudes,
        "sparse": {name: tensor.shape for name, tensor in sparse.items()},
    }


def restore_model(net: nn.Module, tensors: dict[str, Tensor], record: dict[str, Any]) -> BNN:
    """The stored model around a copy of `net`. A lifted `net` must also agree in its priors."""
    given = net if isinstance(net, BNN) else None
    plain = net if given is None else given.net
    own = unnest("net", tensors)
    for name, shape in record.get("sparse", {}).items():
        parts = tensors[f"sparse_indices/{name}"], tensors[f"sparse_values/{name}"]
        with torch.sparse.check_sparse_tensor_invariants():  # torch 2.11 warns at the argument.
            own[name] = torch.sparse_coo_tensor(*parts, shape).coalesce()
    module = _holding(plain, own, record["layers"])
    if given is not None:
        _check_same_model(given, record)
    sites = {}
    for name, stored in record["sites"].items():
        prior = given.sites[name].prior if given else restore_value("prior", stored["prior"])
        sites[name] = dataclasses.replace(site_of(module, name, prior), std=stored["std"])
        if stored.get("scales") == 0:  # as a method that seeks a mode leaves them
            sites[name] = sites[name].without_scales()
    likelihood = given.likelihood if given else restore_value("likelihood", record["likelihood"])
    columns, names = (record[key] and tuple(record[key]) for key in ("columns", "names"))
    example = tensors.get("example", unnest("example", tensors) or None)
    sizes = record.get("magnitudes")
    magnitudes = sizes and {name: Magnitude(*map(tuple, size)) for name, size in sizes.items()}
    bnn = assemble(module, sites, likelihood).adapted(
        schema=Schema(columns, names, example, magnitudes), noise_columns=record["noise_columns"]
    )
    for name, is_wide in (("example_outputs", False), ("wide_outputs", True)):
        if example is not None and (name in tensors or not is_wide):
            outputs = _outputs_for(bnn, example, is_wide)
            if outputs is None or not agree(tensors[name], outputs):
                fix = "Check its activations, its layers' options and its forward method."
                _refuse([OTHER_OUTPUTS], fix)
    if "example_targets" in tensors:
        found = _example_of_likelihood(bnn, tensors["example_outputs"], tensors["example_targets"])
        if not found or not agree(tensors["example_log_probs"], found["example_log_probs"]):
            other = "for the same outputs and targets, the likelihood gives other densities"
            _refuse([other], "Lift the net with the likelihood that was fitted.")
    return bnn


def record_value(family: str, value: Any) -> dict[str, Any]:
    """A prior or a likelihood as JSON. Of a user's own class, only the name is kept."""
    name = type(value).__name__
    if getattr(_FAMILIES[family], name, None) is not type(value):
        return {"custom": name}
    if isinstance(value, priors.Prior):
        options = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        inner = {"base": record_value(family, options["base"])} if "base" in options else {}
        return {"type": name, "options": options | inner}
    options = value.options()
    return {"custom": name} if options is None else {"type": name, "options": options}


def restore_value(family: str, record: dict[str, Any]) -> Any:
    if "custom" in record:
        raise ValueError(
            f"The file was made with your own {family}, {record['custom']}, and holds no code. "
            "Lift the net with it, and pass that model in place of the net."
        )
    if record["type"] not in _FAMILIES[family].__all__:
        raise ValueError(f"The file has the unknown {family} {record['type']!r}. Upgrade bnnkit.")
    options = dict(record["options"])
    if "base" in options:
        options["base"] = restore_value(family, options["base"])
    return getattr(_FAMILIES[family], record["type"])(**options)


def tensors_of(net: nn.Module) -> dict[str, Tensor]:
    persistent = net.state_dict().keys()
    buffers = {name: buffer for name, buffer in net.named_buffers() if name in persistent}
    return dict(net.named_parameters()) | buffers


def _layers_of(net: nn.Module) -> dict[str, str]:
    """torch's own leaf layers. A user's classes are free to change their names."""
    return {
        name: type(layer).__name__
        for name, layer in leaf_layers(net).items()
        if type(layer).__module__.startswith("torch.nn")
    }


def _holding(net: nn.Module, stored: dict[str, Tensor], layers: dict[str, str]) -> nn.Module:
    """A copy of `net` with the stored tensors, in their dtypes and on its own device."""
    module = on_usable_device(copy_of(net))
    own = tensors_of(module)
    differences = [f"the net lacks {name}" for name in stored if name not in own]
    differences += [f"the file lacks {name}" for name in own if name not in stored]
    differences += [
        f"{name} is {tuple(stored[name].shape)} in the file and {tuple(tensor.shape)} in the net"
        for name, tensor in own.items()
        if name in stored and stored[name].shape != tensor.shape
    ]
    differences += [
        f"layer {name} is {layers[name]} in the file and {kind} in the net"
        for name, kind in _layers_of(module).items()
        if layers.get(name, kind) != kind
    ]
    _refuse(differences, "Pass a net with the architecture that was fitted.")
    for name, tensor in own.items():
        value = stored[name].to(tensor.device)
        if _is_sparse(tensor) or _is_sparse(value):
            path, _, attribute = name.rpartition(".")
            value = (
                value.to_sparse(layout=tensor.layout) if _is_sparse(tensor) else value.to_dense()
            )
            if isinstance(tensor, nn.Parameter):
                value = nn.Parameter(value, tensor.requires_grad)
            setattr(module.get_submodule(path), attribute, value)
        else:
            tensor.data = value
    return module


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided


def _check_same_model(bnn: BNN, record: dict[str, Any]) -> None:
    stored = {name: ("prior", site["prior"]) for name, site in record["sites"].items()}
    stored["the likelihood"] = ("likelihood", record["likelihood"])
    fixed = {name for name, site in record["sites"].items() if site.get("scales") == 0}
    own: dict[str, Any] = {
        name: (site.without_scales() if name in fixed else site).prior
        for name, site in bnn.net_sites.items()
    }
    own["the likelihood"] = bnn.likelihood
    differences = []
    for name in stored | own:
        was = _comparable(*stored[name]) if name in stored else "fixed"
        family = "likelihood" if name == "the likelihood" else "prior"
        now = _comparable(family, record_value(family, own[name])) if name in own else "fixed"
        if was != now:
            differences.append(f"{name} is {was} in the file and {now} in the model")
    _refuse(differences, "Pass the plain net, to take these from the file.")


def _comparable(family: str, record: dict[str, Any]) -> Any:
    """The value itself or, where a user's own class is in it, its description."""
    if base := record.get("options", {}).get("base"):
        std, per = record["options"]["log_gain_std"], record["options"].get("per", "tensor")
        return f"Hierarchical({_comparable(family, base)}, per={per!r}, log_gain_std={std})"
    return record.get("custom") or restore_value(family, record)


def _outputs_for(bnn: BNN, example: Inputs, is_wide: bool = False) -> Tensor | None:
    """What the net computes on made-up rows, or None if it refuses them or is random.

    Wide rows and made-up weights reach what a fresh net may hide, such as a clamp, or a block
    behind a layer of zeros. Outputs that rounding alone would change are of no use.
    """
    weights = bnn.net_weights()
    if is_wide:
        example = map_inputs(lambda t: _WIDE * t if t.is_floating_point() else t, example)
        weights |= {
            n: weights[n] + _PATTERN * s.std * _pattern(s) for n, s in bnn.net_sites.items()
        }
    try:
        with torch.no_grad(), seeded(0, bnn.device):
            x = bnn.conversion(example)(example)
            first, second = (bnn.network(weights, map_inputs(Tensor.clone, x)) for _ in range(2))
            nudged = {name: weight * (1 + _NUDGE) for name, weight in weights.items()}
            if is_wide and not agree(first, bnn.network(nudged, map_inputs(Tensor.clone, x))):
                return None
    except (ValueError, TypeError):
        return None
    return first.cpu() if torch.equal(first, second) and first.isfinite().all() else None


def _example_of_likelihood(bnn: BNN, outputs: Tensor, y: Tensor | None = None) -> dict[str, Tensor]:
    """Made-up targets and their densities, which tell apart likelihoods that have one name."""
    outputs, sites = outputs.to(bnn.device), bnn.likelihood_values(bnn.net_weights())
    try:
        with torch.no_grad(), seeded(0, bnn.device), checked_indices(bnn.device):
            if y is None:
                y = bnn.likelihood.law(outputs, *sites).sample((_TARGETS,))
            y = y.to(bnn.device, bnn.dtype)
            terms = torch.stack([bnn.likelihood.log_prob(outputs, each, *sites) for each in y])
    except (ValueError, RuntimeError, IndexError):  # It cannot sample, or takes other shapes.
        return {}
    found = {"example_targets": y.cpu(), "example_log_probs": terms.cpu()}
    return found if terms.isfinite().all() else {}


def _pattern(site: Site) -> Tensor:
    """Values in [-1, 1] that look random, and are the same on every device and in every release."""
    places = torch.arange(site.size, device="cpu")
    return ((places.square() % 1009 * 577 + places) % 1009 / 504 - 1).view(site.shape).to(site.loc)


def _refuse(differences: list[str], fix: str) -> None:
    if differences:
        raise ValueError(f"The file is of another model: {listed(differences)}. {fix}")
