"""Recalibrate any classifier's probabilities on rows that it was not trained on."""

from bnnkit.calibration.calibrator import Calibrator, load
from bnnkit.calibration.methods import dirichlet, temperature, vector

__all__ = ["Calibrator", "dirichlet", "load", "temperature", "vector"]
