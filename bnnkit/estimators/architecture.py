"""A sequence of torch's own layers as plain values, so that a file needs no code."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

# The layers that a file may name, each with the arguments that it keeps as attributes.
_LAYERS: dict[str, tuple[str, ...]] = {
    "Linear": ("in_features", "out_features", "bias"),
    "LayerNorm": ("normalized_shape", "eps", "elementwise_affine", "bias"),
    "BatchNorm1d": ("num_features", "eps", "momentum", "affine", "track_running_stats"),
    "Flatten": ("start_dim", "end_dim"),
    "Dropout": ("p",),
    "LeakyReLU": ("negative_slope",),
    "ELU": ("alpha",),
    "GELU": ("approximate",),
    "Softplus": ("beta", "threshold"),
    **dict.fromkeys(("Identity", "ReLU", "SELU", "SiLU", "Mish", "Tanh", "Sigmoid"), ()),
}


def describe(net: nn.Module) -> dict[str, Any] | None:
    """None for a net with any other layer, or with a class of the user's own."""
    kind = type(net).__name__
    if type(net) is nn.Sequential:
        # named_children would skip the second use of a shared activation.
        layers = {
            name: describe(layer) for name, layer in net._modules.items() if layer is not None
        }
        is_tied = len(list(net.parameters())) < len(
            list(net.named_parameters(remove_duplicate=False))
        )
        return {"type": kind, "layers": layers} if all(layers.values()) and not is_tied else None
    if kind not in _LAYERS or type(net) is not getattr(nn, kind):
        return None
    options = {name: getattr(net, name) for name in _LAYERS[kind]}
    if "bias" in options:
        options["bias"] = options["bias"] is not None
    return {"type": kind, "options": options}


def build(description: dict[str, Any]) -> nn.Module:
    """The net, with arbitrary weights."""
    kind = description["type"]
    if kind == "Sequential":
        layers = description["layers"].items()
        return nn.Sequential(OrderedDict((name, build(layer)) for name, layer in layers))
    if kind not in _LAYERS:
        raise ValueError(f"The file has the unknown layer {kind!r}. Upgrade bnnkit.")
    with torch.random.fork_rng(devices=[]):
        return getattr(nn, kind)(**{name: description["options"][name] for name in _LAYERS[kind]})
