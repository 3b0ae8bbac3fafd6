"""Work on the chains' buffers whose temporaries do not grow with the number of chains."""

from collections.abc import Callable

import torch
from torch import Tensor

_VALUES_IN_GROUP = 2**17


def in_groups(function: Callable[..., Tensor], *buffers: Tensor) -> Tensor:
    """`function(*buffers)`, a few chains at a time. It must reduce each chain by itself."""
    chains = max(1, _VALUES_IN_GROUP // buffers[0].shape[1])
    groups = zip(*(buffer.split(chains) for buffer in buffers), strict=True)
    return torch.cat([function(*group) for group in groups])
