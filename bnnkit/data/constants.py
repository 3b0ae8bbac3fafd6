"""The fixed numbers of a prior or a likelihood, as tensors beside the weights."""

from collections.abc import Hashable
from functools import lru_cache

import torch
from torch import Tensor


def constant(owner: Hashable, attribute: str, like: Tensor) -> Tensor:
    """An attribute of a frozen object, with the dtype and device of `like`. Do not write to it.

    It is copied once, because each copy to a GPU makes the host wait.
    """
    if type(like) is not Tensor or torch.compiler.is_compiling():  # A fake one must not be kept.
        return like.new_tensor(getattr(owner, attribute))
    return _kept(owner, attribute, like.dtype, like.device)


@lru_cache(maxsize=64)
def _kept(owner: Hashable, attribute: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    # It outlives this call, so it must not belong to inference mode or to a torch.func transform.
    with torch.inference_mode(False), torch._C._DisableFuncTorch():
        return torch.tensor(getattr(owner, attribute), dtype=dtype, device=device)
