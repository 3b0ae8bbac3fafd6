"""Scores of predictions, ours or any other model's. Each returns a plain float."""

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
