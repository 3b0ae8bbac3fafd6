"""Swap a recording's 3 × 3 convolutions for those of winograd.cpp, which work on one thread."""

import functools
from collections.abc import Sequence
from ctypes import c_int64
from typing import Any

import torch
from torch import Tensor, fx

from bnnkit.gradients.native.build import library
from bnnkit.gradients.native.images import LAST, empty_image, has_our_strides, pointers

aten = torch.ops.aten

_WIDEST_VECTOR, _MOST_CHANNELS = 16, 256  # Beyond that the transformed filters outgrow the cache.
_TILES_PER_CHANNEL = 1  # to repay transforming the filters
_LEAST_FILLED = 0.5  # share of the tiles' pixels that lie in the image


def use_winograd(graph: fx.Graph) -> bool:
    """Whether any convolution suits."""
    nodes = [node for node in graph.nodes if _suits(node)]
    if nodes:
        _library()  # A build that fails must decline the path now, not in a replay.
    for node in nodes:
        if node.target is torch.convolution:
            node.target, node.args = convolve, (*node.args[:3], node.args[4][0])
        else:
            node.target, node.args = gradients, (*node.args[:3], node.args[5][0], node.args[10])
    return bool(nodes)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    x, bias = x.contiguous(memory_format=LAST), None if bias is None else bias.contiguous()
    size = (len(x), len(weight), *(side + 2 * padding - 2 for side in x.shape[2:]))
    y = empty_image(size, x.dtype)
    filters = _product(_filter_transform(), weight.permute(2, 3, 1, 0).reshape(9, -1))
    _library().convolve(_shape(x, weight, padding), *pointers(x, filters, bias, y))
    return y


def gradients(
    dy: Tensor, x: Tensor, weight: Tensor, padding: int, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """For x, the weight and the bias, as `convolution_backward` gives them."""
    dy, x = dy.contiguous(memory_format=LAST), x.contiguous(memory_format=LAST)
    outputs, inputs = weight.shape[:2]
    filters = _product(_filter_transform(), weight.permute(2, 3, 0, 1).reshape(9, -1))
    dx = torch.zeros_like(x) if wanted[0] else None
    d_weight = torch.zeros_like(filters) if wanted[1] else None
    d_bias = x.new_zeros(outputs) if wanted[2] else None
    addresses = pointers(dy, x, filters, dx, d_weight, d_bias)
    _library().add_gradients(_shape(x, weight, padding), *addresses)
    if d_weight is not None:
        d_weight = _product(_filter_transform().T, d_weight).view(3, 3, inputs, outputs)
        d_weight = d_weight.permute(3, 2, 0, 1).contiguous(memory_format=LAST)
    return dx, d_weight, d_bias


def _suits(node: Any) -> bool:
    if node.target is torch.convolution:
        (x, weight), form, results = node.args[:2], node.args[3:9], [node]
    elif node.target is aten.convolution_backward.default:
        (x, weight), form, results = node.args[1:3], node.args[4:10], list(node.users)
    else:
        return False
    stride, padding, dilation, is_transposed, _, groups = form
    x, weight = x.meta["geometry"], weight.meta["geometry"]
    if x.dtype != torch.float32 or weight.shape[2:] != (3, 3) or is_transposed or groups != 1:
        return False
    if {*stride, *dilation} != {1} or len(set(padding)) > 1:
        return False
    if any(count % _WIDEST_VECTOR or count > _MOST_CHANNELS for count in weight.shape[:2]):
        return False
    height, width = (side + 2 * padding[0] - 2 for side in x.shape[2:])
    tiles = -(-height // 4) * -(-width // 4)
    is_filled = height * width >= _LEAST_FILLED * 16 * tiles
    repays = x.shape[0] * tiles >= _TILES_PER_CHANNEL * max(weight.shape[:2])
    return is_filled and repays and all(has_our_strides(each) for each in results)


@functools.cache
def _library() -> Any:
    return library("winograd.cpp")


@functools.cache
def _filter_transform() -> Tensor:
    """G ⊗ G, from the nine taps to the 36 points."""
    rows = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
    g = torch.tensor(rows, dtype=torch.float32, device="cpu")
    return torch.kron(g, g) / 24**2


def _product(a: Tensor, b: Tensor) -> Tensor:
    """`set_float32_matmul_precision` lets torch round the factors, which the transforms magnify."""
    mkldnn: Any = torch.backends.mkldnn
    if mkldnn.matmul.fp32_precision in ("none", "ieee"):
        return a @ b
    return (a.double() @ b.double()).float()


def _shape(x: Tensor, weight: Tensor, padding: int) -> Any:
    return (c_int64 * 6)(len(x), *x.shape[2:], weight.shape[1], weight.shape[0], padding)
