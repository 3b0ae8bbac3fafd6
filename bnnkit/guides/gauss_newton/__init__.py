"""The Laplace approximation, with generalised Gauss-Newton curvature."""

from bnnkit.guides.gauss_newton.fit import laplace
from bnnkit.guides.gauss_newton.posterior import Laplace

__all__ = ["Laplace", "laplace"]
