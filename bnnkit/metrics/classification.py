"""Scores of class probabilities.

`probs` is a `Prediction`, or any classifier's probabilities as (rows, ..., classes). One column is
read as the probability of class 1 out of two. A DataFrame's columns name the classes. Logits are
refused. The label -100 is left out.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from bnnkit.checks import check_count
from bnnkit.data.weights import weighted_mean
from bnnkit.metrics.probabilities import as_probabilities, flat_rows, weighted_rows


class Bins(NamedTuple):
    """Totals within equal bins (low, high] of a stated probability, each [bins]."""

    rows: Tensor
    stated: Tensor  # the sum of the probabilities
    happened: Tensor  # how many came true

    def calibration_error(self) -> float:
        return float((self.happened - self.stated).abs().sum() / self.rows.sum())


def accuracy(probs: object, y: object) -> float:
    """Share of rows whose most probable class is the true one.

    Examples:
        >>> bk.metrics.accuracy([[0.9, 0.1], [0.6, 0.4]], [0, 1])
        0.5
    """
    table, truth, weights = weighted_rows(probs, y)
    return weighted_mean(table.probs.argmax(-1) == truth, weights)


def error(probs: object, y: object) -> float:
    """One minus the accuracy.

    Examples:
        >>> bk.metrics.error([[0.9, 0.1], [0.4, 0.6]], [0, 1])
        0.0
    """
    return 1 - accuracy(probs, y)


def nll(probs: object, y: object) -> float:
    """Mean negative log-probability of the true class, in nats. Nothing is clipped: 0 gives inf.

    Examples:
        >>> round(bk.metrics.nll([[0.5, 0.5]], [1]), 4)
        0.6931
    """
    table, truth, weights = weighted_rows(probs, y)
    return -weighted_mean(table.log_probs.gather(1, truth[:, None])[:, 0], weights)


def brier(probs: object, y: object) -> float:
    """Mean squared distance to the one-hot truth, summed over all classes: from 0 to 2.

    Examples:
        >>> bk.metrics.brier([[0.5, 0.5]], [1])
        0.5
    """
    table, truth, weights = weighted_rows(probs, y)
    gaps = table.probs.to(torch.float64, copy=True)
    gaps[torch.arange(len(truth)), truth] -= 1
    return weighted_mean(gaps.square_().sum(-1), weights)


def ece(probs: object, y: object, bins: int = 15) -> float:
    """Expected calibration error: the mean gap between confidence and accuracy, over equal bins.

    It is biased upward on few rows.

    Examples:
        >>> bk.metrics.ece([[0.75, 0.25], [0.75, 0.25]], [0, 1])
        0.25
    """
    return confidence_bins(probs, y, bins).calibration_error()


def classwise_ece(probs: object, y: object, bins: int = 15) -> float:
    """The calibration error of each class's probability over all rows, averaged over the classes.

    Examples:
        >>> bk.metrics.classwise_ece([[0.75, 0.25], [0.75, 0.25]], [0, 1])
        0.25
    """
    table, truth, weights = weighted_rows(probs, y)
    errors = [
        _bin(column, truth == c, bins, weights).calibration_error()
        for c, column in enumerate(table.probs.T)
    ]
    return sum(errors) / len(errors)


def aurc(probs: object, y: object) -> float:
    """Area under the risk-coverage curve: the error of the k most confident rows, averaged over k.

    Examples:
        >>> bk.metrics.aurc([[0.9, 0.1], [0.6, 0.4]], [0, 1])
        0.25
    """
    _, count, correct = confidence_levels(probs, y)
    # Rows of equal confidence come in no order, so each counts as their mean.
    errors = (1 - correct / count).repeat_interleave(count)
    return float((errors.cumsum(0) / torch.arange(1, len(errors) + 1)).mean())


def ood_auroc(probs: object, ood_probs: object) -> float:
    """Chance that an out-of-distribution row has more entropy than a usual one. Ties count half.

    Examples:
        >>> bk.metrics.ood_auroc([[0.9, 0.1], [0.5, 0.5]], [[0.6, 0.4]])
        0.5
    """
    return auroc(*_entropies(probs, ood_probs))


def ood_auprc(probs: object, ood_probs: object) -> float:
    """Average precision of entropy at finding the out-of-distribution rows. Chance is their share.

    Examples:
        >>> bk.metrics.ood_auprc([[0.9, 0.1]], [[0.6, 0.4]])
        1.0
    """
    from sklearn.metrics import average_precision_score

    return float(average_precision_score(*_pooled(*_entropies(probs, ood_probs))))


def auroc(negative: Tensor, positive: Tensor) -> float:
    """Area under the ROC curve of a score that should be higher on the positive rows."""
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(*_pooled(negative, positive)))


def confidence_bins(probs: object, y: object, bins: int) -> Bins:
    table, truth, weights = weighted_rows(probs, y)
    confidence, predicted = table.probs.max(-1)
    return _bin(confidence, predicted == truth, bins, weights)


def confidence_levels(probs: object, y: object) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct confidences, highest first, with the rows at each and how many are right."""
    rows, truth = flat_rows(probs, y)
    confidence, predicted = rows.max(-1)
    levels, index, count = (-confidence).unique(return_inverse=True, return_counts=True)
    return -levels, count, index.bincount((predicted == truth).double())


def _bin(stated: Tensor, happened: Tensor, bins: int, weights: Tensor | None) -> Bins:
    bins = check_count("bins", bins)
    # Edges in the data's own precision, so that 0.6 falls in the same bin in float32 and float64.
    edges = torch.arange(1, bins, dtype=stated.dtype) / bins
    index = torch.bucketize(stated.contiguous(), edges)
    sums = (t.double() if weights is None else weights * t for t in (stated, happened))
    return Bins(*(index.bincount(values, minlength=bins) for values in (weights, *sums)))


def _entropies(probs: object, ood_probs: object) -> tuple[Tensor, Tensor]:
    usual, unusual = as_probabilities(probs), as_probabilities(ood_probs, "ood")
    if usual.num_classes != unusual.num_classes:
        raise ValueError(
            f"The usual rows have {usual.num_classes} classes and the out-of-distribution rows "
            f"have {unusual.num_classes}. Give one model's predictions for both, such as "
            "posterior.predict(x_ood), not its inputs."
        )
    return usual.entropy.flatten(), unusual.entropy.flatten()


def _pooled(negative: Tensor, positive: Tensor) -> tuple[object, object]:
    scores = torch.cat([negative.double(), positive.double()])
    return (torch.arange(len(scores)) >= len(negative)).numpy(), scores.numpy()
