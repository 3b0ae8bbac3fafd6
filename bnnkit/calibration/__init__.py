"""Recalibrate probabilities, intervals and label sets on rows that the fit has not seen."""

from bnnkit.calibration.calibrator import Calibrator, load
from bnnkit.calibration.conformity import Conformal, conformal
from bnnkit.calibration.methods import dirichlet, temperature, vector

__all__ = ["Calibrator", "Conformal", "conformal", "dirichlet", "load", "temperature", "vector"]
