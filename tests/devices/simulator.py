"""A stand-in for a GPU, which computes on the CPU and keeps CUDA's rules about devices.

Its tensors are meta tensors, and each of their storages carries a CPU twin with the values. Like
CUDA, it refuses to mix devices, to use a generator of the other device, `.numpy()`, and to
differentiate a recurrent layer in eval mode. An index out of range ends all use of it. It lists
the operations for which the host would have to wait, and it is the GPU that a method finds.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_map_only

from tests.devices.simulated_graphs import simulated_graphs
from tests.devices.spies import Spy, tensors_in

DEVICE, CPU = torch.device("meta"), torch.device("cpu")

_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_LOOKUPS = ("index", "embedding", "gather", "scatter", "take", "nll_loss")
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CpuGenerator, _cpu_tensor = torch.Generator, torch.tensor
_torchs_assert_close = torch.testing.assert_close


@contextmanager
def simulated_device(has_float64=True):
    """Yields the list of waits, which grows as the block runs. Apple's MPS lacks float64."""
    operations = _Operations(has_float64)
    with (
        mock.patch.object(torch, "Generator", _generator_class(operations)),
        mock.patch.object(torch, "tensor", _with_values(torch.tensor, operations.wait)),
        mock.patch.object(torch, "as_tensor", _with_values(torch.as_tensor, operations.wait)),
        mock.patch.object(Tensor, "new_tensor", _with_values(Tensor.new_tensor, operations.wait)),
        mock.patch.object(torch.testing, "assert_close", _assert_close),
        # As on a move to CUDA, tied parameters stay one object.
        mock.patch.object(torch.__future__, "_swap_module_params_on_conversion", True),
        mock.patch("bnnkit.runtime.gpu", return_value=DEVICE if has_float64 else None),
        nn.modules.module.register_module_forward_hook(_as_cudnn),
        simulated_graphs(operations),
        operations,
    ):
        yield operations.waits


def _assert_close(actual, expected, **options):
    """torch compares all but the values of meta tensors, and so passes any."""
    _torchs_assert_close(actual, expected, **options)
    _torchs_assert_close(*tree_map_only(Tensor, Tensor.cpu, (actual, expected)), **options)


def _as_cudnn(layer, args, result):
    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    if isinstance(layer, nn.RNNBase) and torch.backends.cudnn.enabled and not layer.training:
        for tensor in tensors_in(result):
            if tensor.is_meta and tensor.requires_grad:
                tensor.register_hook(refuse)


def _generator_class(operations):
    on_device = operations.generators

    class DeviceGenerator(_CpuGenerator):
        device = DEVICE

        def graphsafe_set_state(self, other):
            operations.stuck.discard(self._cdata)
            self.set_state(other.get_state())

    class Generator(_CpuGenerator):
        def __new__(cls, device=CPU):
            if torch.device(device) == CPU:
                return _CpuGenerator()
            generator = DeviceGenerator()
            on_device[generator._cdata] = generator  # Operations see it as a plain generator.
            return generator

    return Generator


def _with_values(make, wait):
    """torch drops the values of a meta tensor that is made from Python's or NumPy's numbers."""

    def patched(*args, **kwargs):
        result = make(*args, **kwargs)
        if result.is_meta and not isinstance(args[-1], Tensor):
            values = _cpu_tensor(args[-1], dtype=result.dtype).contiguous()
            result.untyped_storage().twin = values.untyped_storage()
            wait(make.__name__)
        return result

    return patched


class _Operations(Spy):
    def __init__(self, has_float64):
        super().__init__()
        self.waits, self.generators = [], {}
        self.graph = None  # while one is being captured
        self.stuck = set()  # the generators of a capture that failed
        self._has_float64, self._has_asserted = has_float64, False

    def wait(self, name):
        if self.graph is not None:
            self.graph.invalidate()
        self.waits.append(name)

    def _compute(self, func, name, args, kwargs):
        generator = kwargs.get("generator")
        if generator is not None and generator._cdata in self.stuck:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        try:
            if not self._has_asserted:
                run = func if self.graph is None else self.graph.recording(func)
                return run(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            is_outside = "out of" in str(error) or "valid range" in str(error)
            if not (is_outside and any(word in name for word in _LOOKUPS)):
                raise
        self._has_asserted = True
        raise RuntimeError("CUDA error: device-side assert triggered")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        given = tensors_in(args, kwargs)
        reads_device = any(t.is_meta for t in given)
        target = kwargs.get("device") or (DEVICE if reads_device else CPU)
        _check_devices(name, args, kwargs, given)
        generator = kwargs.get("generator")
        if generator is not None and (generator._cdata in self.generators) != (target == DEVICE):
            raise RuntimeError(f"{name} on {target} got a generator of the other device")
        if (target == CPU and not reads_device) or func.is_view:
            return func(*args, **kwargs)
        dtypes = {kwargs.get("dtype"), *(t.dtype for t in given if "dtype" not in kwargs)}
        if target == DEVICE and torch.float64 in dtypes and not self._has_float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        is_queued = name == "copy_" and args[0].is_meta and args[2:] == (True,)  # non_blocking
        if _makes_host_wait(func, name, given, target) and (
            not is_queued or self.graph is not None
        ):
            self.wait(name)
        if get_proxy_mode() is not None:  # A trace needs only shapes.
            return func(*args, **kwargs)
        twins = {id(t): _twin(t) for t in given}
        args, kwargs = map_aggregate((args, kwargs), lambda value: twins.get(id(value), value))
        kwargs = dict(kwargs) | ({"device": CPU} if "device" in kwargs else {})
        result = self._compute(func, name, args, kwargs)
        originals = {id(twins[id(t)]): t for t in given}

        def back(twin):
            if isinstance(twin, list | tuple):
                return type(twin)(map(back, twin))
            if not isinstance(twin, Tensor):
                return twin
            original = originals.get(id(twin))
            if original is None:
                return twin if target == CPU else _on_device(twin)
            if original.is_meta and (original.shape, original.stride()) != _form(twin):
                original.set_(_on_device(twin))
            return original

        return back(result)


def _check_devices(name, args, kwargs, given):
    if name in _COPIES or name.startswith("new_") or not any(t.is_meta for t in given):
        return
    if name in _INDEXING and args[0].is_meta:
        given = tensors_in(args[0], args[2:])  # The indices may be on the CPU.
    written = given[0] if name.endswith("_") else kwargs.get("out")
    if any(not t.is_meta and (t.ndim > 0 or t is written) for t in given):
        raise RuntimeError(f"{name} got tensors on two devices")


def _makes_host_wait(func, name, given, target):
    if name in _COPIES:
        return len({target, *(t.device for t in given)}) > 1
    if name in _INDEXING:
        return any(t.dtype == torch.bool or (t.ndim > 0 and not t.is_meta) for t in given[1:])
    return name == "_linalg_check_errors" or not _READS_VALUES.isdisjoint(func.tags)


def _form(tensor):
    return tensor.shape, tensor.stride()


def _twin(tensor):
    if not tensor.is_meta:
        return tensor
    storage = tensor.untyped_storage()
    if not hasattr(storage, "twin"):
        storage.twin = torch.UntypedStorage(storage.nbytes()).fill_(255)  # NaN
    twin = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return twin.set_(storage.twin, tensor.storage_offset(), *_form(tensor))


def _on_device(twin):
    storage = torch.UntypedStorage(twin.untyped_storage().nbytes(), device=DEVICE)
    storage.twin = twin.untyped_storage()
    tensor = torch.empty(0, dtype=twin.dtype, device=DEVICE)
    return tensor.set_(storage, twin.storage_offset(), *_form(twin))
