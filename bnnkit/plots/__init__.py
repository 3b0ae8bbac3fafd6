"""Plots. Each function draws on `ax=`, or on a new figure, and returns the Axes."""

from bnnkit.plots.convergence import ess, ranks, rhat, temperatures, traces

__all__ = ["ess", "ranks", "rhat", "temperatures", "traces"]
