"""How much a rerun with another seed would change the predictions and their scores.

Chains are independent even when each is stuck, so a jackknife over them holds whatever the verdict.
It cannot see a bias that all chains share.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bnnkit.data.weights import per_term
from bnnkit.diagnostics.verdict import Finding, Status
from bnnkit.posterior.base import make_prediction
from bnnkit.posterior.prediction import Prediction, RegressionPrediction, under
from bnnkit.posterior.samples import Samples

_MOST_GROUPS = 10  # More chains are left out several at a time.
_FAR_NATS, _FAR_SHARE = 20.0, 0.1  # of one row, and of that in the mean NLL


def monte_carlo_error(
    samples: Samples, score: Callable[..., dict[str, float]], *predictions: Prediction
) -> dict[str, float]:
    """Standard errors, or nothing unless `predictions` hold the stored draws of several chains.

    "prediction" is the error of the predictive mean or probabilities, as a share of the predictive
    sd and as a root mean square over rows. The other entries are those of `score(*predictions)`.
    """
    whole = predictions[0]
    if not (groups := _groups(samples, whole)):
        return {}
    means, scores = [], []
    for group in groups:
        rest = [_of_draws(samples, each, ~group) for each in predictions]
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


def by_chain(samples: Samples, prediction: Prediction) -> Iterator[Prediction]:
    """The parts of a prediction that `monte_carlo_error` leaves out in turn."""
    return (_of_draws(samples, prediction, group) for group in _groups(samples, prediction))


def check_tails(prediction: Prediction, y: object) -> Iterator[Finding]:
    """A target beyond all draws gets the density of the nearest one's tail, mostly by luck."""
    if prediction.task != "regression":
        return
    targets, weights = prediction.targets(y)
    losses = -prediction.mixture.log_density(targets)
    if weights is not None:
        losses = losses.where(per_term(weights, losses.ndim) > 0, math.nan)
    excess = (losses - losses.nanmedian()).nan_to_num(0.0).reshape(len(losses), -1).amax(1)
    if (worst := float(excess.max())) > max(_FAR_NATS, _FAR_SHARE * float(losses.isfinite().sum())):
        yield Finding(
            Status.WARNING,
            f"Row {int(excess.argmax())} (counting from 0) lies far beyond all "
            f"{len(prediction.draws):,} draws, and costs {worst:,.0f} nats more than the median "
            "row. Check it for an error. Otherwise keep more draws or chains, or use "
            "bk.likelihoods.StudentT().",
        )


def _groups(samples: Samples, prediction: Prediction) -> list[Tensor]:
    """A mask of the draws for each chain, or for each group of chains."""
    if samples.chains < 2 or len(prediction.draws) != samples.chains * samples.draws:
        return []
    count = min(samples.chains, _MOST_GROUPS)
    group_of_draw = torch.arange(samples.chains).repeat_interleave(samples.draws) % count
    return [group_of_draw == group for group in range(count)]


def _jackknife_variance(values: Tensor) -> Tensor:
    return (len(values) - 1) * values.double().var(0, correction=0)


def _of_draws(samples: Samples, prediction: Prediction, kept: Tensor) -> Prediction:
    if prediction.task == "classification":
        return make_prediction(samples.bnn, prediction.draws[kept], [], prediction.index)
    law = prediction.mixture.of_draws(kept)
    labels = {"columns": prediction.columns, "index": prediction.index}
    part = RegressionPrediction(law.draws, law.noise, mixture=law, **labels)
    return under(part, prediction.likelihood, prediction.output_shape)
