"""From Gaussian outputs to predictions."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.special import ndtri

from bnnkit.laplace.blocks import Spread
from bnnkit.likelihoods.base import Likelihood
from bnnkit.metrics.mixture import GaussianMixture, check_level
from bnnkit.model.bnn import BNN
from bnnkit.posterior.base import make_prediction, room_for_outputs
from bnnkit.posterior.prediction import ClassPrediction, Prediction, RegressionPrediction, under

MOST_KEPT_DRAWS = 2**26  # numbers. Beyond it, a prediction of classes keeps only their summary.
_MOST_STRATIFIED = 2**22  # normals. Sorting more would take longer than the prediction.

Pieces = Iterable[tuple[Tensor, Spread]]


class GaussianPrediction(RegressionPrediction):
    """One Gaussian per value. Scores and intervals are exact, whatever the number of draws."""

    def __init__(
        self, draws: Tensor, noise: Tensor, mean: Tensor, sd: Tensor, **labels: Any
    ) -> None:
        exact = GaussianMixture(mean.unsqueeze(0), sd.hypot(noise).unsqueeze(0))
        super().__init__(draws, noise, mixture=exact, **labels)
        self._function = mean, sd

    def interval(self, level: float = 0.9, noise: bool = True) -> tuple[Tensor, Tensor]:
        if noise:
            return super().interval(level)
        mean, sd = self._function
        reach = -sd * float(ndtri(torch.tensor((1 - check_level(level)) / 2, dtype=torch.float64)))
        return mean - reach, mean + reach


class SummarisedPrediction(ClassPrediction):
    """Its one draw is the log of the mean probabilities. The entropy is still split."""

    def __init__(self, log_probs: Tensor, aleatoric: Tensor, **labels: Any) -> None:
        super().__init__(log_probs.unsqueeze(0), lambda draws: draws, **labels)
        self._aleatoric, self._epistemic = aleatoric, self.entropy - aleatoric


def default_draws(width: int) -> int:
    """Fewer for very many classes, where each draw costs the square of their number."""
    return 100 if width <= 256 else 32


def shared_normals(
    count: int, width: int, generator: torch.Generator, dtype: torch.dtype
) -> Tensor:
    """[count, width] stand-ins for standard normals, with far less Monte-Carlo error.

    They come in mirrored pairs, each column holds evenly spaced quantiles, and if there are enough
    of them their covariance is exactly the identity.
    """
    pairs = (count + 1) // 2
    if pairs * width > _MOST_STRATIFIED:
        half = torch.randn(pairs, width, generator=generator, device=generator.device, dtype=dtype)
        return torch.cat([half, -half])[:count]
    ranks, signs = torch.rand(2, pairs, width, generator=generator, device=generator.device)
    half = ndtri(0.5 + (ranks.argsort(0).double() + 0.5) / (2 * pairs)).copysign(signs - 0.5)
    half = half / half.square().mean(0).sqrt()
    if pairs >= 4 * width:
        values, vectors = torch.linalg.eigh(half.T @ half / pairs)
        half = half @ (vectors * values.rsqrt()) @ vectors.T
    return torch.cat([half, -half])[:count].to(dtype)


def draws_of(outputs: Tensor, spread: Spread, normals: Tensor) -> Tensor:
    """[draws, *outputs.shape]. Every row gets the same normals, so its batch does not matter."""
    return outputs + spread.deviations(normals)


def probit_of(outputs: Tensor, spread: Spread) -> Tensor:
    """Logits whose softmax approximates the mean of the softmax, as [1, *outputs.shape]."""
    return (outputs / (1 + math.pi / 8 * spread.marginal()).sqrt()).unsqueeze(0)


def exact_moments(
    likelihood: Likelihood, outputs: Tensor, variance: Tensor, sites: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Under a quadratic likelihood: the mean, its sd and the noise sd, in the units of y."""
    mean, noise = likelihood.moments(outputs, *sites)
    information = likelihood.fisher(outputs.double(), mean.new_ones(()), *sites).d
    return mean, (noise * (information * variance).sqrt()).to(mean), noise


def predict(
    bnn: BNN,
    pieces: Pieces,
    rows: int,
    normals: Tensor | None,
    logit_scale: float,
    sites: Sequence[Tensor],
    index: Any,
) -> Prediction:
    """Without `normals`, by the probit link. The likelihood of `bnn` must take logits."""
    likelihood, names = bnn.likelihood, bnn.schema.names
    is_classes = likelihood.task == "classification"
    results: list[Tensor] = []
    start, summarise = 0, False
    for outputs, spread in pieces:
        _check_finite(outputs, spread, start)
        draws = (
            probit_of(outputs, spread) if normals is None else draws_of(outputs, spread, normals)
        )
        parts = [draws.mul_(logit_scale)]
        summarise = is_classes and len(draws) > 1 and rows * draws[:, 0].numel() > MOST_KEPT_DRAWS
        if summarise:
            piece = make_prediction(bnn, draws.cpu(), [], None)
            parts = [piece.log_probs.unsqueeze(0), piece.aleatoric.unsqueeze(0)]
        elif likelihood.is_quadratic:
            parts += [outputs.unsqueeze(0), spread.marginal().unsqueeze(0)]
        results = results or [room_for_outputs(len(part), rows, part[0, 0]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[:, start : start + len(outputs)] = part
        start += len(outputs)
    shape = (rows, *outputs.shape[1:])

    if summarise:
        summary = SummarisedPrediction(results[0][0], results[1][0], classes=names, index=index)
        return under(summary, likelihood, shape)
    if likelihood.is_quadratic:
        draws, noise = likelihood.moments(results[0], *sites)
        mean, sd, _ = exact_moments(likelihood, results[1][0], results[2][0], sites)
        exact = GaussianPrediction(draws, noise, mean, sd, columns=names, index=index)
        return under(exact, likelihood, shape)
    each = [site.expand(len(results[0]), -1) for site in sites]
    prediction = make_prediction(bnn, results[0], each, index)
    if isinstance(prediction, ClassPrediction):
        prediction.split = normals is not None
    return prediction


def _check_finite(outputs: Tensor, spread: Spread, first_row: int) -> None:
    # -inf is a class that is ruled out.
    is_sound = (outputs < math.inf).flatten() & spread.variances.isfinite().flatten()
    if not is_sound.all():
        row = first_row + int((~is_sound).nonzero()[0]) // outputs[0].numel()
        raise ValueError(
            f"The net's output or its variance is not finite for row {row}. Check that this row "
            "is scaled like the training data."
        )
