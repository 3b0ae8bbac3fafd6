"""What every data set returns, and the conversion to it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Split(NamedTuple):
    """Training and test rows, each a pair of float32 inputs and int64 labels or float32 targets.

    Examples:
        >>> train, test = bk.datasets.digits()
        >>> x, y = train
    """

    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]

    def __repr__(self) -> str:
        x, y = self.train
        classes = "" if y.is_floating_point() else f", classes={len(y.unique())}"
        return (
            f"Split(train={len(x):,} rows, test={len(self.test[0]):,} rows, "
            f"shape={tuple(x.shape[1:])}{classes})"
        )


def as_pair(x: np.ndarray, y: np.ndarray, *, scale: int = 1) -> tuple[Tensor, Tensor]:
    """Copies of the arrays as tensors, with `x` divided by `scale`."""
    inputs = torch.from_numpy(x.astype(np.float32, order="C")).div_(scale)
    return inputs, torch.from_numpy(y.astype(np.int64))
