"""Swap a recording's 2 × 2 max-pooling for that of pooling.cpp, which gives the same values."""

import functools
from collections.abc import Sequence
from ctypes import c_int64
from typing import Any

import torch
from torch import Tensor, fx

from bnnkit.gradients.native.build import library
from bnnkit.gradients.native.images import LAST, empty_image, has_our_strides, pointers

aten = torch.ops.aten

_FEWEST_CHANNELS = 16  # to fill a vector


def use_pooling(graph: fx.Graph) -> bool:
    """Whether any pooling suits."""
    nodes: list[Any] = [node for node in graph.nodes if _suits(node)]
    if nodes:
        _library()  # A build that fails must decline the path now, not in a replay.
    for node in nodes:
        dy, x, *_, places = node.args
        forward = places.args[0]
        forward.target, forward.args = pool, forward.args[:1]
        node.target, node.args = unpool, (dy, places, tuple(x.meta["geometry"].shape))
    return bool(nodes)


def pool(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each window's largest value, and its place in the window."""
    x = x.contiguous(memory_format=LAST)
    size = (*x.shape[:2], *(side // 2 for side in x.shape[2:]))
    y, places = empty_image(size, x.dtype), empty_image(size, torch.uint8)
    _library().pool(_shape(x), *pointers(x, y, places))
    return y, places


def unpool(dy: Tensor, places: Tensor, size: Sequence[int]) -> Tensor:
    dy, dx = dy.contiguous(memory_format=LAST), empty_image(size, dy.dtype)
    _library().unpool(_shape(dx), *pointers(dy, places, dx))
    return dx


def _suits(node: Any) -> bool:
    """For the gradient's node, which has all the settings and leads to the pooling itself."""
    if node.target is not aten.max_pool2d_with_indices_backward.default:
        return False
    _, x, window, stride, padding, dilation, is_ceiled, places = node.args
    if {*window, *stride} != {2} or any(padding) or set(dilation) != {1} or is_ceiled:
        return False
    x = x.meta["geometry"]
    if x.dtype not in (torch.float32, torch.bfloat16) or len(x.shape) != 4:
        return False
    # Our places are not torch's indices, so nothing else may read them.
    if len(places.users) > 1 or not places.args or x.shape[1] < _FEWEST_CHANNELS:
        return False
    forward = places.args[0]
    is_pair = forward.target is aten.max_pool2d_with_indices.default
    return is_pair and all(has_our_strides(each) for each in (node, *forward.users))


@functools.cache
def _library() -> Any:
    return library("pooling.cpp")


def _shape(x: Tensor) -> Any:
    return (c_int64 * 5)(len(x), *x.shape[2:], x.shape[1], x.itemsize)
