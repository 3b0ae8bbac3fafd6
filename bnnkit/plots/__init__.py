"""Plots. Each function draws on `ax=`, or on a new figure, and returns the Axes."""

from bnnkit.plots.classification import accuracy_coverage, reliability
from bnnkit.plots.convergence import cycle_profile, elbo, ess, ranks, rhat, temperatures, traces
from bnnkit.plots.inspection import calibration_matrix, most_uncertain
from bnnkit.plots.prior import prior_predictive
from bnnkit.plots.regression import bands, coverage, predicted_vs_observed, residuals
from bnnkit.plots.weights import degrees_of_freedom, weight_covariance, weight_histogram, weight_qq

__all__ = [
    "accuracy_coverage",
    "bands",
    "calibration_matrix",
    "coverage",
    "cycle_profile",
    "degrees_of_freedom",
    "elbo",
    "ess",
    "most_uncertain",
    "predicted_vs_observed",
    "prior_predictive",
    "ranks",
    "reliability",
    "residuals",
    "rhat",
    "temperatures",
    "traces",
    "weight_covariance",
    "weight_histogram",
    "weight_qq",
]
