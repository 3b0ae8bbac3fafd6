"""Watchers of every tensor operation."""

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


class Spy(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or else it is imported, and slows every operation


class Allocations(Spy):
    """Collects the bytes of each new storage."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ != "set_":
            old = {t.untyped_storage().data_ptr() for t in tensors_in(args, kwargs)}
            storages = [t.untyped_storage() for t in tensors_in(result)]
            self.sizes += [s.nbytes() for s in storages if s.data_ptr() not in old]
        return result
