"""Priors over a net's weights. Each is a value: it prints, compares and needs no net."""

from bnnkit.priors.base import Prior
from bnnkit.priors.hierarchical import Auto, Hierarchical, Horseshoe
from bnnkit.priors.independent import Gaussian, Laplace, StudentT
from bnnkit.priors.matern import Matern

__all__ = [
    "Auto",
    "Gaussian",
    "Hierarchical",
    "Horseshoe",
    "Laplace",
    "Matern",
    "Prior",
    "StudentT",
]
