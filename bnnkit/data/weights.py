"""A weight on each target: row weights, class weights, the label -100 and skipped NaN alike.

Checked targets that have weights are one float tensor [..., 2], of each target and its weight. So
all that slices, shuffles or traces rows carries the weights along.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnnkit.data.arrays import (
    as_pandas,
    as_tensor,
    check_finite,
    in_column_order,
    is_pandas,
    is_reordered,
    padded,
)
from bnnkit.data.labels import Classes, check_no_missing_label, class_indices

IGNORED_LABEL = -100  # as in torch's cross-entropy
SKIP_MISSING = ' To leave out missing targets, give the likelihood missing="skip".'


@dataclass(frozen=True, eq=False)
class Weighted:
    """The user's `y` and `weights`, unchecked, in the place of y."""

    y: Any
    weights: Any


def apart(y: Any) -> tuple[Any, Any]:
    """The targets, and their weights or None."""
    return (y.y, y.weights) if isinstance(y, Weighted) else (y, None)


def with_weights(y: Any, weights: Any = None, *, index: Any = None) -> Any:
    """`index` is that of x, which stands in if y has none."""
    if weights is None:
        return y
    name, index = ("y", y.index) if is_pandas(y) else ("x", index)
    if is_reordered(index, weights):
        raise ValueError(
            f"{name} and weights have the same index in different orders, so their rows may not "
            f"belong together. Pass weights.loc[{name}.index], or weights.to_numpy() to pair them "
            "by position."
        )
    return Weighted(y, weights)


def joined_targets(pieces: Sequence[Any]) -> Any:
    """The targets of several batches. Shorter ones are padded with targets of weight 0."""
    parts, given = zip(*map(apart, pieces), strict=True)
    if len({np.shape(part)[1:] for part in parts}) == 1:
        is_tensor = all(isinstance(part, Tensor) for part in parts)
        if not is_tensor:
            check_no_missing_label(np.concatenate([np.asarray(p, dtype=object) for p in parts]))
        y = torch.cat(parts) if is_tensor else np.concatenate(parts)
        return (
            y if given[0] is None else Weighted(y, padded([as_tensor(w, "weights") for w in given]))
        )
    parts = tuple(as_tensor(part, "y") for part in parts)
    weights = [
        checked_weights(torch.ones(len(y)) if own is None else own, y.shape)
        for y, own in zip(parts, given, strict=True)
    ]
    return Weighted(padded(parts), padded(weights, fill=0))


def packed(y: Tensor, weights: Tensor) -> Tensor:
    return torch.stack([y.to(weights), weights], dim=-1)


def padded_targets(pieces: Sequence[Tensor], weighted: bool) -> Tensor:
    """Checked targets, joined. Those of several lengths are packed, and padded with weight 0."""
    if not weighted and len({piece.shape[1:] for piece in pieces}) > 1:
        pieces, weighted = [packed(y, 1.0 * torch.ones_like(y)) for y in pieces], True
    y = padded(pieces)
    if weighted:
        y[..., 1] = padded([piece[..., 1] for piece in pieces], fill=0)
    return y


def checked_weights(
    weights: Any, shape: Sequence[int], columns: tuple[str, ...] | None = None
) -> Tensor:
    """Float64 on the CPU, in the targets' `shape`, from one weight per row or one per target."""
    values = as_tensor(in_column_order(weights, columns, "weights"), "weights").cpu().double()
    check_finite(values, "weights")
    own, full = ([size for size in sizes[1:] if size != 1] for sizes in (values.shape, shape))
    # Such as one mask for all channels, whose sizes must not slide to other dimensions.
    broadcasts = values.ndim == len(shape) and all(
        size in (1, whole) for size, whole in zip(values.shape, shape, strict=True)
    )
    if values.shape[:1] != (shape[0],) or not (broadcasts or own == full[: len(own)]):
        raise ValueError(
            f"weights has shape {tuple(values.shape)}, but the targets have shape {tuple(shape)}. "
            "Give one weight per row, or one per target."
        )
    refuse_rows(values, values < 0, "Weights cannot be negative", "Use 0 to leave a target out.")
    if broadcasts:
        return values.expand(*shape)
    trailing = [1] * (len(full) - len(own))
    return values.reshape(shape[0], *own, *trailing).expand(shape[0], *full).reshape(*shape)


def product(*factors: Tensor | None) -> Tensor | None:
    """None stands for weights of 1."""
    given = [factor.double() for factor in factors if factor is not None]
    return torch.stack(given).prod(0) if given else None


def per_term(weights: Tensor, ndim: int) -> Tensor:
    """Targets with one joint density count as much as the least of them."""
    return weights.flatten(ndim).amin(-1) if weights.ndim > ndim else weights


def times(weights: Tensor | None, terms: Tensor) -> Tensor:
    """A weight of 0 removes a term, even an infinite one."""
    if weights is None:
        return terms
    weights = per_term(weights, terms.ndim)
    return torch.where(weights > 0, weights * terms, 0)


def weighted_mean(terms: Tensor, weights: Tensor | None) -> float:
    if weights is None:
        return float(terms.double().mean())
    return float(times(weights, terms.double()).sum() / per_term(weights, terms.ndim).sum())


def check_some_weight(total: float) -> None:
    if not total > 0:
        raise ValueError(
            f"All targets are masked: each has a weight of 0, the label {IGNORED_LABEL} or a "
            "missing value. Leave at least one."
        )


def weighted_labels(
    y: Any,
    shape: Sequence[int],
    num_classes: int,
    classes: Classes | None,
    skip_missing: bool = False,
    class_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`class_indices`, and the weight of each."""
    y, given = apart(y)
    y, present = fill_labels(y, skip_missing, classes[0] if classes else 0)
    labels = class_indices(y, shape, num_classes, classes)
    return labels, product(
        None if present is None else present.reshape(labels.shape),
        None if given is None else checked_weights(given, labels.shape),
        None if class_weight is None else class_weight[labels],
    )


def fill_labels(y: Any, skip_missing: bool, fallback: Any) -> tuple[Any, Tensor | None]:
    """`y` with a label that occurs in place of each that is left out, and which are present."""
    y = as_pandas(y)
    if isinstance(y, Tensor):
        labels: Any = as_tensor(y, "y").cpu()
        unknown: Any = labels.isnan()
        gaps = unknown | ((labels == IGNORED_LABEL) & labels.is_signed())
    else:
        import pandas as pd

        # As objects, or NumPy would turn a NaN among texts into a text.
        labels = np.asarray(y, dtype=object if isinstance(y, list | tuple) else None)
        unknown = np.asarray(pd.isna(labels))
        gaps = unknown.copy()
        gaps[~unknown] = labels[~unknown] == IGNORED_LABEL
    if not skip_missing and unknown.any():
        if labels.dtype == object:
            row, value = int(np.argwhere(unknown)[0, 0]), labels[unknown][0]
            raise ValueError(
                f"Row {row} of y has the label {value!r}, which marks a missing one. Drop such "
                f"rows or fill the labels in.{SKIP_MISSING}"
            )
        check_finite(torch.where(torch.as_tensor(unknown), torch.nan, 0), "y", fix=SKIP_MISSING)
    if not gaps.any():
        return y, None
    label = fallback if gaps.all() else labels[~gaps][0]
    if isinstance(labels, Tensor):
        return labels.masked_fill(gaps, label), ~gaps
    filled = (
        y.mask(gaps, label)
        if is_pandas(y)
        else np.where(gaps, np.array(label, labels.dtype), labels)
    )
    return filled, torch.from_numpy(~gaps)


def refuse_rows(values: Tensor, wrong: Tensor, rule: str, fix: str) -> None:
    if wrong.any():
        place = wrong.nonzero()[0].tolist()
        raise ValueError(
            f"{rule}, but row {place[0]} (counting from 0) has {values[*place].tolist()}. {fix}"
        )
