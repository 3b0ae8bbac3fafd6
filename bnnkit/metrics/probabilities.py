"""Any classifier's probabilities, checked and in one form."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnnkit.data.arrays import as_tensor, check_finite, is_pandas
from bnnkit.data.labels import warn_if_reordered
from bnnkit.data.weights import apart, check_some_weight, refuse_rows, weighted_labels

_SUM_TOLERANCE = 0.02  # admits half precision and rounded tables


class ClassProbabilities:
    """`probs` and `log_probs` [N, ..., C], the user's name for each class, and their row index."""

    skips_missing = False  # whether scores leave out labels that are NaN
    class_weight: Tensor | None = None  # how much each class counts in them

    def __init__(
        self,
        probs: Tensor,
        log_probs: Tensor,
        classes: tuple[Any, ...] | None = None,
        index: Any = None,
    ) -> None:
        self.probs = probs
        self.log_probs = log_probs
        self.classes = classes
        self.index = index

    @property
    def num_classes(self) -> int:
        return self.probs.shape[-1]

    @cached_property
    def entropy(self) -> Tensor:
        """Entropy of `probs` in nats, [N, ...]: the total uncertainty."""
        return entropy_of(self.log_probs)

    @property
    def confidence(self) -> Tensor:
        """Probability of the most probable class, [N, ...]."""
        return self.probs.amax(-1)

    @property
    def labels(self) -> Tensor | np.ndarray:
        """The most probable class, [N, ...]: an array of your labels, or a tensor of indices."""
        return named(self.probs.argmax(-1), self.classes)


def as_probabilities(values: Any, name: str = "probs") -> ClassProbabilities:
    """Check a table of probabilities. One column is the probability of class 1 out of two."""
    if isinstance(values, ClassProbabilities):
        return values
    if hasattr(type(values), "interval"):
        raise TypeError(
            f"{name} must hold class probabilities, but this is a regression prediction. "
            "Score it with bk.evaluate."
        )
    probs = as_tensor(values, name).cpu()
    if probs.ndim == 0 or probs.numel() == 0:
        raise ValueError(f"{name} must have shape (rows, classes), got {tuple(probs.shape)}.")
    if probs.dtype not in (torch.float32, torch.float64):
        probs = probs.float()
    check_finite(probs, name)
    lowest, highest = float(probs.min()), float(probs.max())
    if lowest < 0 or highest > 1 + 1e-6:
        raise ValueError(
            f"{name} must hold probabilities, but its values run from {lowest:.4g} to "
            f"{highest:.4g}. Apply softmax to logits, or exp to log-probabilities."
        )
    probs = probs.clamp(max=1)
    if probs.shape[1:] in ((), (1,)):
        probs = torch.stack([1 - probs.flatten(), probs.flatten()], -1)
    probs = _normalised(probs, name)
    if not is_pandas(values):
        return ClassProbabilities(probs, probs.log())
    columns = tuple(getattr(values, "columns", ()))
    are_names = len(columns) > 1 and columns != tuple(range(len(columns)))
    return ClassProbabilities(probs, probs.log(), columns if are_names else None, values.index)


def weighted_truth(table: ClassProbabilities, y: object) -> tuple[Tensor, Tensor | None]:
    """Each true class and its weight, shaped like `table.probs` without its last dimension."""
    warn_if_reordered(table.index, apart(y)[0])
    shape, rules = table.probs.shape[:-1], (table.skips_missing, table.class_weight)
    try:
        truth, weights = weighted_labels(y, shape, table.num_classes, table.classes, *rules)
    except TypeError as error:
        if table.classes is None:
            error.add_note("To name the columns of probs: pandas.DataFrame(probs, columns=labels).")
        raise
    if weights is not None:
        check_some_weight(float(weights.sum()))
    return truth, weights


def true_classes(table: ClassProbabilities, y: object) -> Tensor:
    """The index of each true class, for a caller that needs all of them."""
    truth, weights = weighted_truth(table, y)
    if weights is not None:
        rule = "Every label is needed here, each with a weight above 0"
        refuse_rows(weights, weights == 0, rule, "Pass only the rows that have one.")
    return truth


def weighted_rows(probs: object, y: object) -> tuple[ClassProbabilities, Tensor, Tensor | None]:
    """Probabilities [M, C], true classes [M] and their weights, for the labels that count."""
    table = as_probabilities(probs)
    truth, weights = weighted_truth(table, y)
    kept = slice(None) if weights is None else weights.flatten() > 0
    rows = (values.flatten(0, -2)[kept] for values in (table.probs, table.log_probs))
    flat = ClassProbabilities(next(rows), next(rows))
    return flat, truth.flatten()[kept], None if weights is None else weights.flatten()[kept]


def flat_rows(probs: object, y: object) -> tuple[Tensor, Tensor]:
    """Probabilities [M, C] and true classes [M], with one row for each label that counts."""
    table, truth, _ = weighted_rows(probs, y)
    return table.probs, truth


def class_names(table: ClassProbabilities) -> tuple[Any, ...]:
    return table.classes or tuple(range(table.num_classes))


def named(indices: Tensor, classes: tuple[Any, ...] | None) -> Tensor | np.ndarray:
    """Class indices in the user's terms."""
    if classes is None:
        return indices
    mixed = len({type(label) for label in classes}) > 1  # NumPy would turn them all into text.
    return np.array(classes, dtype=object if mixed else None)[indices.numpy()]


def entropy_of(log_probs: Tensor) -> Tensor:
    """Entropy over the last dimension, with 0 log 0 = 0."""
    finite = log_probs.clamp(min=torch.finfo(log_probs.dtype).min)
    return (finite.exp() * finite).sum(-1).abs()


def _normalised(probs: Tensor, name: str) -> Tensor:
    sums = probs.sum(-1, keepdim=True)
    gaps = (sums - 1).abs()
    if gaps.max() > _SUM_TOLERANCE:
        where = tuple((gaps > _SUM_TOLERANCE).nonzero()[0].tolist())
        raise ValueError(
            f"Probabilities must sum to 1 over the last dimension, but row {where[0]} of {name} "
            f"sums to {float(sums[where]):.4g}. Apply softmax to logits. For independent "
            "yes-or-no outputs, flatten both the probabilities and y."
        )
    # Rows that are right to rounding stay as they are, so that 0.6 keeps its side of a bin edge.
    return torch.where(gaps > 1e-6, probs / sums, probs)
