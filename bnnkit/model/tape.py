"""A record of the part of a forward pass that depends on the random weights."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

# Questions whose answers are the same for all values of the weights.
_QUERIES = {"__get__", "size", "dim", "numel", "__len__", "is_floating_point", "is_contiguous"}


@dataclass(frozen=True)
class Weight:
    name: str


@dataclass(frozen=True)
class Result:
    """Counts the tensors that earlier steps returned."""

    number: int


@dataclass(frozen=True)
class Given:
    """Counts the tensors that reach a step and owe nothing to the random weights."""

    number: int


class Step(NamedTuple):
    call: Callable[..., Any]  # a layer, or a torch function between layers
    structure: pytree.TreeSpec  # of (args, kwargs)
    leaves: list[Any]  # with a Weight, Result or Given in place of each tensor


@dataclass
class Tape:
    steps: list[Step] = field(default_factory=list)
    given: list[Tensor] = field(default_factory=list)
    is_whole: bool = True  # False if a value left torch, where it may have steered the net


class Recorder(TorchFunctionMode):
    """Follows `weights` through a net. A layer is one step, so that it stays free to change.

    Args:
        varying: Layers that differ between draws even where they hold none of `weights`.
    """

    def __init__(self, weights: Mapping[str, Tensor], varying: Collection[nn.Module]) -> None:
        super().__init__()
        self.tape = Tape()
        self._varying = varying
        self._known: dict[int, Weight | Result] = {id(w): Weight(n) for n, w in weights.items()}
        self._results: list[Tensor] = []  # kept, so that no other tensor takes their ids
        self._open: list[Step | None] = []  # the layers that are running

    def source_of(self, tensor: Tensor) -> Weight | Result | None:
        return self._known.get(id(tensor))

    @contextmanager
    def watching(self, net: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in net.modules():
                if not any(layer.children()) or isinstance(layer, nn.MultiheadAttention):
                    enter = layer.register_forward_pre_hook
                    hooks.enter_context(enter(self._enter, prepend=True, with_kwargs=True))
                    hooks.enter_context(layer.register_forward_hook(self._leave))
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._open:
            return func(*args, **kwargs)
        count = len(self.tape.given)
        step = self._step(func, args, kwargs, is_varying=False)
        result = func(*args, **kwargs)
        if getattr(func, "__name__", "") in _QUERIES and not isinstance(result, Tensor):
            del self.tape.given[count:]
        elif step is not None:
            self._finish(step, result)
        return result

    def _enter(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._open.append(None)
        if len(self._open) == 1:
            is_varying = layer in self._varying or any(map(self.source_of, layer.parameters()))
            self._open[0] = self._step(layer, args, kwargs, is_varying=is_varying)

    def _leave(self, layer: nn.Module, args: Any, result: Any) -> None:
        if (step := self._open.pop()) is not None:
            self._finish(step, result)

    def _step(self, call: Any, args: Any, kwargs: Any, *, is_varying: bool) -> Step | None:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if not (is_varying or any(id(leaf) in self._known for leaf in leaves)):
            return None
        return Step(call, structure, [self._reference(leaf) for leaf in leaves])

    def _reference(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            leaf = torch.tensor(leaf)  # An array cannot be compared as an argument can.
        if not isinstance(leaf, Tensor):
            return leaf
        if source := self.source_of(leaf):
            return source
        # A copy, unless it is one of the net's own, since a later step may overwrite it.
        self.tape.given.append(leaf if isinstance(leaf, nn.Parameter) else leaf.detach().clone())
        return Given(len(self.tape.given) - 1)

    def _finish(self, step: Step, result: Any) -> None:
        self.tape.steps.append(step)
        parts = [part for part in pytree.tree_leaves(result) if part is not None]
        if not parts or not all(isinstance(part, Tensor) for part in parts):
            self.tape.is_whole = False
        for tensor in tensors_in(result):
            self._known[id(tensor)] = Result(len(self._results))
            self._results.append(tensor)


def tensors_in(result: Any) -> list[Tensor]:
    return [part for part in pytree.tree_leaves(result) if isinstance(part, Tensor)]
