"""Stochastic variational inference."""

from bnnkit.variational.fitting import svi
from bnnkit.variational.posterior import VariationalFit

__all__ = ["VariationalFit", "svi"]
