"""The estimator for a target of classes."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from torch import Tensor

from bnnkit.estimators import cells
from bnnkit.estimators.base import TableEstimator
from bnnkit.estimators.columns import spellings
from bnnkit.estimators.encoder import TableEncoder, note
from bnnkit.posterior.base import Posterior

MOST_CLASSES = 200


class BNNClassifier(ClassifierMixin, TableEstimator):
    """A Bayesian neural network for a raw table, as a scikit-learn classifier.

    It has the options and attributes of `BNNRegressor`, and `classes_`.

    Examples:
        >>> model = bk.BNNClassifier(random_state=0).fit(frame, target > 0)
        >>> model.predict_proba(frame)
        >>> model.predict_distribution(frame).epistemic
    """

    _task = "classification"

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        places = self.predict_proba(X).argmax(1)
        return self.classes_[places]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities as [rows, classes], in the order of `classes_`."""
        return torch.cat([prediction.probs for prediction in self._predictions(X)]).numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on the rows that have a target."""
        frame, target, weights = self._usable_rows(X, y, sample_weight)
        return super().score(frame, target.astype(object).infer_objects(), weights)

    def _learn_targets(self, target: pd.Series) -> tuple[Tensor, np.ndarray]:
        labels = np.asarray(target.astype(object).infer_objects())  # plain, if it was nullable
        if labels.dtype.kind == "f" and not np.isfinite(labels).all():
            raise ValueError("Input y contains infinity or a value too large for dtype('float64').")
        if labels.dtype.kind == "f" and (labels % 1 != 0).any():
            problem = "is continuous and no class"
            cells.refuse(target, labels % 1 != 0, problem, "For numbers, use bk.BNNRegressor.")
        if labels.dtype.kind not in "biuf" and not all(isinstance(v, str) for v in labels):
            kinds = " and ".join(sorted({type(label).__name__ for label in labels}))
            raise ValueError(f"Unknown label type: y holds {kinds}. Use y.astype(str).")
        classes, indices = np.unique(labels, return_inverse=True)
        if not 2 <= len(classes) <= MOST_CLASSES:
            raise ValueError(
                f"The target {target.name!r} has {len(classes):,} class(es), and needs from 2 to "
                f"{MOST_CLASSES}. Check that it is the right column, or merge rare classes."
            )
        if alike := spellings([str(label).strip() for label in classes]):
            note(f"The target has {alike}, which count as different classes. Is that meant?")
        return torch.from_numpy(indices), classes

    def _hold(self, encoder: TableEncoder, posterior: Posterior, classes: Any) -> None:
        self.classes_, bnn = classes, posterior.bnn
        if classes.dtype == bool or classes.tolist() != list(range(len(classes))):
            bnn.schema = dataclasses.replace(bnn.schema, names=tuple(classes.tolist()))
        super()._hold(encoder, posterior, classes)
