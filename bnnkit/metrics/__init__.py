"""Scores of predictions, ours or any other model's. Each returns a plain float.

`probs` is a `Prediction`, or probabilities as (rows, ..., classes) whose rows sum to 1 within 0.02.
One column is the probability of class 1 out of two, and a DataFrame's columns name the classes.
`mean` is shaped like `y`, or has a leading dimension of draws for a mixture.
"""

from bnnkit.metrics.classification import (
    accuracy,
    aurc,
    brier,
    classwise_ece,
    ece,
    error,
    nll,
    ood_auprc,
    ood_auroc,
)
from bnnkit.metrics.regression import coverage, crps, gaussian_nll, rmse

__all__ = [
    "accuracy",
    "aurc",
    "brier",
    "classwise_ece",
    "coverage",
    "crps",
    "ece",
    "error",
    "gaussian_nll",
    "nll",
    "ood_auprc",
    "ood_auroc",
    "rmse",
]
