"""Check a net's indices on the host. On CUDA, one that is out of range ends all use of the GPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from bnnkit.model.watcher import Call, Watcher, tensors_in
from bnnkit.torch_internals import pytree

_LOOKUPS = ("embedding", "one_hot", "index", "gather", "scatter", "take", "__getitem", "__setitem")


def checked_indices(device: torch.device) -> AbstractContextManager[Any]:
    """For trials: within the block, a bad index raises what it would on the CPU."""
    return nullcontext() if device.type == "cpu" else Watcher(_try_on_host)


def _try_on_host(call: Call) -> Any:
    if call.name.startswith(_LOOKUPS) and any(map(_holds_indices, tensors_in(call[1:]))):
        args, kwargs = pytree.tree_map_only(Tensor, _stand_in, (call.args, call.kwargs))
        call.function(*args, **kwargs)
    return call.run()


def _holds_indices(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _stand_in(tensor: Tensor) -> Tensor:
    """Of a table, only the shape matters. Memory that is never written costs nothing."""
    if tensor.is_floating_point():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return tensor.to("cpu", copy=True)
