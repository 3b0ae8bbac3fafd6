"""A cheaper backward pass through convolution, ReLU and max-pooling. The forward pass stays.

Unpooling only moves each entry of a gradient to its place among zeros, so ReLU's mask and the sum
that gives a bias's gradient can both act on the small tensor before it.
"""

import torch
from torch import fx

aten = torch.ops.aten


def shorten_unpooling(graph: fx.Graph, overwritten: set[fx.Node]) -> None:
    for unpool in graph.find_nodes(
        op="call_function", target=aten.max_pool2d_with_indices_backward.default
    ):
        gradient, image, *_, indices = unpool.args
        mask, *others = unpool.users
        if others or mask.target is not aten.threshold_backward.default:
            continue
        pooled = _item(indices.args[0], 0) if indices.op == "call_function" else None
        if pooled is None or mask.args[:2] != (unpool, image):
            continue
        is_kept = overwritten.isdisjoint(n.meta["owner"] for n in (pooled, unpool, mask))
        if not is_kept or mask.meta["geometry"] != unpool.meta["geometry"]:
            continue
        with graph.inserting_before(unpool):
            masked = graph.call_function(mask.target, (gradient, pooled, mask.args[2]))
        masked.meta["geometry"] = pooled.meta["geometry"]
        unpool.update_arg(0, masked)
        unpool.meta["owner"] = mask.meta["owner"]
        mask.replace_all_uses_with(unpool)
        graph.erase_node(mask)
        _sum_bias_early(graph, unpool, masked)


def _sum_bias_early(graph: fx.Graph, unpool: fx.Node, gradient: fx.Node) -> None:
    for user in list(unpool.users):
        if user.target is not aten.convolution_backward.default or user.args[0] is not unpool:
            continue
        bias, wanted = _item(user, 2), user.args[-1]
        if bias is not None and isinstance(wanted, list):
            with graph.inserting_before(unpool):
                total = graph.call_function(aten.sum.dim_IntList, (gradient, [0, 2, 3]))
            total.meta = dict(bias.meta)
            bias.replace_all_uses_with(total)
            graph.erase_node(bias)
            user.update_arg(len(user.args) - 1, [*wanted[:2], False])


def _item(results: fx.Node, index: int) -> fx.Node | None:
    return next((user for user in results.users if user.args[1:] == (index,)), None)
