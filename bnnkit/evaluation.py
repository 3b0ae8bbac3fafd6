"""All the scores of a prediction in one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bnnkit import metrics
from bnnkit.data.arrays import column_names
from bnnkit.data.weights import Weighted, apart, weighted_mean, with_weights
from bnnkit.metrics.classification import auroc
from bnnkit.metrics.probabilities import ClassProbabilities, weighted_truth
from bnnkit.posterior.prediction import Prediction

__all__ = ["evaluate"]

Scores = Callable[[Any], dict[str, float]]  # of the targets at an index


def evaluate(
    prediction: Prediction,
    y: object,
    ood: Prediction | None = None,
    *,
    weights: object = None,
    per_label: bool = False,
) -> dict[str, float]:
    """Score a prediction against the true `y`, row by row in order.

    Classes give "accuracy", "nll", "brier", "ece" and "classwise_ece". Real values give "rmse",
    "nll", "coverage" (of the central 90% interval) and "crps". `ood`, the same posterior's
    prediction for out-of-distribution rows, adds "ood_auroc".

    Each score is a mean over the targets, weighted as in the fit: by `weights`, for each row or
    each target, and by the likelihood's `class_weight` and `missing`. The label -100 is left out.
    With several targets in a row, "nll" is per target. `bk.metrics` defines each score.

    Args:
        per_label: Add the scores of each column of y, under names such as "nll[0]".

    Examples:
        >>> bk.evaluate(samples.predict(x_test), y_test, ood=samples.predict(x_other))
    """
    given = {"prediction": prediction} | ({} if ood is None else {"ood": ood})
    for name, value in given.items():
        if not isinstance(value, Prediction):
            raise TypeError(
                f"{name} must be a Prediction, as from posterior.predict(x), got "
                f"{type(value).__name__}. bk.metrics scores plain arrays."
            )
        if value.task != prediction.task:
            raise ValueError(
                f"prediction is for {prediction.task} and ood is for {value.task}. "
                "Make both with the same posterior."
            )
    read = _class_scores if prediction.task == "classification" else _regression_scores
    scores_at, counts = read(prediction, with_weights(y, weights, index=prediction.index))
    scores = scores_at(...)
    if ood is not None and prediction.task == "classification":
        scores["ood_auroc"] = metrics.ood_auroc(prediction, ood)
    elif ood is not None:
        scores["ood_auroc"] = auroc(_log_spread(prediction, ood), _log_spread(ood, prediction))
    if per_label:
        if counts.ndim < 2:
            raise ValueError(
                "per_label needs several targets in a row, and this prediction has one. For the "
                "scores of each class, use bk.decisions.per_class."
            )
        names = getattr(prediction, "columns", None) or column_names(apart(y)[0])
        for column, label in enumerate(names or range(counts.shape[1])):
            if counts[:, column].any():
                own = scores_at((slice(None), column))
                scores |= {f"{key}[{label}]": value for key, value in own.items()}
    return scores


def _class_scores(prediction: Any, y: object) -> tuple[Scores, Tensor]:
    scorers = (metrics.accuracy, metrics.nll, metrics.brier, metrics.ece, metrics.classwise_ece)
    truth, weights = weighted_truth(prediction, y)

    def scores_at(at: Any) -> dict[str, float]:
        plain = ClassProbabilities(prediction.probs[at], prediction.log_probs[at])
        labels = truth[at] if weights is None else Weighted(truth[at], weights[at])
        return {scorer.__name__: scorer(plain, labels) for scorer in scorers}

    return scores_at, torch.ones(()).expand(truth.shape) if weights is None else weights


def _regression_scores(prediction: Any, y: object) -> tuple[Scores, Tensor]:
    mixture, (targets, given) = prediction.mixture, prediction.targets(y)
    weights = torch.ones(()).double().expand(targets.shape) if given is None else given
    terms = {
        "rmse": (mixture.mean() - targets).square(),
        "nll": -mixture.log_density(targets),
        "coverage": mixture.covers(targets, 0.9),
        "crps": mixture.crps(targets),
    }

    def scores_at(at: Any) -> dict[str, float]:
        # The columns of a joint density have no NLL of their own.
        own = {key: t for key, t in terms.items() if at is ... or t.ndim > 1}
        means = {key: weighted_mean(values[at], weights[at]) for key, values in own.items()}
        return means | {"rmse": means["rmse"] ** 0.5}

    return scores_at, weights


def _log_spread(prediction: Any, other: Any) -> Tensor:
    """Ranks rows like the entropy of Gaussians with the predictive sds."""
    sd = prediction.std.double()
    if not (sd.isfinite().all() and other.std.isfinite().all()):
        low, high = prediction.interval()
        sd = (high - low).double()
    return sd.clamp(min=1e-300).log().reshape(len(prediction), -1).mean(1)
