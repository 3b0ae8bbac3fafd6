"""Experiments over priors and settings: `sweep`, and the study that it returns."""

from bnnkit.lab.study import Study
from bnnkit.lab.sweeping import sweep

__all__ = ["Study", "sweep"]
