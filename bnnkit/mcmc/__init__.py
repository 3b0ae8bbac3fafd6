"""Stochastic-gradient MCMC."""

from bnnkit.mcmc.sampler import sgmcmc

__all__ = ["sgmcmc"]
