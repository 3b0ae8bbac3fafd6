"""Cheap copies of a net, so that each call owns its layers and whatever they may change."""

import copy
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bnnkit.model.watcher import Call, Watcher
from bnnkit.torch_internals import (
    MEMBERS,
    buffers_of,
    children_of,
    parameters_of,
    unwatched,
)

Layers = dict[str, nn.Module]  # by path. The net itself is "".

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

# Larger attributes are shared between calls, unless the net has been seen to change them.
_MOST_BYTES, _MOST_PARTS = 2**20, 300


@dataclass
class _Plan:
    """The attributes of one layer, by what an instance does with them."""

    layer: nn.Module
    empty: list[str] = field(default_factory=list)  # containers, such as those of hooks
    deep: list[str] = field(default_factory=list)
    large: list[str] = field(default_factory=list)


class _Memo(dict[int, Any]):
    """For `deepcopy`. It notes every object that is looked up."""

    def __init__(self, known: Mapping[int, Any]) -> None:
        super().__init__(known)
        self.asked: list[int] = []

    def get(self, key: int, default: Any = None) -> Any:
        self.asked.append(key)
        return super().get(key, default)


class Template:
    """Makes instances of `net`, which share its fixed parameters and nothing else that is small.

    Attributes:
        changing: The names of tensors and attributes to copy whatever their size.
        generators: The net's own. Each instance seeds its copies from torch's global generator.
    """

    def __init__(self, net: nn.Module) -> None:
        self.changing: set[str] = set()
        self.generators: list[Any] = []
        self._tensors: list[Tensor] = []  # in plain attributes
        own = {id(part): part for part in (*net.modules(), *net.parameters(), *net.buffers())}
        self._plans = {path: self._plan(layer, own) for path, layer in layers_of(net).items()}

    def instance(self, tensors: Mapping[str, Any], *, share: bool = True) -> Layers:
        """A copy that holds `tensors` under their names. `share` is for large buffers."""
        with unwatched():  # Watchers should see the forward pass alone.
            layers = {path: _twin(plan) for path, plan in self._plans.items()}
            twins: dict[int, Any] = {id(p.layer): layers[path] for path, p in self._plans.items()}
            for path, plan in self._plans.items():
                self._fill(layers[path], path, plan.layer, tensors, twins, share)
            for name, value in tensors.items():
                path, _, attribute = name.rpartition(".")
                if path in layers and attribute not in parameters_of(layers[path]):
                    put(layers, name, value)
            twins |= {id(tensor): tensor.clone() for tensor in self._tensors}
            twins |= {id(generator): _reseeded(generator) for generator in self.generators}
            for path, plan in self._plans.items():
                large = [name for name in plan.large if joined(path, name) in self.changing]
                for name in (*plan.deep, *large):
                    if joined(path, name) not in tensors:
                        vars(layers[path])[name] = copy.deepcopy(vars(plan.layer)[name], twins)
        return layers

    def _fill(
        self,
        twin: nn.Module,
        path: str,
        layer: nn.Module,
        tensors: Mapping[str, Any],
        twins: dict[int, Any],
        share: bool,
    ) -> None:
        for attribute, child in children_of(layer).items():
            children_of(twin)[attribute] = twins.setdefault(id(child), child)
        if "_orig_mod" in children_of(layer):  # torch.compile's wrapper would call the original.
            vars(twin)["forward"] = children_of(twin)["_orig_mod"]
        for members in (parameters_of, buffers_of):
            own, given = members(twin), members(layer)
            for attribute, tensor in given.items():
                name = joined(path, attribute)
                if tensor is None:
                    continue
                if name in tensors:
                    twins[id(tensor)] = tensors[name]
                elif id(tensor) not in twins:
                    is_copied = members is buffers_of and not (share and _is_large(tensor))
                    is_copied = is_copied or name in self.changing
                    twins[id(tensor)] = tensor.detach().clone() if is_copied else tensor
                own[attribute] = twins[id(tensor)]

    def _plan(self, layer: nn.Module, own: Mapping[int, Any]) -> _Plan:
        plan = _Plan(layer)
        for name, value in vars(layer).items():
            if name in MEMBERS or (isinstance(value, dict | list | set) and not value):
                plan.empty.append(name)
            elif not isinstance(value, int | float | str | None):
                memo = _Memo(own)
                if isinstance(value, Tensor) and id(value) not in own:
                    parts = [value]
                elif copy.deepcopy(value, memo) is value and id(value) not in own:
                    continue
                else:
                    parts = memo.get(id(memo), [])  # the originals of all that was copied
                generators = [part for part in parts if isinstance(part, GENERATORS)]
                is_large = len(memo.asked) > _MOST_PARTS or any(map(_is_large, parts))
                if is_large and not generators and own.keys().isdisjoint(memo.asked):
                    plan.large.append(name)
                    continue
                plan.deep.append(name)
                self._tensors += [part for part in parts if isinstance(part, Tensor)]
                self.generators += generators
        return plan


def joined(path: str, attribute: str) -> str:
    return f"{path}.{attribute}" if path else attribute


def attributes_of(layers: Layers) -> Iterator[tuple[str, Any]]:
    """All that the layers hold but other layers and their mode, by name."""
    for path, layer in layers.items():
        plain = {name: value for name, value in vars(layer).items() if name not in MEMBERS}
        tensors = *parameters_of(layer).items(), *buffers_of(layer).items()
        for name, value in (*plain.items(), *tensors):
            if name != "training":
                yield joined(path, name), value


def put(layers: Layers, name: str, value: Any) -> None:
    """Set a parameter, a buffer or an attribute. A Python number stays one."""
    path, _, attribute = name.rpartition(".")
    layer = layers[path]
    for members in (parameters_of(layer), buffers_of(layer)):
        if attribute in members:
            members[attribute] = value
            return
    is_number = isinstance(getattr(layer, attribute, None), int | float) and value.ndim == 0
    vars(layer)[attribute] = value.item() if is_number else value


@torch.inference_mode(False)  # Autograd could not use a copy that was made in it.
def copy_of(net: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """A whole copy, but for the tensors in `shared`."""

    def without_history(call: Call) -> Any:
        # deepcopy refuses tensors with a history, which weight norm and cached activations leave.
        is_computed = call.name == "__deepcopy__" and not call.args[0].is_leaf
        return call.args[0].detach().clone() if is_computed else call.run()

    with Watcher(without_history):
        return copy.deepcopy(net, {id(tensor): tensor for tensor in shared})


def layers_of(net: nn.Module) -> Layers:
    """Scripted layers are left out. Their members live in C++, and cannot be random."""
    named = net.named_modules()
    return {path: layer for path, layer in named if not isinstance(layer, torch.jit.ScriptModule)}


def _twin(plan: _Plan) -> nn.Module:
    twin = object.__new__(type(plan.layer))
    attributes = vars(twin)
    attributes.update(vars(plan.layer))
    for name in plan.empty:
        attributes[name] = attributes[name].copy()
    return twin


def _is_large(value: Any) -> bool:
    size = value.numel() * value.itemsize if isinstance(value, Tensor) else 0
    return (value.nbytes if isinstance(value, np.ndarray) else size) > _MOST_BYTES


def _reseeded(generator: Any) -> Any:
    """A plain copy would give every call, and so every draw, the same numbers."""
    seed = int(torch.randint(2**31, (), device="cpu"))
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed)
    if isinstance(generator, np.random.Generator):
        return np.random.default_rng(seed)
    return type(generator)(seed)
