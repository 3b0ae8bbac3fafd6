"""Run a net on a few rows, to see what it does beside computing outputs from its weights."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bnnkit.checks import listed
from bnnkit.data.inputs import Inputs, count_rows, map_inputs, take_rows
from bnnkit.errors import warn
from bnnkit.model.instances import GENERATORS, Layers, attributes_of
from bnnkit.model.network import Behaviour, Mode, Network, Weights
from bnnkit.model.watcher import Call, Watcher, tensors_in
from bnnkit.runtime import generator_states, seeded
from bnnkit.torch_internals import memory_of

_DERIVATIVES = {"grad", "backward", "_make_dual"}
_DEPTH = 4  # of containers and objects within an attribute
_MOST_ENTRIES = 1000  # A longer container is known by its length.
_SMALL_STATE = 4096  # values in a tensor that a draw carries, though no trial changed it
_MOST_FIXED_BYTES = 2**25  # of the fixed parameters that are copied, in case a pass writes to them
_TORCHS_OWN = ("_flat_weights", "_flat_weight_refs")  # of recurrent layers

Key = tuple[Any, ...]  # the name of an attribute, then the keys within it
Snapshot = dict[Key, Any]


class Trial(NamedTuple):
    outputs: Tensor
    after: Snapshot
    changed: set[Key]
    read: set[Key]  # of the tensors that were there before
    calls: set[str]


def examine(network: Network, weights: Weights, x: Inputs, mode: Mode) -> Behaviour:
    """The net's behaviour in `mode`. The first call finds it, and the network remembers it."""
    mode = "eval" if mode == "sample" else mode  # They differ in torch's own norm layers alone.
    if mode not in network.behaviours:
        device = next(iter(weights.values())).device
        with torch.inference_mode(False), torch.enable_grad(), seeded(0, device):
            found = _Subject(network, weights).behaviour(x, mode)
        network.template.changing |= {*found.state}
        network.behaviours[mode] = found
    return network.behaviours[mode]


def check_fit_for_sampling(network: Network, weights: Weights, x: Inputs) -> None:
    """Samplers and SVI run the net in eval mode, where state that follows the weights is stale."""
    if rewritten := examine(network, weights, x, "eval").rewritten:
        raise ValueError(
            f"The net rewrites {listed(rewritten)} as it runs, so it has no posterior. Compute "
            "with a constrained copy, as torch.nn.utils.parametrize does, or use bk.train."
        )
    try:
        state = examine(network, weights, x, "train").state
    except Exception:  # The user's net may need more than x to train, and this run never trains.
        return
    if not (stale := set(state) - set(network.behaviours["eval"].state)):
        return
    with torch.inference_mode(False), seeded(0, next(iter(weights.values())).device):
        moved = {name: w + 0.1 * torch.randn_like(w) for name, w in weights.items()}
        pairs = [(weights, (0, 1)), (moved, (0, 1)), (weights, (2, 0))]
        subjects = [_Subject(network, each) for each, _ in pairs]
        first, by_weights, by_rows = (
            subject.run(take_rows(x, rows), "train").after
            for subject, (_, rows) in zip(subjects, pairs, strict=True)
        )
        read = subjects[0].run(take_rows(x, (0, 1)), "eval").read
    following = {key[0] for key in _changed(first, by_weights) & read} & stale
    derived = following - {key[0] for key in _changed(first, by_rows)}
    if derived and count_rows(x) > 2:
        raise ValueError(
            f"The net derives {listed(sorted(derived))} from its weights in training mode "
            "only, so draws would use the values of other weights. Compute it in every "
            "forward pass, or use torch's own spectral_norm, which is exact for each draw."
        )
    if following:
        warn(
            f"The net updates {listed(sorted(following))} in training mode only. This method runs "
            "it in eval mode, so all draws use the lifted net's values. Only torch's own "
            "BatchNorm layers get statistics for each draw: use those, or bk.train."
        )


def carried_state(layers: Layers, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """The state of an instance as a draw keeps it. What has the batch's shape is left out."""
    found = {}
    for name, value in attributes_of(layers):
        if name in shapes and isinstance(value, Tensor | int | float):
            dtype = torch.float64 if isinstance(value, float) else None
            found[name] = torch.as_tensor(value, dtype=dtype).detach().clone()
    return {name: value for name, value in found.items() if value.shape == shapes[name]}


class _Subject:
    """One instance, with its own copy of all that a pass might write to."""

    def __init__(self, network: Network, weights: Weights) -> None:
        self._network, self._given = network, weights
        self._weights = {name: w.detach().clone() for name, w in weights.items()}
        self._random = network.state(self._weights).keys()
        fixed = [pair for pair in network.module.named_parameters() if pair[0] not in self._random]
        fixed.sort(key=lambda pair: pair[1].nbytes)
        sizes = itertools.accumulate(parameter.nbytes for _, parameter in fixed)
        own = {
            name: parameter.detach().clone()
            for (name, parameter), size in zip(fixed, sizes, strict=True)
            if size <= _MOST_FIXED_BYTES
        }
        self._layers = network.template.instance(own | network.state(self._weights), share=False)
        self._parameters = {*self._random, *(name for name, _ in fixed)}
        self._ignored = network.replaced_state()

    def behaviour(self, x: Inputs, mode: Mode) -> Behaviour:
        device = next(iter(self._weights.values())).device
        rows, before = take_rows(x, (2, 0)), generator_states(device)
        first, one = self._held(), self.run(take_rows(x, (0, 1)), mode)
        is_random = generator_states(device) != before or bool(self._network.template.generators)
        found = Behaviour(is_random=is_random, differentiates=bool(one.calls & _DERIVATIVES))
        with seeded(1, device):
            two = self.run(rows, mode)
        once, again = one.changed, two.changed
        if not (once or again):
            return found
        read = one.read | two.read | (set() if mode == "eval" else self.run(rows, "eval").read)
        rewritten = {key[0] for key in once | again if key[0] in self._random}
        # A tensor that is only noted down, such as an activation, is no state.
        state = {key for key in again if key in read or not isinstance(two.after.get(key), Tensor)}
        state |= {key for key in once & read if _shape(first, key) == _shape(one.after, key)}
        if not state:  # What changes once is a cache, unless it shows in the outputs.
            fresh = _Subject(self._network, self._given)
            with seeded(1, device):
                outputs = fresh.run(rows, mode).outputs
            if not (self._network.template.generators or _same(outputs, two.outputs)):
                state = once
        names = {key[0] for key in state} - self._random
        carried = self._carried(names, {key[0] for key in once | again}, read, two.after)
        return replace(
            found, state=tuple(sorted(names)), carried=carried, rewritten=tuple(sorted(rewritten))
        )

    def run(self, x: Inputs, mode: Mode) -> Trial:
        held = self._held()
        read: set[Any] = set()
        before, written, calls = self._copied(held), set(), set()
        tensors = {key: value for key, value in held.items() if isinstance(value, Tensor)}
        by_id = {id(tensor): key for key, tensor in tensors.items()}
        by_memory = {memory_of(tensor): key for key, tensor in tensors.items() if memory_of(tensor)}

        def note(call: Call) -> Any:
            if _writes(call) and memory_of(call.args[0]) in by_memory:
                written.add(by_memory[memory_of(call.args[0])])
            result = call.run()
            calls.add(call.name)
            if not call.is_query(result):
                used = map(id, tensors_in((call.args, call.kwargs)))
                read.update(by_id[tensor] for tensor in used if tensor in by_id)
            return result

        x = map_inputs(Tensor.clone, x)
        with self._network.continuing(self._layers), Watcher(note):
            outputs = self._network(self._weights, x, mode)
        now = self._held()
        written |= {
            k for k, t in tensors.items() if now.get(k) is not t and k[0] not in self._random
        }
        after = self._copied(now)
        return Trial(outputs.detach(), after, _changed(before, after) | written, read, calls)

    def _carried(
        self, state: set[str], changed: set[str], read: set[Key], last: Snapshot
    ) -> dict[str, tuple[int, ...]]:
        """All numbers and small tensors of the layers with state, since some change only later."""
        owners = {name.rpartition(".")[0] for name in state}
        shapes: dict[str, tuple[int, ...]] = {}
        for (name, *within), value in last.items():
            if within or name in self._random or name.rpartition(".")[0] not in owners:
                continue
            if isinstance(value, int | float):
                shapes[name] = ()
            elif isinstance(value, Tensor):
                is_small = value.numel() <= _SMALL_STATE and name not in self._parameters
                if name in state or ((name,) in read if name in changed else is_small):
                    shapes[name] = tuple(value.shape)
        return shapes

    def _held(self) -> Snapshot:
        return {
            key: leaf
            for name, value in attributes_of(self._layers)
            if name not in self._ignored and not name.endswith(_TORCHS_OWN)
            for key, leaf in _leaves((name,), value)
            if key == (name,) or not any(leaf is weight for weight in self._weights.values())
        }

    def _copied(self, held: Snapshot) -> Snapshot:
        """Parameters are large, and the calls that write to them show."""
        return {
            key: value.detach().clone()
            if isinstance(value, Tensor) and key[0] not in self._parameters
            else value
            for key, value in held.items()
        }


def _writes(call: Call) -> bool:
    """Whether the call overwrites its first argument, or that tensor's `data`."""
    if not (call.args and isinstance(call.args[0], Tensor)) or call.name == "requires_grad_":
        return False
    if call.name == "__set__":
        return call.function.__self__.__name__ == "data"  # type: ignore[attr-defined]
    return call.name == "__setitem__" or (call.name.endswith("_") and not call.name.endswith("__"))


def _leaves(key: Key, value: Any) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, Tensor | int | float | str | None):
        yield key, value
    elif isinstance(value, np.ndarray | np.generic):
        yield key, hash(value.tobytes())
    elif isinstance(value, (nn.Module, type, *GENERATORS)) or len(key) > _DEPTH:
        return
    elif isinstance(value, Mapping | list | tuple | set | deque):
        yield (*key, len), len(value)
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        for place, part in parts if len(value) <= _MOST_ENTRIES else ():
            yield from _leaves((*key, place), part)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _leaves(key, dict(vars(value)))


def _changed(before: Snapshot, after: Snapshot) -> set[Key]:
    return {key for key in after if key not in before or not _same(before[key], after[key])}


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        is_alike = not isinstance(first, Tensor) and not isinstance(second, Tensor)
        return is_alike and repr(first) == repr(second)
    if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
        return False
    if first.layout != torch.strided:
        first, second = (each.to_sparse().coalesce().values() for each in (first, second))
    return torch.equal(first, second) or torch.equal(first.nan_to_num(), second.nan_to_num())


def _shape(snapshot: Snapshot, key: tuple[Any, ...]) -> Any:
    return getattr(snapshot.get(key), "shape", None)
