"""A sequence of torch's own layers as plain values, so that a file needs no code."""

import inspect
import json
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from bnnkit.runtime import seeded
from bnnkit.torch_internals import (
    children_of,
)

_NOT_STORED = ("device", "dtype", "args", "kwargs", "_weight", "_freeze")


def describe(net: nn.Module) -> dict[str, Any] | None:
    """None unless the description builds the same net: so for tied weights, or a user's class."""
    try:
        description = json.loads(json.dumps(_described(net)))
        twin = build(description)
    except (AttributeError, TypeError, ValueError):
        return None
    return description if _outline(twin) == _outline(net) else None


def build(description: dict[str, Any]) -> nn.Module:
    """The net, with arbitrary weights."""
    kind = description["type"]
    if kind == "Sequential":
        layers = description["layers"].items()
        return nn.Sequential(OrderedDict((name, build(layer)) for name, layer in layers))
    layer = vars(nn).get(kind)
    if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
        raise ValueError(f"The file has the layer {kind!r}, which this torch lacks. Upgrade torch.")
    given = description["options"].items()
    options = {n: tuple(v) if isinstance(v, list) else v for n, v in given if n not in _NOT_STORED}
    with seeded(0, torch.device("cpu")):
        return layer(**options)


def _described(net: nn.Module) -> dict[str, Any]:
    """torch's layers keep each argument as an attribute of the same name."""
    kind = type(net)
    if kind is nn.Sequential:
        # named_children would skip the second use of a shared activation.
        layers = {name: _described(m) for name, m in children_of(net).items() if m is not None}
        return {"type": "Sequential", "layers": layers}
    if vars(nn).get(kind.__name__) is not kind:
        raise TypeError(f"{kind} is none of torch's own layers.")
    given = inspect.signature(kind).parameters.items()
    # One that is optional and not kept is an old alias, such as Hardtanh's min_value.
    names = [
        n for n, p in given if n not in _NOT_STORED and (hasattr(net, n) or p.default is not None)
    ]
    options = {name: getattr(net, name) for name in names if name != "bias"}
    if "bias" in names:
        options["bias"] = net.bias is not None
    return {"type": kind.__name__, "options": options}


def _outline(net: nn.Module) -> list[Any]:
    return [(name, t.shape) for name, t in (*net.named_parameters(), *net.named_buffers())]
