"""Run a function once, and write down the tensor operations that reach the kernels.

`make_fx` does the same, but takes seconds to import and milliseconds an operation.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from bnnkit.gradients.declining import DeclinedError, UntraceableError, unless_unsupported
from bnnkit.model.watcher import Call, Watcher, host_randomness, tensors_in
from bnnkit.runtime import generator_states
from bnnkit.torch_internals import (
    CAN_WATCH_OPERATIONS,
    OperationWatcher,
    memory_of,
    name_of,
    written_arguments,
)

# The rates of one core of an ordinary server. They need only be right within a factor of 3.
_SECONDS_PER_CALL = 4e-6
_PRODUCTS_PER_SECOND = 3e10
_BYTES_PER_SECOND = 4e9
_WORTH_A_WORKER = 1e-3  # seconds for a task
_WORTH_THREADS = 5e-4  # for an operation: each waits for its slowest thread, which may be shut out
_WORK_PER_OVERHEAD = 4  # workers take turns at the overhead, which holds Python's lock
_CACHE_BYTES = 2**23  # for the largest image of a piece
_FEWEST_ROWS = 8
_SHORTEST_PIECE = 4e-3  # seconds
_BYTES_PER_WEIGHT_BYTE = 4  # Each piece makes a whole gradient, which must stay a small part.
_MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
aten = torch.ops.aten

_READS_VALUES = "Python reads a tensor's value, as in a branch"


@dataclass
class Cost:
    """Estimated and never timed, so that a seeded run takes the same path under any load."""

    operations: int = 0
    products: int = 0  # multiplications in matrix products and convolutions
    bytes: int = 0  # of all results
    largest_image: int = 0  # bytes of the largest result of a convolution

    def count(self, operation: Any, sources: list[Tensor], results: list[Tensor]) -> None:
        """Add one operation. `results` are the tensors that it allocated."""
        self.operations += 1
        self.bytes += sum(result.nbytes for result in results)
        name = name_of(operation)
        if results and name in _MATRIX_PRODUCTS:
            self.products += results[0].numel() * sources[-1].shape[-2]
        elif results and name == "convolution":
            self.products += results[0].numel() * sources[1].shape[1:].numel()
            self.largest_image = max(self.largest_image, results[0].nbytes)
        elif name == "convolution_backward":
            passes = sum(result.ndim > 1 for result in results)
            self.products += passes * sources[0].numel() * sources[2].shape[1:].numel()

    @property
    def work(self) -> float:
        """Seconds spent inside the operations."""
        return self.bytes / _BYTES_PER_SECOND + self.products / _PRODUCTS_PER_SECOND

    @property
    def suits_threads(self) -> bool:
        """Whether the operations are long enough for torch's own threads."""
        return self.work > _WORTH_THREADS * self.operations

    @property
    def shortest_task(self) -> float:
        """The least work that is worth a worker."""
        return max(_WORTH_A_WORKER, _WORK_PER_OVERHEAD * self.operations * _SECONDS_PER_CALL)

    def pieces(self, rows: int, weight_bytes: int, idle_cores: float) -> int:
        """How many pieces of a batch pay: they fit the cache, and can go to different cores."""
        wanted = max(math.ceil(self.largest_image / _CACHE_BYTES), math.ceil(idle_cores))
        most = min(
            rows // _FEWEST_ROWS,
            int(self.work / _SHORTEST_PIECE),
            self.bytes // (_BYTES_PER_WEIGHT_BYTE * weight_bytes),
        )
        return max(1, min(wanted, most))


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


@dataclass
class Recording:
    """Each node's `meta` has "owner", the node that made its memory, and a tensor's "geometry"."""

    graph: fx.Graph
    arguments: list[fx.Node]
    constants: dict[fx.Node, Tensor]  # what the function holds, such as fixed weights
    overwritten: set[fx.Node]  # owners
    cost: Cost
    is_random: bool = False


def record(
    function: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor], most_operations: float
) -> Recording:
    """Record `function(*arguments)`, or refuse if another call might run other operations."""
    if not CAN_WATCH_OPERATIONS:
        raise UntraceableError("this torch does not show its operations")
    recorder, before = _Recorder(arguments, most_operations), host_randomness()
    with unless_unsupported(), Watcher(_refuse_reading), recorder:
        results = function(*arguments)
    if host_randomness() != before:
        raise UntraceableError("the net draws random numbers outside torch")
    recording = recorder.recording
    recording.graph.output([recorder.node_of(result) for result in results])
    return recording


def draws_randomly(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _refuse_reading(call: Call) -> Any:
    """These methods read values without passing the dispatcher."""
    if call.name in ("tolist", "numpy", "__array__", "__dlpack__"):
        raise UntraceableError(_READS_VALUES)
    return call.run()


class _Recorder(OperationWatcher):
    def __init__(self, arguments: Sequence[Tensor], most_operations: float) -> None:
        super().__init__()
        self._most_operations = most_operations
        self.recording = Recording(fx.Graph(), [], {}, set(), Cost())
        self._nodes = WeakIdKeyDictionary()
        self._varying: set[fx.Node] = set()
        self._device = arguments[0].device
        self._random_state = generator_states(self._device)[2]
        self.recording.arguments = [self._placeholder(tensor) for tensor in arguments]
        self._varying.update(self.recording.arguments)

    def node_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            self.recording.constants[self._placeholder(value)] = value
        return self._nodes[value]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = self.recording, kwargs or {}
        if recording.cost.operations > self._most_operations:
            raise DeclinedError("tracing so many operations would not repay")
        if name_of(func) == "_cudnn_rnn_flatten_weight":  # A replay's weights would go stale.
            raise UntraceableError("cuDNN moves the weights of recurrent layers")
        if kwargs.get("generator") is not None:
            raise UntraceableError("the net has a random generator of its own")
        sources = tensors_in((args, kwargs))
        nodes: Any = fx.node.map_aggregate((args, kwargs), self.node_of)
        owners = {_memory(tensor): self._nodes[tensor].meta["owner"] for tensor in sources}
        varies = any(self._nodes[tensor] in self._varying for tensor in sources)
        varies = varies or not self._varying.isdisjoint(owners.values())
        if func is aten.lift_fresh.default:  # from torch.tensor(), and it may be overwritten
            func = aten.clone.default
        if torch.Tag.nondeterministic_seeded in func.tags and self._has_moved():
            raise UntraceableError("the net resets torch's generator, as checkpoint does")
        result = func(*args, **kwargs)
        if varies and _depends_on_values(func, sources, result):
            raise UntraceableError(_READS_VALUES)
        if not (made := tensors_in(result)) and not _written(func, args, kwargs):
            return result
        if torch.Tag.inplace_view in func.tags:
            func = _out_of_place(func)
        node = recording.graph.call_function(func, *nodes)
        written = {self._nodes[t].meta["owner"] for t in _written(func, args, kwargs)}
        recording.overwritten |= written
        recording.is_random |= self._has_drawn(node, made)
        recording.cost.count(func, sources, [t for t in made if _memory(t) not in owners])
        varies = varies or draws_randomly(node)
        if varies:
            self._varying |= written
        self._bind(result, node, owners, varies)
        return result

    def _placeholder(self, tensor: Tensor) -> fx.Node:
        node = self.recording.graph.placeholder(f"given{len(self.recording.graph.nodes)}")
        self._bind(tensor, node, {}, varies=False)
        return node

    def _bind(self, value: Any, node: fx.Node, owners: dict[int, fx.Node], varies: bool) -> None:
        if varies:
            self._varying.add(node)
        if isinstance(value, Tensor):
            self._nodes[value] = node
            node.meta["owner"] = owners.get(_memory(value), node)
            offset = int(value.storage_offset())
            node.meta["geometry"] = Geometry(
                tuple(value.shape), value.stride(), offset, value.dtype
            )
        elif isinstance(value, list | tuple):
            for index, part in enumerate(value):
                if part is not None:
                    item = self.recording.graph.call_function(operator.getitem, (node, index))
                    self._bind(part, item, owners, varies)

    def _has_drawn(self, node: fx.Node, made: list[Tensor]) -> bool:
        """Attention kernels count as random even without dropout, so the generator is asked."""
        if not draws_randomly(node):
            return False
        return self._has_moved() or not all(tensor.is_cpu for tensor in made)

    def _has_moved(self) -> bool:
        """Whether the generator's state has changed since the last look."""
        before, self._random_state = self._random_state, generator_states(self._device)[2]
        return before != self._random_state


def _memory(tensor: Tensor) -> int:
    if not (memory := memory_of(tensor)):
        raise UntraceableError("it has sparse tensors, or others with no plain memory")
    return memory


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if (slots := written_arguments(func)) is None:
        raise UntraceableError("this torch does not say what an operation writes to")
    given = [args[at] if at < len(args) else kwargs.get(name) for at, name in slots.items()]
    return tensors_in(given) if given else []


def _depends_on_values(func: Any, sources: list[Tensor], result: Any) -> bool:
    """Whether Python gets to see something of the values, be it only a size."""
    if func is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in sources[1:])
    if func is aten.is_same_size.default:
        return False
    return (
        isinstance(result, bool | int | float | complex)
        or torch.Tag.dynamic_output_shape in func.tags
        or name_of(func) == "_pack_padded_sequence"
    )


def _out_of_place(func: Any) -> Any:
    """So that a node keeps its geometry: `squeeze` for `squeeze_`."""
    overload = "int" if func is aten.transpose_.default else func.__name__.partition(".")[2]
    twin = getattr(getattr(aten, name_of(func)[:-1], None), overload, None)
    if twin is None or not twin.is_view:
        raise UntraceableError(f"the net calls {name_of(func)}")
    return twin
