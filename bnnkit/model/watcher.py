"""Watch the torch functions that a forward pass calls, whatever code the net is written in."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bnnkit.torch_internals import pytree

_QUERIES = {"__get__", "size", "dim", "numel", "__len__", "is_floating_point", "is_contiguous"}


class Call(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def arguments(self, *leading: str) -> dict[str, Any]:
        """By name, given the names of the leading ones."""
        return dict(zip(leading, self.args, strict=False)) | self.kwargs

    def is_query(self, result: Any) -> bool:
        """Whether it asked for a shape or a dtype, which tells nothing of the values."""
        return self.name in _QUERIES and not isinstance(result, Tensor)


class Watcher(TorchFunctionMode):
    """While it is active, `handle` runs each call of this thread and returns its result."""

    def __init__(self, handle: Callable[[Call], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(Call(func, args, kwargs or {}))


def tensors_in(nest: Any) -> list[Tensor]:
    return [part for part in pytree.tree_leaves(nest) if isinstance(part, Tensor)]


def host_randomness() -> tuple[Any, ...]:
    """The state of Python's and NumPy's global generators, whose draws no watcher sees."""
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest
