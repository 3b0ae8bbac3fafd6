"""A digest of any Python value that is the same in every process.

A pickle will not do: its bytes hold addresses and line numbers, and it names an imported class
without its code.
"""

import copyreg
import hashlib
import io
import logging
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from bnnkit.storage import code

_MOST_DENSE = 2**26  # entries of a sparse tensor that is hashed as a dense one
_ATOMS = (type(None), bool, int, float, complex, str, range, type(...), torch.dtype, torch.device)
# They have no bearing on a result, or none beyond the class that holds them.
_KNOWN_BY_TYPE = (
    *(io.IOBase, logging.Logger, type(threading.Lock()), type(threading.RLock())),
    *(types.MemberDescriptorType, types.GetSetDescriptorType),
)


class Fingerprints:
    """Call it with a value for the digest.

    Attributes:
        modules: The user's own modules, whose code it has met.
        opaque: The types of values that it could not look into.
    """

    def __init__(self) -> None:
        self.modules: set[types.ModuleType] = set()
        self.opaque: set[str] = set()

    def __call__(self, value: Any, *, blank: tuple[Tensor, ...] = ()) -> str:
        """The tensors in `blank` count by their shapes alone."""
        digest, blanks = hashlib.sha256(), set(map(id, blank))
        seen: dict[int, tuple[int, Any]] = {}  # Holding each value keeps its id from being reused.
        waiting = [value]
        while waiting:
            item = waiting.pop()
            if type(item) in _ATOMS:
                text = repr(item)
            elif id(item) in seen:
                text = f"see {seen[id(item)][0]}"
            else:
                if not isinstance(item, tuple | frozenset | bytes | types.CodeType | np.generic):
                    seen[id(item)] = len(seen), item  # Python shares those as it pleases.
                kind, *parts = _shape(item) if id(item) in blanks else self._parts(item)
                waiting += reversed(parts)
                text = f"{kind} of {len(parts)}"
            digest.update(text.encode(errors="backslashreplace") + b"\0")
        return digest.hexdigest()[:32]

    def _parts(self, value: Any) -> list[Any]:
        """The kind of a value, then the values that make it up."""
        if isinstance(value, types.ModuleType | types.FunctionType | type):
            return self._code(value)
        if type(value) in (tuple, list):
            return [type(value).__name__, *value]
        if type(value) in (dict, types.MappingProxyType):
            return ["dict", *value.items()]
        if type(value) in (set, frozenset):
            return ["set", *sorted(map(self, value))]
        if isinstance(value, bytes | bytearray):
            return ["bytes", hashlib.sha256(value).hexdigest()]
        return _array(value) or _wrapper(value) or self._object(value)

    def _code(self, value: Any) -> list[Any]:
        if (name := code.installed_name(value)) is not None:
            return [name]
        is_module = isinstance(value, types.ModuleType)
        module = sys.modules.get(value.__name__ if is_module else value.__module__)
        if module is not None and not code.is_installed(module):
            self.modules.add(module)
        if is_module:
            return ["module", value.__name__, code.source_of(value)]
        if isinstance(value, type):
            return ["class", *code.class_parts(value)]
        return ["function", *code.function_parts(value)]

    def _object(self, value: Any) -> list[Any]:
        if isinstance(value, nn.Module):
            return ["layer", type(value), dict(_layer_state(value))]
        if isinstance(value, _KNOWN_BY_TYPE):
            return ["handle"]
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            recipe: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # Whatever a foreign type raises, it means that pickle cannot see in.
            self.opaque.add(type(value).__name__)
            return ["opaque", type(value).__name__]
        if isinstance(recipe, str):  # a global, such as a built-in or a cached function
            home = getattr(value, "__module__", None)
            return ["global", recipe, home, getattr(value, "__wrapped__", None)]
        if (unused := code.unused_options(value)) and isinstance(state := recipe[2], dict):
            recipe = (*recipe[:2], {k: state[k] for k in state if k not in unused}, *recipe[3:])
        return ["object", *(list(p) if isinstance(p, Iterator) else p for p in recipe)]


def checksum(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(as_bytes(tensor))
    return digest.hexdigest()[:12]


def as_bytes(tensor: Tensor) -> memoryview:
    if tensor.layout != torch.strided and tensor.numel() > _MOST_DENSE:
        entries = tensor.detach().to_sparse_coo().coalesce()
        return memoryview(b"".join(map(as_bytes, (entries.indices(), entries.values()))))
    flat = tensor.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def _shape(tensor: Tensor) -> list[Any]:
    return ["tensor", tensor.dtype, tuple(tensor.shape), tensor.requires_grad]


def _array(value: Any) -> list[Any] | None:
    if isinstance(value, Tensor):
        return [*_shape(value), checksum([value])]
    if isinstance(value, np.ndarray | np.generic):
        content = value.tolist() if value.dtype.hasobject else value.tobytes()
        return ["array", str(value.dtype), value.shape, content]
    if isinstance(value, pd.DataFrame):
        return ["frame", *(column for _, column in value.items())]
    if isinstance(value, pd.Series):
        is_categorical = isinstance(value.dtype, pd.CategoricalDtype)
        categories = value.cat.categories.tolist() if is_categorical else None
        return ["series", value.name, value.to_numpy(), categories]
    if isinstance(value, torch.Generator):
        return ["generator", value.get_state()]
    return None


def _wrapper(value: Any) -> list[Any] | None:
    """Holders of code that pickle refuses, or knows by name alone."""
    if isinstance(value, types.CodeType):
        return ["code", *code.code_parts(value)]
    if isinstance(value, partial):
        return ["partial", value.func, value.args, dict(sorted(value.keywords.items()))]
    if isinstance(value, types.MethodType):
        return ["method", value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [type(value).__name__, value.__func__]
    if isinstance(value, property):
        return ["property", value.fget, value.fset]
    if isinstance(value, cached_property):
        return ["property", value.func]
    if isinstance(value, weakref.ref):
        return ["reference", value()]
    return None


def _layer_state(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, value in sorted(vars(layer).items()):
        if name.startswith("_") and "_hooks" in name and isinstance(value, Mapping):
            yield name, list(value.values())  # The keys count all hooks of the process.
        elif name != "training":  # Each method sets the mode that it needs.
            yield name, value
