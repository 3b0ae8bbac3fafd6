"""Turn a recording into a plain function that needs neither autograd nor vmap."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from bnnkit.gradients.declining import UntraceableError
from bnnkit.gradients.traced.recorder import draws_randomly, record
from bnnkit.gradients.traced.rewrites import pool_before_relu, reuse_memory
from bnnkit.torch_internals import name_of

aten = torch.ops.aten

Replay = Callable[..., Sequence[Tensor]]


class Trace:
    """`function(*buffers, *inputs)` for tensors of these very shapes and strides.

    `buffers` are only ever updated in place, so their views are taken once, as is all that
    follows from constants alone. A replay changes neither the buffers nor the inputs.
    """

    def __init__(
        self,
        function: Replay,
        buffers: Sequence[Tensor],
        inputs: Sequence[Tensor],
        most_operations: float,
    ) -> None:
        recording = record(
            function, [*buffers, *(tensor.clone() for tensor in inputs)], most_operations
        )
        self.cost, self.is_random = recording.cost, recording.is_random
        self.kernels: tuple[str, ...] = ()  # those of ours that it calls
        self._buffers = recording.arguments[: len(buffers)]
        self._constants = {node: value.detach() for node, value in recording.constants.items()}
        if not recording.overwritten.isdisjoint([*recording.arguments, *self._constants]):
            raise UntraceableError("the net changes its own weights or buffers")
        _drop_copies(recording.graph, recording.overwritten)
        recording.graph.eliminate_dead_code()
        pool_before_relu(recording.graph, recording.overwritten)
        self._once = self._hoistable(recording.graph, recording.overwritten)
        reuse_memory(recording.graph, self._once)
        self._held = [n for n in self._once if any(user not in self._once for user in n.users)]
        self._held = [n for n in self._held if "geometry" in n.meta]
        self._graph = self._remainder(recording.graph, recording.arguments)
        _merge_views(self._graph)
        self._graph.eliminate_dead_code()
        _call_directly(self._graph)
        self._forward = _as_function(self._graph)

    def rewritten(self, rewrites: Mapping[str, Callable[[fx.Graph], bool]]) -> "Trace":
        """A twin that runs what `rewrites` make of the operations. Each says if it changed any."""
        twin, graph = copy.copy(self), copy.deepcopy(self._graph)
        twin.kernels = tuple(name for name, rewrite in rewrites.items() if rewrite(graph))
        twin._graph, twin._forward = graph, _as_function(graph)
        return twin

    def bind(self, buffers: Sequence[Tensor]) -> Replay:
        """A function of the inputs. Any number of threads may call it at once."""
        known: dict[fx.Node, Any] = dict(zip(self._buffers, buffers, strict=True)) | self._constants
        for node in self._once:
            if node not in known:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
                known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return functools.partial(self._forward, None, *(known[node] for node in self._held))

    def _hoistable(self, graph: fx.Graph, overwritten: set[fx.Node]) -> dict[fx.Node, None]:
        """The nodes that need computing only once, in order."""
        once = dict.fromkeys([*self._buffers, *self._constants])
        fixed = set(self._constants)
        for node in graph.nodes:
            if node.op != "call_function" or any(n not in once for n in node.all_input_nodes):
                continue
            parts = [node] if "geometry" in node.meta else list(node.users)
            owners = {part.meta.get("owner") for part in parts}
            if draws_randomly(node) or not parts or not overwritten.isdisjoint(owners):
                continue
            if fixed.issuperset(node.all_input_nodes):
                fixed.add(node)
                once[node] = None
            elif owners.issubset(self._buffers):
                once[node] = None
        return once

    def _remainder(self, whole: fx.Graph, arguments: list[fx.Node]) -> fx.Graph:
        """The other nodes, as a function of those that are held and of the inputs."""
        graph, twins = fx.Graph(), {}
        for index, node in enumerate([*self._held, *arguments[len(self._buffers) :]]):
            twins[node] = graph.placeholder(f"given{index}")
            twins[node].meta = dict(node.meta)
        for node in whole.nodes:
            if node.op != "placeholder" and node not in self._once:
                twins[node] = graph.node_copy(node, twins.__getitem__)
        return graph


def _as_function(graph: fx.Graph) -> Replay:
    code = graph.python_code("self")
    scope = dict(code.globals)
    exec(code.src, scope)  # as GraphModule does, which also keeps each source for ever
    return scope["forward"]


def _drop_copies(graph: fx.Graph, overwritten: set[fx.Node]) -> None:
    """Those where nothing writes to either side."""
    sources: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node.meta.get("owner") in sources:
            node.meta["owner"] = sources[node.meta["owner"]]
        elif node.target is aten.clone.default:
            source = node.all_input_nodes[0]
            is_same = source.meta["geometry"] == node.meta["geometry"]
            if is_same and overwritten.isdisjoint([node, source.meta["owner"]]):
                node.replace_all_uses_with(source)
                sources[node] = source.meta["owner"]


def _merge_views(graph: fx.Graph) -> None:
    """Replace each series of views by one call, or by none if it ends where it began."""
    origins: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function" or "geometry" not in node.meta:
            continue
        if name_of(node.target) not in _VIEWS:
            continue
        source = node.all_input_nodes[0]
        origin = origins.get(source, source)
        old, new = origin.meta["geometry"], node.meta["geometry"]
        if new == old:
            node.replace_all_uses_with(origin)
        elif (new.offset, new.dtype) == (old.offset, old.dtype):
            origins[node] = origin
            node.target = aten.as_strided.default
            node.args, node.kwargs = (origin, new.shape, new.strides), {}


def _call_directly(graph: fx.Graph) -> None:
    """Torch's own Python functions are dispatched about twice as fast as `torch.ops`.

    Dead code must not be removed after this: fx takes every method for pure, even `mul_`.
    """
    for node in graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        name = name_of(node.target)
        if name in _METHODS and isinstance(node.args[0], fx.Node):
            node.op, node.target = "call_method", name
        elif name in _FUNCTIONS and hasattr(torch, name):
            node.target = getattr(torch, name)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VIEWS = _names(
    "view _unsafe_view t transpose permute expand squeeze unsqueeze detach alias select slice"
)
_METHODS = _names(
    "add sub mul div neg exp log tanh relu sigmoid pow sqrt rsqrt sum mean bmm mm addmm gather "
    "add_ mul_ div_ relu_ tanh_ sigmoid_ scatter_add clone select as_strided"
)
_FUNCTIONS = _names(
    "cat stack _softmax _log_softmax native_layer_norm native_batch_norm convolution"
)
