"""Bayesian neural networks on Pyro."""
