"""The state of a run, to and from the tensors and JSON values that a file can hold.

A class names the attributes that change during a run in `SAVED`. They may hold tensors, JSON
values, other such objects, and lists, tuples and dicts of these. Its method `restored`, if it has
one, rebuilds what follows from them.
"""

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
    if hasattr(value, "SAVED"):
        value = {attribute: getattr(value, attribute) for attribute in value.SAVED}
    if isinstance(value, dict):
        return {"parts": {key: capture(v, f"{name}/{key}", tensors) for key, v in value.items()}}
    if not isinstance(value, list | tuple | deque):
        return value
    # A record grows for as long as the run, and each tensor in a file has a price.
    if value and all(isinstance(v, Tensor) and v.shape == value[0].shape for v in value):
        return {"stacked": capture(torch.stack(list(value)), name, tensors)}
    if value and all(isinstance(v, tuple) for v in value):
        return {"columns": capture([list(c) for c in zip(*value, strict=True)], name, tensors)}
    return [capture(v, f"{name}/{place}", tensors) for place, v in enumerate(value)]


def restore(current: Any, record: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    """The inverse of `capture`. `current` is filled in place, so that its views stay valid."""

    def restored(old: Any, part: Any) -> Any:
        return restore(old, part, tensors, device)

    match record:
        case {"tensor": name, "on_cpu": on_cpu}:
            stored = tensors[name]
            if isinstance(current, Tensor) and (current.shape, current.dtype) == (
                stored.shape,
                stored.dtype,
            ):
                return current.copy_(stored)
            return stored.to("cpu" if on_cpu else device, copy=True)
        case {"parts": parts} if hasattr(current, "SAVED"):
            for name in current.SAVED:
                setattr(current, name, restored(getattr(current, name), parts[name]))
            if hasattr(current, "restored"):
                current.restored()
            return current
        case {"parts": parts}:
            return {key: restored((current or {}).get(key), part) for key, part in parts.items()}
        case {"stacked": part}:
            items = list(restored(None, part))
        case {"columns": part}:
            items = list(zip(*restored(None, part), strict=True))
        case list():
            items = [restored(None, part) for part in record]
        case _:
            return record
    return deque(items, current.maxlen) if isinstance(current, deque) else items


@contextmanager
def undone(generator: torch.Generator, **parts: Any) -> Iterator[None]:
    """Afterwards, `parts` and all randomness are as they were before."""
    parts["randomness"] = Randomness(generator)
    tensors: dict[str, Tensor] = {}
    record = capture(parts, "state", tensors)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    yield
    restore(parts, record, tensors, generator.device)


class Randomness:
    """Our generator and the global ones, which dropout, datasets and augmentations draw from."""

    SAVED = ("_torch", "_python", "_numpy")

    def __init__(self, generator: torch.Generator) -> None:
        self._generators = [generator, torch.default_generator]
        if generator.device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[generator.device.index])
        self._torch = [each.get_state() for each in self._generators]
        version, words, spare = random.getstate()
        self._python: list[Any] = [
            version,
            torch.from_numpy(np.array(words, dtype=np.int64)),
            spare,
        ]
        kind, keys, *rest = np.random.get_state()
        self._numpy: list[Any] = [kind, torch.from_numpy(np.array(keys, dtype=np.int64)), *rest]

    def restored(self) -> None:
        for generator, state in zip(self._generators, self._torch, strict=True):
            generator.set_state(state.clone())  # It cannot read a view.
        version, words, spare = self._python
        random.setstate((version, tuple(words.tolist()), spare))
        kind, keys, *rest = self._numpy
        np.random.set_state((kind, keys.tolist(), *rest))
