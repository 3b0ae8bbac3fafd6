"""Likelihoods: how a net's outputs explain the targets."""

from bnnkit.likelihoods.base import Likelihood, ScalePrior
from bnnkit.likelihoods.classification import Bernoulli, Categorical
from bnnkit.likelihoods.custom import Custom
from bnnkit.likelihoods.negative_binomial import NegativeBinomial
from bnnkit.likelihoods.poisson import Poisson
from bnnkit.likelihoods.regression import Gaussian, Heteroscedastic
from bnnkit.likelihoods.student import StudentT

__all__ = [
    "Bernoulli",
    "Categorical",
    "Custom",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "NegativeBinomial",
    "Poisson",
    "ScalePrior",
    "StudentT",
]
