"""All the scores of a prediction in one call."""

from typing import Any

from bnnkit import metrics
from bnnkit.data.labels import real_targets, warn_if_reordered
from bnnkit.metrics.classification import auroc
from bnnkit.metrics.probabilities import ClassProbabilities, true_classes
from bnnkit.posterior.prediction import Prediction

__all__ = ["evaluate"]


def evaluate(prediction: Prediction, y: object, ood: Prediction | None = None) -> dict[str, float]:
    """Score a prediction against the true `y`, row by row in order.

    Classes give "accuracy", "nll", "brier", "ece" and "classwise_ece". Real values give "rmse",
    "nll", "coverage" (of the central 90% interval) and "crps". `ood`, the same posterior's
    prediction for out-of-distribution rows, adds "ood_auroc".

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
    score = _class_scores if prediction.task == "classification" else _regression_scores
    return score(prediction, y, ood)


def _class_scores(prediction: Any, y: object, ood: Prediction | None) -> dict[str, float]:
    scorers = (metrics.accuracy, metrics.nll, metrics.brier, metrics.ece, metrics.classwise_ece)
    truth = true_classes(prediction, y)
    plain = ClassProbabilities(prediction.probs, prediction.log_probs)
    scores = {scorer.__name__: scorer(plain, truth) for scorer in scorers}
    return scores if ood is None else scores | {"ood_auroc": metrics.ood_auroc(prediction, ood)}


def _regression_scores(prediction: Any, y: object, ood: Prediction | None) -> dict[str, float]:
    warn_if_reordered(prediction.index, y)
    mixture = prediction.mixture
    targets = real_targets(y, mixture.shape, prediction.columns)
    scores = {
        "rmse": metrics.rmse(mixture.mean(), targets),
        "nll": float(-mixture.log_density(targets).mean()),
        "coverage": float(mixture.covers(targets, 0.9).double().mean()),
        "crps": float(mixture.crps(targets).mean()),
    }
    if ood is not None:  # This ranks rows like the entropy of Gaussians with the predictive sds.
        spreads = (p.std.double().log().reshape(len(p), -1).mean(1) for p in (prediction, ood))
        scores["ood_auroc"] = auroc(*spreads)
    return scores
