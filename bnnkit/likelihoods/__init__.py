"""Likelihoods: how a net's outputs explain the targets."""

from bnnkit.likelihoods.base import Likelihood, ScalePrior
from bnnkit.likelihoods.classification import Bernoulli, Categorical
from bnnkit.likelihoods.poisson import Poisson
from bnnkit.likelihoods.regression import Gaussian, Heteroscedastic

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "Poisson",
    "ScalePrior",
]
