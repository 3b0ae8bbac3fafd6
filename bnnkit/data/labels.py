"""Users' targets to tensors of the exact shape that a likelihood needs, never by broadcasting."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnnkit.checks import listed
from bnnkit.data.arrays import (
    as_pandas,
    as_tensor,
    check_finite,
    in_column_order,
    is_pandas,
    is_reordered,
)
from bnnkit.errors import warn

Classes = tuple[Any, ...]


def find_classes(y: Any, shape: Sequence[int], num_classes: int) -> Classes | None:
    """The labels in the order of the net's outputs, or None where they are indices already."""
    y = as_pandas(y)
    check_no_missing_label(y)
    if isinstance(y, Tensor):
        return _numbered_otherwise(as_tensor(y, "y").unique().tolist(), num_classes)
    if columns := _class_columns(y, shape):
        are_names = len(columns) == num_classes and set(columns) != set(range(num_classes))
        return _checked_labels(columns) if are_names else None
    if getattr(y, "ndim", 1) == 2 and is_pandas(y) and y.shape[1] == 1:
        y = y.iloc[:, 0]
    labels = np.asarray(y).ravel().tolist()
    categories = getattr(getattr(y, "dtype", None), "categories", None)
    if categories is not None:
        classes = categories.tolist()
        if len(classes) > num_classes:
            used = set(labels)
            classes = [label for label in classes if label in used]
    else:
        classes = sorted({str(label) for label in labels if isinstance(label, str)})
        if not classes:
            return _numbered_otherwise(labels, num_classes)
        if "nan" in classes:
            warn(
                f"Row {labels.index('nan')} of y has the label 'nan', which is taken for a class. "
                "If it marks a missing label, drop those rows."
            )
    if len(classes) != num_classes:
        raise ValueError(
            f"y has {len(classes)} classes ({listed(classes)}), but the net has outputs for "
            f"{num_classes}. Change the net, or pass a pandas Categorical with one category "
            "per output."
        )
    return _checked_labels(classes)


def class_indices(
    y: Any, shape: Sequence[int], num_classes: int, classes: Classes | None = None
) -> Tensor:
    """Labels as int64 indices on the CPU. `classes` holds the labels that the indices stand for."""
    y = as_pandas(y)
    check_no_missing_label(y)
    columns = _class_columns(y, shape)
    if columns and (classes or set(columns) <= set(range(num_classes))):
        y = np.array(columns, dtype=object)[_from_one_hot(as_tensor(y, "y")).numpy()]
    labels = _look_up(y, len(shape), classes).cpu()
    check_finite(labels, "y")
    if num_classes > 1 and labels.shape == (*shape, num_classes):
        labels = _from_one_hot(labels)
    labels = _reshaped(labels, shape)
    if labels.is_floating_point():
        _refuse(labels, labels != labels.round(), "Class labels are whole numbers",
                "For real-valued targets use likelihoods.Gaussian.")  # fmt: skip
    labels = labels.long()
    outside = (labels < 0) | (labels >= num_classes)
    fix = "Recode the labels, or give the net one output per class."
    if outside.any() and labels.min() >= 1 and labels.max() == num_classes:
        fix = "If they start at 1, subtract 1."
    rule = f"With {num_classes} classes, labels run from 0 to {num_classes - 1}"
    _refuse(labels, outside, rule, fix)
    return labels


def real_targets(y: Any, shape: Sequence[int], columns: tuple[str, ...] | None = None) -> Tensor:
    """Real-valued targets on the CPU. `columns` orders those of a DataFrame."""
    targets = as_tensor(in_column_order(y, columns, "y"), "y").cpu()
    check_finite(targets, "y")
    return _reshaped(targets if targets.is_floating_point() else targets.double(), shape)


def check_no_missing_label(y: Any) -> None:
    """Among text, NumPy would turn NaN into the label "nan"."""
    if not isinstance(y, list | tuple) and getattr(getattr(y, "dtype", None), "kind", "") != "O":
        return
    if len(y) and isinstance(next(iter(y)), Tensor):
        return
    array = np.asarray(y, dtype=object)
    labels = array.ravel().tolist()
    if not any(isinstance(label, str) for label in labels):
        return
    for place, label in enumerate(labels):
        if not isinstance(label, str) and str(label) in ("None", "nan", "<NA>"):
            raise ValueError(
                f"Row {place * len(array) // array.size} of y has the label {label}, which means "
                "that it is missing. Fill it in or drop the row."
            )


def warn_if_reordered(index: Any, y: Any) -> None:
    if is_reordered(index, y):
        warn(
            "y has the index labels of the predicted rows in another order, and rows are matched "
            "by position. Pass y.loc[x.index] to match by label, or y.to_numpy() if the order is "
            "right."
        )


def _numbered_otherwise(labels: list[Any], num_classes: int) -> Classes | None:
    """1 to K, or -1 and 1, if all of them occur. Other numbers may mark rows with no label."""
    found = {label for label in labels if isinstance(label, int | float)}
    for classes in (tuple(range(1, num_classes + 1)), (-1, 1)):
        if len(classes) == num_classes and found == set(classes):
            return classes
    return None


def _class_columns(y: Any, shape: Sequence[int]) -> Classes | None:
    """The names of the columns of one-hot rows, as from `pandas.get_dummies`."""
    if not is_pandas(y) or y.ndim != 2 or y.shape[1] < 2 or len(shape) != 1:
        return None
    columns = tuple(y.columns.tolist())
    return None if columns == tuple(range(len(columns))) else columns


def _checked_labels(classes: Sequence[Any]) -> Classes:
    if not all(isinstance(label, str | int | float) for label in classes):
        raise TypeError(
            f"Class labels must be text or numbers, got {classes[0]!r}. "
            "Convert them to text, as with y.cat.rename_categories(str)."
        )
    return tuple(classes)


def _look_up(y: Any, ndim: int, classes: Classes | None) -> Tensor:
    if isinstance(y, Tensor) and classes is None:
        return as_tensor(y, "y")
    array = np.asarray(as_tensor(y, "y").numpy(force=True) if isinstance(y, Tensor) else y)
    labels = array.ravel().tolist()
    is_text = any(isinstance(label, str) for label in labels)
    if classes is None:
        if is_text:
            raise TypeError(
                f"y has labels like {labels[0]!r}, but nothing says which output each stands "
                "for. Pass class indices, or fit the model on these labels."
            )
        return as_tensor(y if array.dtype.kind == "O" else array, "y")
    is_one_hot = array.ndim > ndim and array.shape[-1] == len(classes)
    index = {label: place for place, label in enumerate(classes)}
    if not is_text and (is_one_hot or isinstance(classes[0], str)):
        index = _numerals(classes)  # Among texts such as "10", the number 10 is no index.
        if is_one_hot or all(number == place for number, place in index.items()):
            return as_tensor(array, "y")
    for place, label in enumerate(labels):
        if label not in index:
            raise ValueError(
                f"Row {place * len(array) // array.size} of y has the label {label!r}, which is "
                f"not among the classes {listed(classes)}. Correct it or drop the row."
            )
    return torch.tensor([index[label] for label in labels]).reshape(array.shape)


def _numerals(classes: Classes) -> dict[Any, int]:
    """The place of each class that reads as a number, by that number."""
    found = {}
    for place, label in enumerate(classes):
        with suppress(ValueError):
            if math.isfinite(number := float(label)):
                found[number] = place
    return found


def _from_one_hot(labels: Tensor) -> Tensor:
    marks = (labels != 0).sum(-1)
    wrong = (marks != 1) | (labels.sum(-1) != 1)
    if wrong.any():
        row = int(wrong.nonzero()[0, 0])
        raise ValueError(
            f"y has one column per class, but row {row} is not one-hot: "
            f"{listed(labels[row].flatten().tolist())}. Pass one class per row."
        )
    return labels.long().argmax(-1)


def _reshaped(y: Tensor, shape: Sequence[int]) -> Tensor:
    y = torch.atleast_1d(y)
    if len(y) != shape[0]:
        raise ValueError(f"The lengths differ: y has {len(y)} rows, but x has {shape[0]}.")
    if [size for size in y.shape[1:] if size != 1] != [size for size in shape[1:] if size != 1]:
        raise ValueError(
            f"y has shape {tuple(y.shape)}, but the net's outputs call for {tuple(shape)}. "
            "Change the net's last layer, the likelihood or the shape of y."
        )
    return y.reshape(*shape)


def _refuse(labels: Tensor, wrong: Tensor, rule: str, fix: str) -> None:
    if wrong.any():
        place = wrong.nonzero()[0].tolist()
        raise ValueError(f"{rule}, but row {place[0]} has label {labels[*place].item()}. {fix}")
