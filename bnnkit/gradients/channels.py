"""Run convolutions with the channels last in memory, whatever code the net is written in."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FORMATS = {
    torch.conv2d: (4, torch.channels_last),
    torch.conv_transpose2d: (4, torch.channels_last),
    torch.conv3d: (5, torch.channels_last_3d),
}


class ChannelsLast(TorchFunctionMode):
    """Shapes and values stay as they are. The layers after a convolution inherit its layout."""

    def __init__(self) -> None:
        super().__init__()
        self._parted: list[tuple[Tensor, int]] = []  # tensors that should share their memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FORMATS and args and args[0].ndim == _FORMATS[func][0]:
            args = (args[0].to(memory_format=_FORMATS[func][1]), *args[1:])
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            if func is not Tensor.view:
                raise
        copy = args[0].contiguous().view(*args[1:], **kwargs)  # the usual x.view(len(x), -1)
        self._parted += [(args[0], args[0]._version), (copy, copy._version)]
        return copy

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        if any(tensor._version != version for tensor, version in self._parted):
            raise RuntimeError(
                "The net writes to a view that channels_last cannot give. Pass compile=False."
            )
