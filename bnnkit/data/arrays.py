"""Array-likes and the fixed numbers of a prior or a likelihood, as tensors."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnnkit.checks import listed
from bnnkit.runtime import has_float64
from bnnkit.torch_internals import outside_transforms


def is_pandas(values: object) -> bool:
    """Decided without importing pandas, which `import bnnkit` does not load."""
    return hasattr(values, "iloc")


def as_pandas(values: Any) -> Any:
    """A frame or a column of polars or Arrow as that of pandas; anything else as it is."""
    library = type(values).__module__.partition(".")[0]
    if library not in ("polars", "pyarrow"):
        return values
    if not hasattr(values, "to_pandas"):
        raise TypeError(f"A {library} {type(values).__name__} holds no rows yet. Collect it first.")
    if library == "pyarrow":
        return values.to_pandas()
    import pandas as pd  # polars' own to_pandas needs pyarrow.

    if not hasattr(values, "columns"):
        categories: Any = getattr(values.dtype, "categories", None)  # a Series, for an Enum
        is_enum = hasattr(categories, "to_list")
        dtype = pd.CategoricalDtype(categories.to_list()) if is_enum else None
        return pd.Series(values.to_numpy(), name=values.name, dtype=dtype)
    return pd.DataFrame({name: as_pandas(values[name]) for name in values.columns})


def is_reordered(index: Any, y: Any) -> bool:
    """Whether `y` is a pandas object with the labels of `index` in another order."""
    if index is None or not is_pandas(y) or len(index) != len(y) or index.equals(y.index):
        return False
    return set(index) == set(y.index)


def column_names(values: object) -> tuple[str, ...] | None:
    """The columns of a DataFrame, as text so that they can be saved."""
    columns = getattr(as_pandas(values), "columns", None)
    return None if columns is None else tuple(str(column) for column in columns)


def in_column_order(values: Any, columns: tuple[str, ...] | None, name: str) -> Any:
    """A DataFrame with its columns as they were in training; anything else as it is."""
    values = as_pandas(values)
    found = column_names(values)
    if columns is None or found is None or found == columns:
        return values
    if len(set(found)) < len(found):
        raise ValueError(f"{name} repeats a column name: {listed(found)}. Make the names unique.")
    if len(set(columns)) < len(columns):
        raise ValueError(
            f"The model was fitted on the columns {listed(columns)}, which repeat a name, and "
            f"{name} has {listed(found)}. Give the same columns in the same order."
        )
    missing = [column for column in columns if column not in found]
    if missing:
        raise ValueError(
            f"{name} lacks the columns {listed(missing)}, which the model was fitted on. "
            f"It has {listed(found)}."
        )
    return values.iloc[:, [found.index(column) for column in columns]]


def as_tensor(values: Any, name: str) -> Tensor:
    """A tensor of the same numbers. Missing values become NaN."""
    if isinstance(values, Tensor):
        _check_plain(values, name)
        return values.detach() if has_float64(values.device) else values.detach().cpu()
    values = as_pandas(values)
    if hasattr(values, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = [as_tensor(row, name).numpy(force=True) for row in values]
    try:
        array = _from_pandas(values, name) if is_pandas(values) else np.asarray(values)
        if array.dtype.kind == "O" and array.ndim:
            array = array.astype(np.float64)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        found = f"values like {array.flat[0]!r}" if array.ndim and array.size else repr(values)
        raise TypeError(f"{name} must be an array of numbers, got {found[:80]}.")
    if np.ma.is_masked(values):
        array = np.where(values.mask, np.nan, array)
    dtype = np.int64 if array.dtype.kind == "u" and array.itemsize > 1 else array.dtype.type
    # torch takes neither negative strides, nor read-only memory, nor a foreign byte order.
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def check_finite(values: Tensor, name: str, first_row: int = 0, fix: str = "") -> None:
    # The sum settles nearly every case, and takes no memory.
    if not values.is_floating_point() or values.sum().isfinite() or values.isfinite().all():
        return
    places = torch.atleast_1d(~values.isfinite()).nonzero()
    row, *rest = places[0].tolist()
    value = torch.atleast_1d(values)[row, *rest].item()
    column = f", column {rest[0]}" if len(rest) == 1 else ""
    raise ValueError(
        f"{name} has {'NaN' if value != value else value} in row {first_row + row}{column} "
        f"(counting from 0), and {len(places)} non-finite values in all. "
        f"Drop those rows or fill the values in.{fix}"
    )


def padded(pieces: Sequence[Tensor], dim: int = 0, fill: float | None = None) -> Tensor:
    """Joined along `dim`. Where a piece is shorter, `fill` or else its last entry goes on."""
    sizes = [max(each) for each in zip(*(piece.shape for piece in pieces), strict=True)]
    grown = []
    for piece in pieces:
        for axis, (own, size) in enumerate(zip(piece.shape, sizes, strict=True)):
            if axis != dim and own < size:
                piece = piece.index_select(
                    axis, torch.arange(size, device=piece.device).clamp(max=own - 1)
                )
                if fill is not None:
                    piece.narrow(axis, own, size - own).fill_(fill)
        grown.append(piece)
    return torch.cat(grown, dim)


def _check_plain(values: Tensor, name: str) -> None:
    if values.is_nested:
        kind, fix = "nested", "Pad it, as with to_padded_tensor"
    elif values.layout != torch.strided:
        kind, fix = "sparse", f"Pass {name}.to_dense()"
    elif values.is_complex():
        kind, fix = "complex", f"Pass torch.view_as_real({name})"
    elif values.is_quantized:
        kind, fix = "quantized", f"Pass {name}.dequantize()"
    else:
        return
    raise TypeError(f"{name} is a {kind} tensor, and only dense, real ones can be used. {fix}.")


def _from_pandas(values: Any, name: str) -> np.ndarray:
    dtypes = list(values.dtypes.items()) if values.ndim == 2 else [(values.name, values.dtype)]
    for place, (column, dtype) in enumerate(dtypes):
        series = values.iloc[:, place] if values.ndim == 2 else values
        if dtype.kind not in "biuf" and series.infer_objects().dtype.kind not in "biuf":
            one_row = " If it is one row of a table, take that as .iloc[[i]]."
            raise TypeError(
                f"Column {column!r} of {name} has type {dtype}, not numbers. "
                "Encode it, for instance with pandas.get_dummies, or drop it."
                f"{one_row if values.ndim == 1 else ''}"
            )
    array = values.to_numpy()
    # Mixed and nullable columns come out as objects.
    return values.to_numpy(np.float64, na_value=np.nan) if array.dtype.kind == "O" else array


def constant(owner: Hashable, attribute: str, like: Tensor) -> Tensor:
    """An attribute of a frozen object, with the dtype and device of `like`. Do not write to it.

    It is copied once, because each copy to a GPU makes the host wait.
    """
    is_fake = type(like) is not Tensor or torch.compiler.is_compiling()  # and must not be kept
    if is_fake or outside_transforms is None:
        return like.new_tensor(getattr(owner, attribute))
    return _kept(owner, attribute, like.dtype, like.device)


@lru_cache(maxsize=64)
def _kept(owner: Hashable, attribute: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    # It outlives this call, so it must not belong to inference mode or to a torch.func transform.
    with torch.inference_mode(False), outside_transforms():
        return torch.tensor(getattr(owner, attribute), dtype=dtype, device=device)
