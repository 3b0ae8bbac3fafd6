"""From class probabilities to actions. `probs` is a `Prediction` or any classifier's table."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bnnkit.active_learning import bald, batch_bald
from bnnkit.checks import check_positive, listed
from bnnkit.data.arrays import as_tensor, check_finite, is_pandas
from bnnkit.metrics.classification import confidence_levels
from bnnkit.metrics.probabilities import as_probabilities, class_names, flat_rows, named

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["accuracy_coverage", "bald", "batch_bald", "confident", "least_cost", "per_class"]


def per_class(probs: object, y: object) -> "pd.DataFrame":
    """A row for each class: `precision`, `recall`, `f1` and `support`, its number of true rows.

    A ratio with nothing to count, like the precision of a class that is never predicted, is NaN.

    Examples:
        >>> probs = [[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]]
        >>> bk.decisions.per_class(probs, [0, 1, 1])["recall"].tolist()
        [1.0, 0.5]
    """
    import pandas as pd

    table = as_probabilities(probs)
    rows, truth = flat_rows(table, y)
    predicted = rows.argmax(-1)
    hits, claimed, support = (
        labels.bincount(minlength=table.num_classes).double()
        for labels in (truth[predicted == truth], predicted, truth)
    )
    columns = {
        "precision": hits / claimed,
        "recall": hits / support,
        "f1": 2 * hits / (claimed + support),
        "support": support.long(),
    }
    index = pd.Index(class_names(table), name="class")
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()}, index)


def least_cost(probs: object, cost: object) -> Tensor | np.ndarray:
    """For each row, the decision of least expected cost. Ties go to the first.

    `cost[i][j]` is the cost of deciding j when the truth is i. A square matrix gives classes, in
    your labels. More or fewer columns are other actions, such as asking a person, and give column
    numbers. A DataFrame's rows are matched to the classes by name, and it gives its column names.

    Examples:
        >>> cost = [[0, 1], [10, 0]]  # Missing class 1 costs ten false alarms.
        >>> bk.decisions.least_cost([[0.8, 0.2]], cost)
        tensor([1])
    """
    table = as_probabilities(probs)
    matrix = as_tensor(cost, "cost").cpu().double()
    if matrix.ndim != 2 or len(matrix) != table.num_classes or matrix.numel() == 0:
        raise ValueError(
            f"cost needs a row for each of the {table.num_classes} true classes and a column for "
            f"each decision, got shape {tuple(matrix.shape)}."
        )
    check_finite(matrix, "cost")
    actions = table.classes if matrix.shape[1] == table.num_classes else None
    if is_pandas(cost):
        matrix, actions = _by_name(cost, matrix, class_names(table), actions)
    return named((table.probs.double() @ matrix).argmin(-1), actions)


def confident(probs: object, threshold: float) -> Tensor | np.ndarray:
    """A mask of the rows whose most probable class has at least the probability `threshold`.

    For rows that came from pandas, which takes no tensor as a mask, it is a NumPy array.

    Examples:
        >>> bk.decisions.confident([[0.95, 0.05], [0.6, 0.4]], 0.9)
        tensor([ True, False])
    """
    if check_positive("threshold", threshold, or_zero=True) > 1:
        raise ValueError(f"threshold is a probability, like 0.9 for 90%, got {threshold}.")
    table = as_probabilities(probs)
    mask = table.confidence >= float(threshold)
    return mask if table.index is None else mask.numpy()


def accuracy_coverage(probs: object, y: object) -> "pd.DataFrame":
    """For each `threshold` of `confident`, the share of rows kept (`coverage`) and `accuracy`.

    Examples:
        >>> bk.decisions.accuracy_coverage([[0.9, 0.1], [0.6, 0.4]], [0, 1])
           threshold  coverage  accuracy
        0        0.9       0.5       1.0
        1        0.6       1.0       0.5
    """
    import pandas as pd

    levels, count, correct = confidence_levels(probs, y)
    kept = count.cumsum(0, dtype=torch.float64)
    columns = {
        "threshold": levels.double(),
        "coverage": kept / kept[-1],
        "accuracy": correct.cumsum(0) / kept,
    }
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()})


def _by_name(
    frame: Any, matrix: Tensor, classes: Sequence[Any], actions: tuple[Any, ...] | None
) -> tuple[Tensor, tuple[Any, ...] | None]:
    """The rows in the order of the classes, and the names of the actions, where a frame has any."""
    if set(frame.index) == set(classes):
        matrix = matrix[[frame.index.get_loc(name) for name in classes]]
    elif list(frame.index) != list(range(len(frame))):
        raise ValueError(
            f"The rows of cost are named {listed(frame.index)}, but the classes are "
            f"{listed(classes)}. Rename the rows, or pass cost.to_numpy() to go by position."
        )
    numbered = list(frame.columns) == list(range(frame.shape[1]))
    if numbered and (actions is None or set(frame.columns) != set(actions)):
        return matrix, actions
    return matrix, tuple(frame.columns)
