"""Record a function's kernels as a CUDA graph, unless it does what a graph cannot hold."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from bnnkit.gradients.declining import DeclinedError, first_line
from bnnkit.model.watcher import tensors_in
from bnnkit.torch_internals import CAN_WATCH_OPERATIONS, OperationWatcher, name_of

DEVICE_TYPES = ("cuda",)

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ONE_AT_A_TIME = threading.Lock()  # Torch allows one capture in a process.


class Capturer:
    """The graphs of one run. They share their memory, so copy a result before the next replay."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self._device = generator, generator.device
        self._stream, self._pool = torch.cuda.Stream(self._device), torch.cuda.graph_pool_handle()

    def rehearse(self, function: Callable[[], Tensor]) -> tuple[Tensor, str]:
        """Its result, and what in it rules a capture out. Libraries set up the stream meanwhile."""
        if not CAN_WATCH_OPERATIONS:
            return function(), "this torch does not show its operations"
        screen = _Screen()
        with self._on_own_stream(), screen:
            return function(), screen.obstacle

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A replay of `function`, which has been rehearsed. Its kernels do not run now."""
        generators = [self._generator]
        if self._device.type == "cuda":
            generators.append(torch.cuda.default_generators[self._device.index])
        states = [generator.clone_state() for generator in generators]
        try:
            with _ONE_AT_A_TIME, _without_collection(), self._on_own_stream():
                torch.cuda.empty_cache()  # A capture can neither use nor free what is cached.
                graph = torch.cuda.CUDAGraph()
                if torch.__version__ < "2.14":  # Later ones find it themselves, and would warn.
                    graph.register_generator_state(self._generator)
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                try:
                    result = function()
                finally:
                    graph.capture_end()
        except BaseException as error:
            # After a capture that failed to end, torch 2.11's generators refuse every draw.
            for generator, state in zip(generators, states, strict=True):
                generator.graphsafe_set_state(state)
            if not isinstance(error, Exception):
                raise
            raise DeclinedError(first_line(error.__context__ or error)) from error

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """CUDA does not capture the default stream."""
        callers = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(callers)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            callers.wait_stream(self._stream)


@contextmanager
def _without_collection() -> Iterator[None]:
    """To free an earlier run's graph in the middle of a capture would break that capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Screen(OperationWatcher):
    """Notes the first operation that needs the host, since a failed capture leaks its memory."""

    obstacle = ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.obstacle and _needs_host(func, tensors_in((args, kwargs)), tensors_in(result)):
            self.obstacle = f"{name_of(func)} needs the host"
        return result


def _needs_host(func: Any, given: list[Tensor], made: list[Tensor]) -> bool:
    name, on_host = name_of(func), {tensor.is_cpu for tensor in (*given, *made)}
    if False not in on_host:  # A graph would keep the one number that was drawn.
        return torch.Tag.nondeterministic_seeded in func.tags
    if name in ("copy_", "_to_copy"):
        return True in on_host
    if name in _INDEXING:
        return any(t.dtype == torch.bool or (t.is_cpu and t.ndim > 0) for t in given[1:])
    is_factorisation = "linalg" in name and name not in ("linalg_vector_norm", "linalg_cross")
    # lift_fresh is all that shows of torch.tensor(numbers, device=...).
    return is_factorisation or name == "lift_fresh" or not _READS_VALUES.isdisjoint(func.tags)
