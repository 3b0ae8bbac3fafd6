"""Rewrite a recording so that it passes over large tensors less often, with the same results.

Between convolutions, the time goes to memory traffic and to the page faults of fresh tensors.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from bnnkit.gradients.traced.recorder import Geometry

aten = torch.ops.aten

_LARGE = 2**15  # elements. Smaller tensors stay in the cache and in the allocator.
_RELUS = (aten.relu.default, aten.relu_.default)
_RELU_BACKWARD = aten.threshold_backward.default
_POOLS: dict[Any, Any] = {
    aten.max_pool2d_with_indices.default: aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d_with_indices_backward.default,
}
# Each can write over its first operand, and those that commute over either.
_IN_PLACE: dict[Any, Any] = {
    aten.relu.default: aten.relu_.default,
    aten.tanh.default: aten.tanh_.default,
    aten.sigmoid.default: aten.sigmoid_.default,
    aten.add.Tensor: aten.add_.Tensor,
    aten.mul.Tensor: aten.mul_.Tensor,
}
_COMMUTING = (aten.add.Tensor, aten.mul.Tensor)
_WITH_GRAD_INPUT: dict[Any, Any] = {
    aten.threshold_backward.default: aten.threshold_backward.grad_input,
    aten.tanh_backward.default: aten.tanh_backward.grad_input,
    aten.sigmoid_backward.default: aten.sigmoid_backward.grad_input,
    aten.gelu_backward.default: aten.gelu_backward.grad_input,
    aten.silu_backward.default: aten.silu_backward.grad_input,
}


def pool_before_relu(graph: fx.Graph, overwritten: set[fx.Node]) -> None:
    """The two commute, and pooling first leaves ReLU and its gradient a fraction of the values."""
    for relu in [node for node in graph.nodes if node.target in _RELUS and _is_large(node)]:
        source, owner = relu.all_input_nodes[0], relu.meta["owner"]
        if relu.target is aten.relu_.default:
            if source is not owner or len(source.users) > 1:
                continue
        elif not overwritten.isdisjoint([owner, source.meta["owner"]]):
            continue
        if source.meta["geometry"].strides != relu.meta["geometry"].strides:
            continue  # The pool's layout follows its input's, and later views rely on it.
        users = {user.target: user for user in _readers(relu)}
        pool = next((users[kind] for kind in _POOLS if kind in users), None)
        if pool is None or len(_readers(relu)) != 3:
            continue
        unpool, mask = users.get(_POOLS[pool.target]), users.get(_RELU_BACKWARD)
        pooled = next((user for user in pool.users if user.args[1] == 0), None)
        if not (unpool and mask and pooled) or [*unpool.users] != [mask] or pooled in overwritten:
            continue
        if mask.args[0] is not unpool or mask.meta["geometry"] != unpool.meta["geometry"]:
            continue
        # The indices change where a whole window is negative, so nothing else may read them.
        readers = [each for user in pool.users if user is not pooled for each in _readers(user)]
        if readers != [unpool] or not overwritten.isdisjoint([mask, unpool]):
            continue
        active = _call_after(pooled, aten.relu.default, pooled)
        pooled.replace_all_uses_with(active, lambda user: user is not active)  # noqa: B023
        _rename_owner(graph, pooled, active)
        pooled.meta["owner"] = pooled
        with graph.inserting_before(unpool):
            masked = graph.call_function(_RELU_BACKWARD, (unpool.args[0], active, 0))
        pool.update_arg(0, source)
        unpool.args = (masked, source, *unpool.args[2:])
        mask.replace_all_uses_with(unpool)
        _rename_owner(graph, mask, unpool)
        for node in (mask, *reversed(_detached(relu))):
            graph.erase_node(node)


def reuse_memory(graph: fx.Graph, kept: Collection[fx.Node]) -> None:
    """Let elementwise operations overwrite an operand that nothing reads later.

    `kept` are the nodes whose values outlive one replay.
    """
    last: dict[fx.Node, int] = {}  # where each owner's memory is last read
    for place, node in enumerate(graph.nodes):
        for source in node.all_input_nodes:
            if "owner" in source.meta:
                last[source.meta["owner"]] = place
    for place, node in enumerate(graph.nodes):
        if not (node.target in _IN_PLACE or node.target in _WITH_GRAD_INPUT):
            continue
        if node in kept or not _is_large(node):
            continue
        commutes = node.target in _COMMUTING and not node.kwargs
        for at, operand in enumerate(node.args[: 1 + commutes]):
            if not isinstance(operand, fx.Node):
                break
            owner = operand.meta.get("owner")
            if owner is None or owner.op == "placeholder" or owner in kept or last[owner] > place:
                continue
            sharing = [n for n in node.all_input_nodes if n.meta.get("owner") is owner]
            if operand.meta["geometry"] == node.meta["geometry"] and sharing == [operand]:
                _write_over(node, at)
                _rename_owner(graph, node, owner)
                last[owner] = last.get(node, place)
                break


def _write_over(node: fx.Node, at: int) -> None:
    if node.target in _WITH_GRAD_INPUT:
        node.target = _WITH_GRAD_INPUT[node.target]
        node.update_kwarg("grad_input", node.args[0])
    else:
        node.target, node.args = _IN_PLACE[node.target], node.args[::-1] if at else node.args


def _is_large(node: fx.Node) -> bool:
    geometry: Geometry | None = node.meta.get("geometry")
    return geometry is not None and math.prod(geometry.shape) >= _LARGE


def _detached(node: fx.Node) -> list[fx.Node]:
    """`node`, and the aliases under which autograd saved it."""
    aliases = (user for user in node.users if user.target is aten.detach.default)
    return [node, *(each for alias in aliases for each in _detached(alias))]


def _readers(node: fx.Node) -> list[fx.Node]:
    aliases = _detached(node)
    return [user for alias in aliases for user in alias.users if user not in aliases]


def _call_after(node: fx.Node, target: Any, *args: Any) -> fx.Node:
    with node.graph.inserting_after(node):
        made = node.graph.call_function(target, args)
    made.meta = node.meta | {"owner": made}
    return made


def _rename_owner(graph: fx.Graph, old: fx.Node, new: fx.Node) -> None:
    for node in graph.nodes:
        if node.meta.get("owner") is old:
            node.meta["owner"] = new
