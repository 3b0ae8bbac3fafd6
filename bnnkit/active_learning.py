"""Which rows to label next: those whose labels would tell the most about the weights."""

from typing import Any

import torch
from torch import Tensor

from bnnkit.checks import check_count
from bnnkit.data.inputs import as_inputs, check_inputs_finite, count_rows, in_pieces
from bnnkit.memory import require_memory
from bnnkit.posterior.base import Posterior, check_posterior
from bnnkit.posterior.prediction import ClassPrediction, Prediction, RegressionPrediction
from bnnkit.runtime import choose_seed

_LABELLINGS = 4096  # of the chosen rows. While there are no more, all are summed over.
_PIECE = 2**22


def bald(prediction: Prediction) -> Tensor:
    """For each target, the mutual information of its y and the weights (Houlsby et al., 2011).

    It is in nats. For classes it is `prediction.epistemic`. For real values it is
    log sd - mean(log noise), which is exact if the predictive law and the noise are normal.

    Examples:
        >>> bk.decisions.bald(posterior.predict(x_test)).topk(5).indices
    """
    if not isinstance(prediction, ClassPrediction | RegressionPrediction):
        raise TypeError(
            f"BALD needs the draws of a Prediction, got {type(prediction).__name__}. Pass "
            "posterior.predict(x)."
        )
    if isinstance(prediction, ClassPrediction):
        return prediction.epistemic
    _check_noise(prediction.noise)
    scores = prediction.mixture.std().log() - prediction.noise.double().log().mean(0)
    return scores.clamp(min=0).to(prediction.mean.dtype)


@torch.no_grad()
def batch_bald(
    posterior: Posterior, x: Any, size: int, *, draws: int | None = None, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    """Choose `size` rows of x that inform together, and not twice alike (Kirsch et al., 2019).

    Returns their places in x, in the order of the greedy choice, and the mutual information of
    the first 1, 2, ... of them. S draws can show at most log S nats, so use many more than
    exp(information). Each row must have one target.

    Examples:
        >>> rows, information = bk.decisions.batch_bald(posterior, x_test, 3, seed=0)
    """
    check_posterior(posterior)
    inputs, seed = as_inputs(x, posterior.bnn.schema.columns), choose_seed(seed)
    check_inputs_finite(inputs)
    if check_count("size", size) > (rows := count_rows(inputs)):
        raise ValueError(f"size is {size}, but x has only {rows} rows to choose from.")
    predictor, convert = posterior.predictor(draws, seed), posterior.bnn.conversion(inputs)
    is_classes = predictor.likelihood.task == "classification"
    parts: list[Tensor] = []
    for _, piece in in_pieces(inputs):
        own = convert(piece)
        part = predictor(own) if is_classes else torch.stack(predictor.with_noise(own), -1)
        if not parts:
            _check_pool(part, rows)
        parts.append(part.flatten(1, -2).cpu().double())
    laws = torch.cat(parts, 1)
    if is_classes:
        return _of_classes(laws, size, torch.Generator().manual_seed(seed))
    return _of_normals(laws[..., 0], laws[..., 1], size)


def _of_classes(probs: Tensor, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """By the chain rule, a row adds H(y | the chosen labels) - H(y | w). `probs` is [S, N, C]."""
    count, _, classes = probs.shape
    aleatoric = torch.special.entr(probs).sum(-1).mean(0)
    # For each labelling of the chosen rows: its probability, and that of each draw given it.
    mass, belief = probs.new_ones(1), probs.new_full((1, count), 1 / count)
    chosen: list[int] = []
    gains = []
    for _ in range(size):
        pieces = probs.split(max(1, _PIECE // (len(mass) * classes)), 1)
        entropies = [mass @ torch.special.entr(belief @ p.flatten(1)) for p in pieces]
        gain = torch.cat(entropies).view(-1, classes).sum(1) - aleatoric
        gain[chosen] = -torch.inf
        chosen.append(int(gain.argmax()))
        gains.append(gain.max())
        own = probs[:, chosen[-1]].T
        joint = (mass[:, None] * (belief @ own.T)).flatten()
        if len(joint) <= _LABELLINGS:
            kept = joint.nonzero()[:, 0]
            mass = joint[kept]
        else:  # systematic resampling
            levels = (torch.arange(_LABELLINGS) + torch.rand((), generator=generator)) / _LABELLINGS
            kept = torch.searchsorted(joint.cumsum(0), levels.double() * joint.sum())
            kept, repeats = kept.clamp(max=len(joint) - 1).unique(return_counts=True)
            mass = repeats.double() / _LABELLINGS
        belief = belief[kept // classes] * own[kept % classes]
        belief /= belief.sum(1, keepdim=True).clamp(min=1e-300)
    return torch.tensor(chosen), torch.stack(gains).clamp(min=0).cumsum(0)


def _of_normals(means: Tensor, noise: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The draws [S, N] as a Gaussian process, which is conditioned on each chosen row in turn."""
    _check_noise(noise)
    root = (means - means.mean(0)) / len(means) ** 0.5  # root' root is the covariance.
    noise_variance, log_noise = noise.square().mean(0), noise.log().mean(0)
    chosen: list[int] = []
    gains = []
    for _ in range(size):
        variance = root.square().sum(0) + noise_variance
        gain = variance.log() / 2 - log_noise
        gain[chosen] = -torch.inf
        chosen.append(row := int(gain.argmax()))
        gains.append(gain.max())
        shrink = variance[row] + (variance[row] * noise_variance[row]).sqrt()  # Potter's update
        root = root - torch.outer(root[:, row], root[:, row] @ root) / shrink
    return torch.tensor(chosen), torch.stack(gains).clamp(min=0).cumsum(0)


def _check_pool(part: Tensor, rows: int) -> None:
    if (targets := part.shape[2:-1].numel()) > 1:
        raise ValueError(f"BatchBALD needs one target a row, and these have {targets}. Use bald.")
    what, fix = f"The draws for {rows:,} rows", "Pass a sample of x, or fewer draws=."
    require_memory(3 * 8 * rows * part[:, 0].numel(), torch.device("cpu"), what, fix)


def _check_noise(noise: Tensor) -> None:
    if not ((noise > 0) & noise.isfinite()).all():
        raise ValueError("BALD needs noise with a finite sd above 0. Use another likelihood.")
