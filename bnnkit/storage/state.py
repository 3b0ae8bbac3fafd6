"""The state of a run, to and from the tensors and JSON values that a file can hold.

What changes during a run lives in dataclasses, whose field names are the stored keys. A field may
hold tensors, JSON values, other dataclasses, and lists and dicts of these. An object that is no
dataclass stands for its attribute `state`. The method `restored`, of either kind, rebuilds
whatever follows from the state.
"""

import dataclasses
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


def capture(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON. Its tensors are added to `tensors`, under names that start with `name`."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name, "on_cpu": value.is_cpu}
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "state"):
        return capture(value.state, name, tensors)
    if isinstance(value, dict):
        return {"parts": {key: capture(v, f"{name}/{key}", tensors) for key, v in value.items()}}
    if not isinstance(value, list | tuple | deque):
        return value
    # A record grows for as long as the run, and each tensor in a file has a price.
    if value and all(isinstance(v, Tensor) and v.shape == value[0].shape for v in value):
        return {"stacked": capture(torch.stack(list(value)), name, tensors)}
    return [capture(v, f"{name}/{place}", tensors) for place, v in enumerate(value)]


def decode(record: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    """What `capture` was given, as plain dicts, lists and new tensors."""
    match record:
        case {"tensor": name, "on_cpu": on_cpu}:
            return tensors[name].to("cpu" if on_cpu else device, copy=True)
        case {"parts": parts}:
            return {key: decode(part, tensors, device) for key, part in parts.items()}
        case {"stacked": part} | {"columns": part}:  # Version 1 has columns.
            return list(decode(part, tensors, device))
        case list():
            return [decode(part, tensors, device) for part in record]
    return record


def restore(current: Any, stored: Any) -> Any:
    """Fill `current` from what `decode` gave, in place, so that views of its tensors stay valid.

    A field that `stored` lacks keeps its value. A key that is no field raises `KeyError`.
    """
    if isinstance(current, Tensor) and isinstance(stored, Tensor):
        fits = (current.shape, current.dtype) == (stored.shape, stored.dtype)
        return current.copy_(stored) if fits else stored
    if isinstance(current, deque):
        return deque(stored, current.maxlen)
    if current is None or not isinstance(stored, dict):
        return stored
    if isinstance(current, dict):
        return {key: restore(current.get(key), part) for key, part in stored.items()}
    if dataclasses.is_dataclass(current):
        for name, part in stored.items():
            setattr(current, name, restore(vars(current)[name], part))
    else:
        current.state = restore(current.state, stored)
    if hasattr(current, "restored"):
        current.restored()
    return current


@contextmanager
def undone(generator: torch.Generator, **parts: Any) -> Iterator[None]:
    """Afterwards, `parts` and all randomness are as they were before."""
    parts["randomness"] = Randomness(generator)
    tensors: dict[str, Tensor] = {}
    before = decode(capture(parts, "state", tensors), tensors, generator.device)
    yield
    restore(parts, before)


class Randomness:
    """Our generator and the global ones, which dropout, datasets and augmentations draw from."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generators = [generator, torch.default_generator]
        if generator.device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[generator.device.index])
        version, words, spare = random.getstate()
        kind, keys, *rest = np.random.get_state()
        self.state: dict[str, Any] = {
            "torch": [each.get_state() for each in self._generators],
            "python": [version, torch.from_numpy(np.array(words, dtype=np.int64)), spare],
            "numpy": [kind, torch.from_numpy(np.array(keys, dtype=np.int64)), *rest],
        }

    def restored(self) -> None:
        for generator, state in zip(self._generators, self.state["torch"], strict=True):
            generator.set_state(state.clone())  # It cannot read a view.
        version, words, spare = self.state["python"]
        random.setstate((version, tuple(words.tolist()), spare))
        kind, keys, *rest = self.state["numpy"]
        np.random.set_state((kind, keys.tolist(), *rest))
