"""The Laplace approximation, with generalised Gauss-Newton curvature."""

from bnnkit.laplace.fit import laplace
from bnnkit.laplace.posterior import Laplace

__all__ = ["Laplace", "laplace"]
