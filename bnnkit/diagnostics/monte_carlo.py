"""How much a rerun with another seed would change the predictions and their scores.

Chains are independent even when each is stuck, so a jackknife over them holds whatever the verdict.
It cannot see a bias that all chains share.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from bnnkit.posterior.base import make_prediction
from bnnkit.posterior.prediction import Prediction, RegressionPrediction, under
from bnnkit.posterior.samples import Samples

_MOST_GROUPS = 10  # More chains are left out several at a time.


def monte_carlo_error(
    samples: Samples, score: Callable[..., dict[str, float]], *predictions: Prediction
) -> dict[str, float]:
    """Standard errors, or nothing unless `predictions` hold the stored draws of several chains.

    "prediction" is the error of the predictive mean or probabilities, as a share of the predictive
    sd and as a root mean square over rows. The other entries are those of `score(*predictions)`.
    """
    whole = predictions[0]
    if samples.chains < 2 or len(whole.draws) != samples.chains * samples.draws:
        return {}
    groups = min(samples.chains, _MOST_GROUPS)
    group_of_draw = torch.arange(samples.chains).repeat_interleave(samples.draws) % groups
    means, scores = [], []
    for group in range(groups):
        rest = [_of_draws(samples, each, group_of_draw != group) for each in predictions]
        means.append(rest[0].mean if whole.task == "regression" else rest[0].probs)
        scores.append(score(*rest))
    variance = _jackknife_variance(torch.stack(means))
    if whole.task == "regression":
        shares = variance / whole.std.double().square()
    else:
        probs = whole.probs.double()
        shares = variance.sum(-1) / (probs * (1 - probs)).sum(-1)
    errors = {"prediction": float(shares[shares.isfinite()].mean().sqrt())}
    for name in scores[0]:
        values = torch.tensor([each[name] for each in scores], dtype=torch.float64)
        errors[name] = math.sqrt(_jackknife_variance(values))
    return errors


def _jackknife_variance(values: Tensor) -> Tensor:
    return (len(values) - 1) * values.double().var(0, correction=0)


def _of_draws(samples: Samples, prediction: Prediction, kept: Tensor) -> Prediction:
    if prediction.task == "classification":
        return make_prediction(samples.bnn, prediction.draws[kept], [], prediction.index)
    law = prediction.mixture.of_draws(kept)
    labels = {"columns": prediction.columns, "index": prediction.index}
    part = RegressionPrediction(law.draws, law.noise, mixture=law, **labels)
    return under(part, prediction.likelihood, prediction.output_shape)
