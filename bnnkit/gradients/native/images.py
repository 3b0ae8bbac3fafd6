"""What the kernels for images with the channels last share."""

from collections.abc import Sequence
from ctypes import c_void_p

import torch
from torch import Tensor, fx

LAST = torch.channels_last


def empty_image(size: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(size, dtype=dtype, device="cpu", memory_format=LAST)


def has_our_strides(node: fx.Node) -> bool:
    """Later views were recorded for the strides that torch gave."""
    geometry = node.meta["geometry"]
    if len(geometry.shape) == 1:
        return True
    ours = torch.empty(geometry.shape, device="meta", memory_format=LAST)
    return (geometry.strides, geometry.offset) == (ours.stride(), 0)


def pointers(*tensors: Tensor | None) -> list[c_void_p]:
    return [c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors]
