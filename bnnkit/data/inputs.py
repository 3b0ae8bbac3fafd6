"""What a net is called with: one tensor, or a dict of tensors passed as keywords."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from bnnkit.data.arrays import as_tensor, check_finite, in_column_order

Inputs = Tensor | dict[str, Tensor]

_PIECE_ELEMENTS = 2**19
_PIECE_ROWS = 4096
_TOKEN_ELEMENTS = 256  # An index turns into a whole embedding.


def as_inputs(x: Any, columns: tuple[str, ...] | None = None) -> Inputs:
    """Tensors with the same, non-zero number of rows. `columns` orders those of a DataFrame."""
    if isinstance(x, tuple) and x and hasattr(x[0], "shape"):
        raise TypeError(
            f"x is a tuple of {len(x)} arrays. Pass the inputs alone, and several inputs as a "
            "dict, {argument name: array}."
        )
    if isinstance(x, DataLoader | Dataset):
        raise TypeError(
            f"x is a {type(x).__name__}. Pass the inputs alone, as an array or one batch at a "
            "time. bk.diagnose(posterior, data).metrics scores a whole Dataset or DataLoader."
        )
    inputs: Inputs
    if isinstance(x, Mapping):
        inputs = {key: _with_rows(value, f"x[{key!r}]") for key, value in x.items()}
    else:
        inputs = _with_rows(in_column_order(x, columns, "x"), "x")
    lengths = {name: len(tensor) for name, tensor in named_inputs(inputs).items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"The inputs must have the same number of rows, got {lengths}.")
    if count_rows(inputs) == 0:
        raise ValueError("x has no rows. Pass at least one.")
    return inputs


def named_inputs(x: Inputs) -> dict[str, Tensor]:
    """Each tensor under the name that messages give it."""
    return {"x": x} if isinstance(x, Tensor) else {f"x[{key!r}]": t for key, t in x.items()}


def map_inputs(function: Callable[[Tensor], Tensor], x: Inputs) -> Inputs:
    return function(x) if isinstance(x, Tensor) else {key: function(t) for key, t in x.items()}


def count_rows(x: Inputs) -> int:
    return len(x if isinstance(x, Tensor) else next(iter(x.values())))


def slice_rows(x: Inputs, start: int, stop: int) -> Inputs:
    return map_inputs(lambda tensor: tensor[start:stop], x)


def join_rows(pieces: list[Any]) -> Inputs:
    if isinstance(pieces[0], Tensor):
        return torch.cat(pieces)
    return {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}


def in_pieces(x: Inputs) -> Iterator[tuple[slice, Inputs]]:
    """Runs of rows, small enough that a net's activations take bounded memory."""
    per_row = sum(
        tensor[0].numel() * (1 if tensor.is_floating_point() else _TOKEN_ELEMENTS)
        for tensor in named_inputs(x).values()
    )
    rows = min(_PIECE_ROWS, max(1, _PIECE_ELEMENTS // max(1, per_row)))
    for start in range(0, count_rows(x), rows):
        yield slice(start, start + rows), slice_rows(x, start, start + rows)


def check_inputs_finite(x: Inputs, first_row: int = 0) -> None:
    for name, tensor in named_inputs(x).items():
        check_finite(tensor, name, first_row)


def _with_rows(values: Any, name: str) -> Tensor:
    tensor = as_tensor(values, name)
    if tensor.ndim == 0:
        raise ValueError(f"{name} is the single number {tensor.item()}. Give one row per example.")
    return tensor
