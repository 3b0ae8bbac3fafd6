"""Find out whether a net is a plain stack of dense layers, by watching what it computes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bnnkit.model.bnn import BNN
from bnnkit.model.network import Mode
from bnnkit.model.watcher import Call, Watcher, host_randomness
from bnnkit.run.context import Run

_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"}
_ACTIVATIONS = {
    "relu": "leaky_relu",
    "leaky_relu": "leaky_relu",
    "tanh": "tanh",
    "sigmoid": "sigmoid",
    "silu": "silu",
    "gelu": "gelu",
}


@dataclass
class Dense:
    weight: str
    bias: str | None
    activation: str = "identity"
    slope: float = 0.0
    shape: tuple[int, int] | None = None  # of the matrix, if it is not that of `weight`


def dense_layers(run: Run, mode: Mode = "sample") -> list[Dense] | None:
    """The layers that each flattened row goes through, if that is all the net does.

    The answer depends on the net and the data alone, not on a compiler, a device or a dtype.
    """
    x = next(run.batches.in_order()).x
    if not isinstance(x, Tensor) or (layers := _layers(run.bnn, x, mode)) is None:
        return None
    shortest = x[: run.num_rows // run.batches.per_epoch]  # A net may branch on the batch's size.
    return layers if layers == _layers(run.bnn, shortest, mode) else None


def _layers(bnn: BNN, x: Tensor, mode: Mode) -> list[Dense] | None:
    # With gradients on, hooks and functions with a backward pass of their own show themselves.
    weights = {name: tensor.requires_grad_() for name, tensor in bnn.net_weights().items()}
    names = {id(tensor): name for name, tensor in weights.items()}
    layers: list[Dense] = []
    latest, is_plain, before = x.clone(), True, host_randomness()

    def follow(call: Call) -> Any:
        nonlocal latest, is_plain
        result = call.run()
        if is_plain and not call.is_query(result):
            is_plain = _continues(call, latest, result) and _extend(layers, call, result, names)
            latest = result
        return result

    with torch.enable_grad(), Watcher(follow):
        outputs = bnn.network(weights, latest, mode)
    is_plain = is_plain and outputs is latest and host_randomness() == before
    # Further dimensions would hold several labels a row, or columns that share their noise.
    return layers if is_plain and layers and outputs.ndim <= 2 else None


def _continues(call: Call, latest: Tensor, result: Any) -> bool:
    """Whether the call takes the last result to another with the same rows and dtype."""
    if not (call.args and call.args[0] is latest and isinstance(result, Tensor)):
        return False
    is_alike = (result.shape[:1], result.dtype) == (latest.shape[:1], latest.dtype)
    return is_alike and torch.is_grad_enabled()


def _extend(layers: list[Dense], call: Call, result: Tensor, names: Mapping[int, str]) -> bool:
    """Add the call to `layers`. False if a stack has no place for it."""
    name, args = call.name.rstrip("_"), call.args
    if name == "linear" and len(args) == 3 and args[0].ndim == result.ndim == 2:
        weight, bias = (names.get(id(tensor)) for tensor in args[1:])
        layers.append(Dense(weight or "", bias))
        is_per_unit = bias is not None and args[2].shape == result.shape[1:]
        return weight is not None and (is_per_unit or args[2] is None)
    if name in _ACTIVATIONS and layers and layers[-1].activation == "identity":
        layers[-1].activation = _ACTIVATIONS[name]
        if name == "leaky_relu":
            layers[-1].slope = call.kwargs.get("negative_slope", -1.0)
        return layers[-1].slope >= 0 and call.kwargs.get("approximate", "none") == "none"
    return name in _RESHAPES or (name == "dropout" and call.kwargs.get("training") is False)
