"""Multiple imputation of the cells that a model has not learnt to read (Rubin, 1987).

Each draw fills such a cell with another of the column's training values, so the prediction widens
by as much as the column matters. An average would keep it as narrow as if the cell were known.
"""

import numpy as np
import torch

from bnnkit.estimators.encoder import STAND_INS
from bnnkit.posterior.base import Posterior, make_prediction
from bnnkit.posterior.prediction import Prediction
from bnnkit.posterior.samples import Samples


def predict(posterior: Posterior, x: np.ndarray, stand_ins: list[list[float]]) -> Prediction:
    """`x` has NaN where a cell is unknown. `stand_ins` are [features, STAND_INS]."""
    is_unknown, average = torch.from_numpy(np.isnan(x)), torch.from_numpy(np.nan_to_num(x))
    if not (is_unknown.any() and _has_draws(posterior)):
        return posterior.predict(average, seed=0)
    draws = list(posterior._draws(posterior.default_draws, torch.Generator()))
    rows = is_unknown.any(1)
    with torch.no_grad():
        outputs, sites = posterior._outputs(average, draws, len(draws))
        for place, values in enumerate(torch.tensor(stand_ins).T):
            filled = torch.where(is_unknown[rows], values, average[rows])
            own = draws[place::STAND_INS]
            outputs[place::STAND_INS, rows] = posterior._outputs(filled, own, len(own))[0]
    return make_prediction(posterior.bnn, outputs, sites, None)


def consequence(posterior: Posterior) -> str:
    if _has_draws(posterior):
        return "The prediction is spread over the values of the training rows."
    return "They count as average, and the uncertainty does not show that."


def _has_draws(posterior: Posterior) -> bool:
    return isinstance(posterior, Samples) and posterior.default_draws >= STAND_INS
