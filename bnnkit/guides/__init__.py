"""Approximations to the posterior, each a Pyro guide."""

from bnnkit.guides.builders import low_rank, mean_field, rank1
from bnnkit.guides.gauss_newton import laplace
from bnnkit.guides.guide import Guide

__all__ = ["Guide", "laplace", "low_rank", "mean_field", "rank1"]
