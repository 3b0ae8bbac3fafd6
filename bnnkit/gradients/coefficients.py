"""A step's coefficients are numbers or, where a CUDA graph must read them afresh, 0-d tensors."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Coefficient = float | Tensor
Result = TypeVar("Result")


def add_scaled(out: Tensor, term: Tensor, scale: Coefficient) -> Tensor:
    return out.addcmul_(term, scale) if isinstance(scale, Tensor) else out.add_(term, alpha=scale)


def add_product(out: Tensor, first: Tensor, second: Tensor, scale: Coefficient) -> Tensor:
    """`second` should be the smaller one."""
    if isinstance(scale, Tensor):
        return out.addcmul_(first, second * scale)
    return out.addcmul_(first, second, value=scale)


def add_through(add: Callable[..., Result], out: Tensor, *given: Any, scale: Coefficient) -> Result:
    """`add(out, *given, scale)`, for a function that takes only a number, as priors' scorers do."""
    if not isinstance(scale, Tensor):
        return add(out, *given, scale)
    result = add(term := torch.zeros_like(out), *given, 1.0)
    out.addcmul_(term, scale)
    return result
