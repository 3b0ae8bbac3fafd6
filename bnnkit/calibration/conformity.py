"""Split conformal prediction (Lei et al., 2018; Sadinle et al., 2019)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bnnkit.calibration.calibrator import class_texts
from bnnkit.checks import listed
from bnnkit.data.weights import apart
from bnnkit.errors import warn
from bnnkit.files import PathLike, Stored, write_stored
from bnnkit.metrics.mixture import check_level
from bnnkit.metrics.probabilities import ClassProbabilities, as_probabilities, weighted_truth
from bnnkit.posterior.prediction import RegressionPrediction

KIND = "conformal"
_SLACK = 1e-9  # so that (n + 1) level counts as a whole number if only rounding says otherwise


@dataclass(frozen=True, eq=False, repr=False)
class Conformal:
    """Held-out scores, which give intervals or label sets at any level. `conformal` makes it.

    Examples:
        >>> conformal = bk.calibration.conformal(posterior.predict(x_val), y_val)
        >>> conformal.sets(posterior.predict(x_test), 0.9).sum(1)  # the size of each set
    """

    scores: Tensor  # [targets, columns], ascending. Those of missing targets come last.
    ranks: Tensor  # how many rows have at most that score
    width: int  # the classes, or 0 for real values
    names: tuple[str, ...] | None  # of the classes or the columns

    def threshold(self, level: float = 0.9) -> Tensor:
        """The ⌈(n + 1) level⌉-th smallest of the n scores, for each column of y."""
        rows = self.ranks[-1].round()
        place = (self.ranks < (rows + 1) * check_level(level) - _SLACK).sum(0, keepdim=True)
        if (place == len(self.scores)).any():
            warn(
                f"A level of {level:g} needs {math.ceil(level / (1 - level) - _SLACK):,} held-out "
                f"rows, and there are {int(rows.min()):,}. So the result holds every value."
            )
        beyond = torch.full_like(self.scores[:1], math.inf)
        return torch.cat([self.scores, beyond]).gather(0, place)[0]

    def interval(self, prediction: Any, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """(low, high), shaped like `prediction.mean`: the mean ± `threshold` sds."""
        if self.width or not isinstance(prediction, RegressionPrediction):
            raise TypeError("Intervals need predictions of real values. For classes, use sets.")
        mean, scale = _centre_and_scale(prediction)
        self._check_like(_columns(mean), self.scores.shape[1], _texts(prediction.columns))
        reach = scale * self.threshold(level)
        return mean - reach, mean + reach

    def sets(self, prediction: Any, level: float = 0.9) -> Tensor:
        """A mask shaped like `prediction.probs`: the classes in each set. A set can be empty."""
        if not self.width or isinstance(prediction, RegressionPrediction):
            raise TypeError("Sets need predictions of classes. For real values, use interval.")
        table = as_probabilities(prediction)
        self._check_like(table.num_classes, self.width, class_texts(table))
        return -table.log_probs.double() <= self.threshold(level)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `bk.load(path)` reads back."""
        tensors = {"scores": self.scores, "ranks": self.ranks}
        write_stored(path, Stored(KIND, tensors, {"width": self.width, "names": self.names}))

    @classmethod
    def restore(cls, stored: Stored) -> "Conformal":
        tensors, width, names = stored.tensors, stored.header["width"], stored.header["names"]
        return cls(tensors["scores"], tensors["ranks"], width, names and tuple(names))

    def __repr__(self) -> str:
        kind = f"classes={self.width}" if self.width else f"targets={self.scores.shape[1]}"
        return f"Conformal(rows={round(float(self.ranks.max()))}, {kind})"

    def _check_like(self, given: int, own: int, names: tuple[str, ...] | None) -> None:
        what = "classes" if self.width else "columns"
        if given != own:
            raise ValueError(f"This was fitted to {own} {what}, but the prediction has {given}.")
        if self.names and names and self.names != names:
            raise ValueError(
                f"This was fitted to the {what} {listed(self.names)}, but the prediction is for "
                f"{listed(names)}. Give the same, in the same order."
            )


def conformal(prediction: Any, y: Any) -> Conformal:
    """Intervals or label sets that hold a new y with at least the stated probability.

    `prediction`, or any classifier's probabilities, must be for rows that the fit has not seen,
    and new rows must come from the same source. The guarantee then holds on average over rows,
    however wrong the model. The score is |y - mean| / sd, or -log p(y).

    Each column of a real-valued y gets its own threshold. Several labels in a row, such as pixels,
    share one, which bounds the expected share of them that is covered.

    A level of 0.9 needs 9 rows, and 0.99 needs 99. With fewer, the result holds every value, with a
    warning. A label set can be empty.

    Examples:
        >>> conformal = bk.calibration.conformal(posterior.predict(x_val), y_val)
        >>> sets = conformal.sets(posterior.predict(x_test), 0.9)
    """
    if apart(y)[1] is not None:
        raise ValueError("The guarantee is for rows that count alike. Pass y without weights.")
    if isinstance(prediction, RegressionPrediction):
        targets, weights = prediction.targets(y)
        mean, scale = _centre_and_scale(prediction)
        scores = (targets.double() - mean).abs() / scale
        columns, width, names = _columns(scores), 0, _texts(prediction.columns)
    else:
        table = as_probabilities(prediction, "prediction")
        # Without the likelihood's class weights, one of which may be zero.
        plain = ClassProbabilities(table.probs, table.log_probs, table.classes, table.index)
        plain.skips_missing = table.skips_missing
        truth, weights = weighted_truth(plain, y)
        scores = -table.log_probs.double().gather(-1, truth.unsqueeze(-1)).squeeze(-1)
        columns, width, names = 1, table.num_classes, class_texts(table)
    is_given = torch.ones_like(scores) if weights is None else (weights > 0).double()
    scores, is_given = (t.reshape(len(scores), -1, columns) for t in (scores, is_given))
    shares = is_given / is_given.sum(1, keepdim=True).clamp(min=1)  # Each row counts once.
    ordered = scores.where(is_given > 0, math.inf).flatten(0, 1).sort(0)
    ranks = shares.flatten(0, 1).gather(0, ordered.indices).cumsum(0)
    return Conformal(ordered.values, ranks, width, names)


def _centre_and_scale(prediction: RegressionPrediction) -> tuple[Tensor, Tensor]:
    """Where the sd is infinite, half the range between the quartiles stands in."""
    mean, sd = prediction.mixture.mean(), prediction.mixture.std()
    if not sd.isfinite().all():
        low, high = prediction.mixture.interval(0.5, noise=True)
        mean = mean.where(sd.isfinite(), (low + high) / 2)
        sd = sd.where(sd.isfinite(), (high - low) / 2)
    return mean, sd.clamp(min=1e-150)


def _columns(values: Tensor) -> int:
    return values.shape[1] if values.ndim == 2 else 1


def _texts(names: tuple[Any, ...] | None) -> tuple[str, ...] | None:
    return names and tuple(map(str, names))
