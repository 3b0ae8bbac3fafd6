"""CUDA graphs for the simulated device. A replay repeats operations on the very same memory.

As on CUDA, no Python of the captured code runs again, a capture changes nothing, and it fails on
the default stream, on a wait, and (before torch 2.14) on a generator that was not registered.
Graphs of one pool share their memory, so a replay spoils whatever the others have allocated.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.devices.spies import tensors_in


@contextmanager
def simulated_graphs(operations):
    side_streams = []

    @contextmanager
    def stream(chosen):
        side_streams.append(chosen)
        try:
            yield
        finally:
            side_streams.pop()

    with (
        mock.patch("bnnkit.gradients.capture.DEVICE_TYPES", ("meta",)),
        mock.patch.multiple(
            torch.cuda,
            CUDAGraph=partial(_Graph, operations, side_streams),
            Stream=_Stream,
            current_stream=_Stream,
            stream=stream,
            graph_pool_handle=list,
        ),
    ):
        yield


class _Stream:
    def __init__(self, device):
        pass

    def wait_stream(self, other):
        """Each operation has ended by the time that it returns."""


class _Graph:
    def __init__(self, operations, side_streams):
        self._operations, self._side_streams = operations, side_streams
        self._generators = {}
        self._calls, self._memory, self._is_valid = [], {}, True
        self._needs_registering = torch.__version__ < "2.14"

    def register_generator_state(self, generator):
        assert self._needs_registering, "register_generator_state is deprecated"
        self._generators[generator._cdata] = generator

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if not self._side_streams:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        generators = [torch.default_generator, *self._generators.values()]
        self._states = [(generator, generator.get_state()) for generator in generators]
        self._operations.graph, self._pool = self, [] if pool is None else pool

    def recording(self, func):
        def run(*args, **kwargs):
            generator = kwargs.get("generator")
            if generator is not None and generator._cdata not in self._generators:
                if self._needs_registering:
                    raise RuntimeError("Attempt to increase offset for a generator not in capture.")
                self._generators[generator._cdata] = generator
                self._states.append((generator, generator.get_state()))
            for storage in (tensor.untyped_storage() for tensor in tensors_in(args, kwargs)):
                if storage._cdata not in self._memory:
                    self._memory[storage._cdata] = storage, storage.clone()
            result = func(*args, **kwargs)
            made = (tensor.untyped_storage() for tensor in tensors_in(result))
            self._pool += [storage for storage in made if storage._cdata not in self._memory]
            if torch.Tag.inplace_view not in func.tags:
                self._calls.append((partial(func, *args, **kwargs), tensors_in(result)))
            return result

        return run

    def invalidate(self):
        self._is_valid = False
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def capture_end(self):
        self._operations.graph = None
        with _disable_current_modes():
            for storage, before in self._memory.values():
                storage.copy_(before)
            self._spoil_pool()
        for generator, state in self._states:
            generator.set_state(state)
        if not self._is_valid:
            self._operations.stuck.update(self._generators)
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture"
            )

    def replay(self):
        with _disable_current_modes():
            self._spoil_pool()
            for call, results in self._calls:
                for old, new in zip(results, tensors_in(call()), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def _spoil_pool(self):
        for storage in self._pool:
            storage.fill_(255)  # NaN
