"""Approximations to the posterior, each a Pyro guide."""

from bnnkit.guides.guide import Guide, low_rank, mean_field, rank1
from bnnkit.laplace import laplace

__all__ = ["Guide", "laplace", "low_rank", "mean_field", "rank1"]
