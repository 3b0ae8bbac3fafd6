"""Watchers of every tensor operation."""

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Allocations(TorchDispatchMode):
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
