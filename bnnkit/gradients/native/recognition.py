"""Find out whether a net is a plain stack of dense layers, by watching what it computes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bnnkit.model.network import Mode, Network
from bnnkit.model.randomness import host_randomness

_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"}
_QUERIES = {"__get__", "size", "dim", "__len__"}  # of shapes and dtypes, never of values
_ACTIVATIONS = {
    "relu": "leaky_relu",
    "leaky_relu": "leaky_relu",
    "tanh": "tanh",
    "sigmoid": "sigmoid",
}


@dataclass
class Dense:
    weight: str
    bias: str | None
    activation: str = "identity"
    slope: float = 0.0


def dense_stack(
    network: Network, weights: Mapping[str, Tensor], x: Tensor, mode: Mode
) -> list[Dense] | None:
    """The layers that each flattened row of `x` goes through, if that is all the net does."""
    before = host_randomness()
    # With gradients on, hooks and functions with a backward pass of their own show themselves.
    weights = {name: tensor.detach().requires_grad_() for name, tensor in weights.items()}
    with torch.enable_grad(), _Recorder(weights, x.clone()) as recorder:
        outputs = network(weights, recorder.latest, mode)
    is_plain = recorder.is_plain and outputs is recorder.latest and host_randomness() == before
    # Further dimensions would hold several labels a row, or columns that share their noise.
    return recorder.layers if is_plain and recorder.layers and outputs.ndim <= 2 else None


class _Recorder(TorchFunctionMode):
    def __init__(self, weights: Mapping[str, Tensor], x: Tensor) -> None:
        super().__init__()
        self.latest = x
        self.layers: list[Dense] = []
        self.is_plain = True
        self._names = {id(tensor): name for name, tensor in weights.items()}
        self._rows = len(x)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _QUERIES and not isinstance(result, Tensor):
            return result
        is_next = bool(args) and args[0] is self.latest and isinstance(result, Tensor)
        if is_next and self._record(name.rstrip("_"), args, kwargs or {}, result):
            self.latest = result
        else:
            self.is_plain = False
        return result

    def _record(self, name: str, args: Any, kwargs: Any, result: Tensor) -> bool:
        if result.shape[:1] != (self._rows,) or result.dtype != self.latest.dtype:
            return False
        if not torch.is_grad_enabled():
            return False
        if name == "linear" and len(args) == 3 and args[0].ndim == result.ndim == 2:
            weight, bias = (self._names.get(id(tensor)) for tensor in args[1:])
            self.layers.append(Dense(weight or "", bias))
            is_per_unit = bias is not None and args[2].shape == result.shape[1:]
            return weight is not None and (is_per_unit or args[2] is None)
        if name in _ACTIVATIONS and self.layers and self.layers[-1].activation == "identity":
            self.layers[-1].activation = _ACTIVATIONS[name]
            if name == "leaky_relu":
                self.layers[-1].slope = kwargs.get("negative_slope", -1.0)
            return self.layers[-1].slope >= 0
        is_idle_dropout = name == "dropout" and kwargs.get("training") is False
        return name in _RESHAPES or is_idle_dropout
