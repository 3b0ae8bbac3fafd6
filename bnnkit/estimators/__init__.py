"""scikit-learn estimators for raw tables."""

from bnnkit.estimators.classifier import BNNClassifier
from bnnkit.estimators.regressor import BNNRegressor

__all__ = ["BNNClassifier", "BNNRegressor"]
