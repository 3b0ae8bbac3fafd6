"""Record a function's tensor operations once, then replay them without autograd or vmap."""

import operator
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, fx


class UntraceableError(Exception):
    """A replay would not do what the function does."""


def trace(
    function: Callable[..., Any], buffers: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Callable[..., Any]:
    """`function(*buffers, *inputs)` as a function of `inputs` of these very shapes.

    `buffers` are tensors that are only ever updated in place, so views of them are taken once.
    """
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    before = _host_randomness()
    graph = make_fx(function)(*buffers, *inputs)  # raises where Python reads a tensor's value
    if _host_randomness() != before:
        raise UntraceableError("the net draws random numbers outside torch")
    graph.graph.eliminate_dead_code()
    _hoist_views(graph, buffers)
    _call_operators_directly(graph)
    graph.recompile()
    return graph.forward


def _host_randomness() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest


def _hoist_views(module: fx.GraphModule, buffers: Sequence[Tensor]) -> None:
    """Make the buffers, and every view of them, constants of the graph."""
    graph = module.graph
    known: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), buffers, strict=False))
    for node in graph.nodes:
        is_view = node.target is operator.getitem or getattr(node.target, "is_view", False)
        if is_view and all(source in known for source in node.all_input_nodes):
            args: Any = fx.node.map_arg(node.args, known.__getitem__)
            known[node] = node.target(*args, **node.kwargs)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node, value in known.items():
        if any(user not in known for user in node.users):
            setattr(module, f"view_{node.name}", value)
            with graph.inserting_before(first):
                constant = graph.create_node("get_attr", f"view_{node.name}")
            node.replace_all_uses_with(constant, lambda user: user not in known)
    for node in reversed(known):
        graph.erase_node(node)


def _call_operators_directly(module: fx.GraphModule) -> None:
    """Tensor methods are dispatched about twice as fast as the `torch.ops` that tracing records."""
    for node in module.graph.nodes:
        name = getattr(node.target, "_opname", None)
        if node.op == "call_function" and name in _METHODS and isinstance(node.args[0], fx.Node):
            node.op, node.target = "call_method", _METHODS[name]


_SAME_NAME = "add sub mul div neg exp log tanh relu sigmoid bmm mm view expand transpose t"
_METHODS = {name: name for name in _SAME_NAME.split()} | {
    "_unsafe_view": "view",
    "unsqueeze": "unsqueeze",
    "permute": "permute",
}
