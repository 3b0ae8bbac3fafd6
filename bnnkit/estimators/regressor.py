"""The estimator for a real-valued target."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import RegressorMixin
from torch import Tensor

from bnnkit.estimators import cells
from bnnkit.estimators.base import TableEstimator

_MOST_OFFSET = 1e5  # |mean| / sd of y. Beyond it, float32 rounds y by more than 1% of its sd.


class BNNRegressor(RegressorMixin, TableEstimator):
    """A Bayesian neural network for a raw table, as a scikit-learn regressor.

    X may hold unscaled numbers, text, booleans, dates and missing cells. Options left at None
    follow the recipe for tables.

    Args:
        net: A function of (inputs, outputs) that builds the net, or a net of the right size.
        prior: As for `bk.lift`.
        likelihood: Such as `bk.likelihoods.Poisson()`. Its `standardize` is filled in.
        method: "sgmcmc", "mean-field", "low-rank", "rank1", "laplace", "swag", "map", "ensemble",
            "mc-dropout", or a function of (bnn, data, seed=, progress=).
        max_time: The most seconds that `fit` takes, for "sgmcmc".
        options: More arguments of the method, such as {"chains": 8}.

    Attributes:
        posterior_: The fitted `Posterior`. Its inputs are `encoder_.transform(X)`.
        encoder_: The preprocessing.

    Examples:
        >>> model = bk.BNNRegressor(random_state=0).fit(frame, target)
        >>> mean, std = model.predict(frame, return_std=True)
        >>> low, high = model.predict_interval(frame, 0.9)
        >>> model.save("model.safetensors")
        >>> model = bk.load("model.safetensors")
    """

    _task = "regression"

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean and, if asked for, the sd with the noise."""
        mean, std = _joined([(p.mean, p.std) for p in self._predictions(X)])
        return (mean, std) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval (low, high) that holds a new y with probability `level`."""
        return _joined([prediction.interval(level) for prediction in self._predictions(X)])

    def predict_frame(self, X: Any, level: float = 0.9) -> pd.DataFrame:
        """The columns `mean`, `std`, `low` and `high`, with the index of X."""
        parts = [prediction.to_frame(level=level) for prediction in self._predictions(X)]
        frame = pd.concat(parts, ignore_index=True)
        return frame.set_axis(X.index) if isinstance(X, pd.DataFrame) else frame

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on the rows that have a target."""
        frame, target, weights = self._usable_rows(X, y, sample_weight)
        return super().score(frame, self._scored_targets(target), weights)

    def _missing_targets(self, target: pd.Series) -> np.ndarray:
        return np.isnan(self._scored_targets(target))

    def _scored_targets(self, target: pd.Series) -> np.ndarray:
        if target.dtype.kind == "f" and np.isinf(target).any():
            raise ValueError(
                "Input y contains infinity or a value too large for dtype('float64'), in row "
                f"{target.index[np.isinf(target)][0]}. Correct it, or leave the cell empty."
            )
        if not pd.api.types.is_numeric_dtype(target) and cells.typed(target).dtype != float:
            raise ValueError(
                f"The target {target.name!r} holds values like {target.dropna().iloc[0]!r}, and "
                "a regression needs numbers. For classes, use bk.BNNClassifier."
            )
        return cells.as_numbers(target).to_numpy()

    def _learn_targets(self, target: pd.Series) -> tuple[Tensor, None]:
        y = self._scored_targets(target)
        if np.ptp(y) == 0:
            raise ValueError(
                f"The target is {y[0]:g} in all {len(y)} sample(s), so there is nothing to learn."
            )
        if abs(y.mean()) > _MOST_OFFSET * y.std():
            raise ValueError(
                f"The target varies by {y.std():.3g} around {y.mean():.9g}, which float32 cannot "
                "resolve. Subtract that value from it."
            )
        return torch.tensor(y, dtype=torch.float32), None


def _joined(pairs: list[tuple[Tensor, Tensor]]) -> tuple[np.ndarray, np.ndarray]:
    first, second = (torch.cat(parts).flatten().numpy() for parts in zip(*pairs, strict=True))
    return first, second
