"""Bayesian neural networks on Pyro: lift any net, fit it, and learn whether to trust the result."""

import importlib
import warnings
from typing import TYPE_CHECKING, Any

# Pyro imports this too. In a notebook without widgets it warns, though its text bar works.
with warnings.catch_warnings(action="ignore"):
    importlib.import_module("tqdm.auto")

from bnnkit import (
    augment,
    calibration,
    decisions,
    guides,
    likelihoods,
    metrics,
    nets,
    priors,
    schedules,
)
from bnnkit.baselines import SWAGCollector, mc_dropout, swag, train
from bnnkit.errors import DivergenceError
from bnnkit.evaluation import evaluate
from bnnkit.leave_one_out import loo
from bnnkit.loading import load
from bnnkit.mcmc import sgmcmc
from bnnkit.model import BNN, lift
from bnnkit.posterior.base import Posterior
from bnnkit.posterior.optimisation import botorch_model
from bnnkit.posterior.prediction import Prediction
from bnnkit.posterior.prior_predictive import prior_predictive
from bnnkit.posterior.samples import Samples
from bnnkit.variational import svi
from bnnkit.version import __version__ as __version__

if TYPE_CHECKING:
    from bnnkit import datasets, plots
    from bnnkit.estimators import BNNClassifier, BNNRegressor
    from bnnkit.lab import Study, sweep
    from bnnkit.report import Report, diagnose
    from bnnkit.weights import fit_priors, weight_statistics

__all__ = [
    "BNN",
    "BNNClassifier",
    "BNNRegressor",
    "DivergenceError",
    "Posterior",
    "Prediction",
    "Report",
    "SWAGCollector",
    "Samples",
    "Study",
    "augment",
    "botorch_model",
    "calibration",
    "datasets",
    "decisions",
    "diagnose",
    "evaluate",
    "fit_priors",
    "guides",
    "lift",
    "likelihoods",
    "load",
    "loo",
    "mc_dropout",
    "metrics",
    "nets",
    "plots",
    "prior_predictive",
    "priors",
    "schedules",
    "sgmcmc",
    "svi",
    "swag",
    "sweep",
    "train",
    "weight_statistics",
]

# These bring in matplotlib, ArviZ or scikit-learn, so they load on first use.
_LAZY_HOMES = {
    "BNNClassifier": "estimators",
    "BNNRegressor": "estimators",
    "Report": "report",
    "Study": "lab",
    "diagnose": "report",
    "fit_priors": "weights",
    "sweep": "lab",
    "weight_statistics": "weights",
}


def __getattr__(name: str) -> Any:
    if name in ("datasets", "plots"):
        return importlib.import_module(f"bnnkit.{name}")
    if name in _LAZY_HOMES:
        return getattr(importlib.import_module(f"bnnkit.{_LAZY_HOMES[name]}"), name)
    raise AttributeError(f"module 'bnnkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
