"""What a cell keeps of its posterior, beside the scores: enough to compare it row by row."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bnnkit.data.weights import per_term, times, weighted_mean
from bnnkit.diagnostics.monte_carlo import by_chain
from bnnkit.metrics.probabilities import weighted_truth
from bnnkit.posterior.base import Posterior
from bnnkit.posterior.prediction import Prediction
from bnnkit.posterior.samples import Samples

_QUANTILES = {"median": 0.5, "low": 0.025, "high": 0.975}


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The arrays are float32, as they are stored, and leave out rows that have no weight."""

    log_density: np.ndarray  # of each row: the weighted mean over its targets
    weights: np.ndarray | None  # of each row: the sum over its targets. None stands for 1.
    nll_without_chain: list[float]  # with each chain left out in turn; empty without chains
    train_rows: float  # the effective number, if they are weighted

    @property
    def row_weights(self) -> np.ndarray:
        given = self.weights
        return np.ones(len(self.log_density)) if given is None else given.astype(float)


def score_rows(posterior: Posterior, prediction: Prediction, y: Any, train_rows: float) -> HeldOut:
    terms, weights = _log_densities(prediction, y)
    counts = torch.ones_like(terms) if weights is None else per_term(weights, terms.ndim)
    sums, totals = (t.reshape(len(terms), -1).sum(1) for t in (times(weights, terms), counts))
    kept = totals > 0
    return HeldOut(
        (sums / totals)[kept].float().numpy(),
        None if (totals[kept] == 1).all() else totals[kept].float().numpy(),
        _nll_without_chain(posterior, prediction, y, weights),
        # The method may have fitted only a part of the rows that it was given.
        float(min(train_rows, posterior.settings.get("rows", math.inf))),
    )


def scalar_scales(posterior: Posterior) -> dict[str, dict[str, float]]:
    """Quantiles of each inferred scale that is one number: a gain, a lengthscale or the noise."""
    if not isinstance(posterior, Samples):
        return {}
    of_net = dict(posterior.bnn.net.named_parameters())
    scales = {}
    for name, draws in posterior.weights.items():
        owner, dot, kind = name.rpartition(".")
        if name not in of_net and kind.startswith("log_") and draws[0, 0].numel() == 1:
            values = np.exp(np.quantile(draws.double().numpy(force=True), [*_QUANTILES.values()]))
            label = owner + dot + kind.removeprefix("log_")
            scales[label] = dict(zip(_QUANTILES, values.tolist(), strict=True))
    return scales


def _log_densities(prediction: Any, y: Any) -> tuple[Tensor, Tensor | None]:
    """The terms that `evaluate` averages into the NLL, and the weights of the targets."""
    if prediction.task == "classification":
        truth, weights = weighted_truth(prediction, y)
        return prediction.log_probs.gather(-1, truth[..., None])[..., 0].double(), weights
    targets, weights = prediction.targets(y)
    return prediction.mixture.log_density(targets).double(), weights


def _nll_without_chain(
    posterior: Posterior, prediction: Prediction, y: Any, weights: Tensor | None
) -> list[float]:
    parts = by_chain(posterior, prediction) if isinstance(posterior, Samples) else ()
    sums = [(len(p.draws), _log_densities(p, y)[0] + math.log(len(p.draws))) for p in parts]
    scores = []
    for left_out, (draws, _) in enumerate(sums):
        rest = torch.stack([total for part, (_, total) in enumerate(sums) if part != left_out])
        log_mean = rest.logsumexp(0) - math.log(len(prediction.draws) - draws)
        scores.append(-weighted_mean(log_mean, weights))
    return scores
