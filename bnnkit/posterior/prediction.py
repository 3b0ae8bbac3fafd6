"""What a posterior says about new rows: class probabilities, or a distribution of real values."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from bnnkit.data.arrays import padded
from bnnkit.data.labels import warn_if_reordered
from bnnkit.data.weights import apart, check_some_weight
from bnnkit.likelihoods import Gaussian, Likelihood
from bnnkit.metrics.mixture import PIECE, GaussianMixture, Mixture, check_level
from bnnkit.metrics.probabilities import ClassProbabilities, class_names, entropy_of

if TYPE_CHECKING:
    import pandas as pd

_ATTRIBUTES = {
    "classification": "probs, log_probs, labels, confidence, entropy, aleatoric, epistemic",
    "regression": "mean, std, interval, noise",
}


class Prediction(ABC):
    """The result of `posterior.predict(x)`. Its tensors are on the CPU.

    For classes it has `probs`, `log_probs`, `labels`, `confidence`, `entropy`, `aleatoric` and
    `epistemic`. For real values it has `mean`, `std` and `interval`. Both have `draws`, the net's
    outputs as [draws, rows, ...], and `to_frame`.

    Examples:
        >>> prediction = samples.predict(x_test)
        >>> prediction.to_frame().nlargest(5, "epistemic")
    """

    task: ClassVar[str]

    def __init__(self, draws: Tensor, index: Any) -> None:
        if draws.ndim < 2 or draws.numel() == 0:
            raise ValueError(
                "A prediction needs at least one draw and one row, as [draws, rows, ...], "
                f"got shape {tuple(draws.shape)}."
            )
        if index is not None and len(index) != draws.shape[1]:
            raise ValueError(f"The index has {len(index)} rows and the draws {draws.shape[1]}.")
        self.draws = draws.detach()
        self.index = index
        self._dtype = torch.promote_types(draws.dtype, torch.float32)

    @abstractmethod
    def to_frame(self) -> "pd.DataFrame":
        """A table with the index that x had."""

    def __len__(self) -> int:
        return self.draws.shape[1]

    def __getattr__(self, name: str) -> Any:
        for task, names in _ATTRIBUTES.items():
            if task != self.task and name in names.split(", "):
                raise AttributeError(
                    f"`{name}` belongs to {task}, and this is a {self.task} prediction, which has "
                    f"{_ATTRIBUTES[self.task]}. The likelihood given to `lift` decides."
                )
        raise AttributeError(f"A prediction has no attribute {name!r}.")

    def _pieces(self) -> list[slice]:
        """Runs of draws, each small enough for its temporaries not to matter."""
        step = max(1, PIECE // self.draws[0].numel())
        return [slice(start, start + step) for start in range(0, len(self.draws), step)]


class ClassPrediction(Prediction, ClassProbabilities):
    """Class probabilities averaged over the draws.

    Attributes:
        probs: [N, ..., C], and `log_probs` likewise.
        classes: Your label for each of the C columns, or None if the labels are indices.
    """

    task = "classification"

    def __init__(
        self,
        draws: Tensor,
        to_log_probs: Callable[[Tensor], Tensor],
        *,
        classes: Sequence[Any] | None = None,
        index: Any = None,
        split: bool = True,
    ) -> None:
        """`to_log_probs` turns raw outputs [s, N, ...] into log-probabilities [s, N, ..., C].

        `split=False` marks draws that are an average already, whose entropy cannot be split.
        """
        Prediction.__init__(self, draws, index)
        log_total = torch.tensor(-math.inf, dtype=torch.float64)
        total_entropy = torch.tensor(0.0, dtype=torch.float64)
        for piece in self._pieces():
            # -inf is a probability of zero. NaN and +inf both fail this comparison.
            _require(self.draws[piece] < math.inf, piece, "The net's output is not finite")
            log_probs = to_log_probs(self.draws[piece].to(self._dtype)).double()
            _require(log_probs < math.inf, piece, "The net's output gives no probabilities")
            log_total = torch.logaddexp(log_total, log_probs.logsumexp(0))
            total_entropy = total_entropy + entropy_of(log_probs).sum(0)
        log_mean = (log_total - math.log(len(draws))).clamp_(max=0)
        if classes is not None and len(classes) != log_mean.shape[-1]:
            raise ValueError(
                f"There are {len(classes)} class labels for {log_mean.shape[-1]} probabilities."
            )
        ClassProbabilities.__init__(
            self,
            log_mean.exp().to(self._dtype),
            log_mean.to(self._dtype),
            None if classes is None else tuple(classes),
            index,
        )
        self.split = split
        self._aleatoric = (total_entropy / len(draws)).to(self._dtype)
        self._epistemic = (entropy_of(log_mean) - total_entropy / len(draws)).to(self._dtype)

    @property
    def aleatoric(self) -> Tensor:
        """Mean entropy of the single draws, [N, ...]: the uncertainty that more data would keep."""
        self._require_split()
        return self._aleatoric

    @property
    def epistemic(self) -> Tensor:
        """`entropy - aleatoric`, [N, ...]: how much the draws disagree, at most log(draws)."""
        self._require_split()
        return self._epistemic.clamp(min=0)

    def to_frame(self) -> "pd.DataFrame":
        """The label, the confidence, the entropies and a column `p(class)` for each class.

        With several labels per row, the index gains a level for their position.
        """
        columns = {"label": self.labels, "confidence": self.confidence, "entropy": self.entropy}
        if self.split:
            columns |= {"aleatoric": self.aleatoric, "epistemic": self.epistemic}
        columns |= {f"p({name})": self.probs[..., c] for c, name in enumerate(class_names(self))}
        return _frame(columns, self.index)

    def __repr__(self) -> str:
        return (
            f"Prediction(rows={len(self)}, classes={self.num_classes}, draws={len(self.draws)}, "
            f"mean confidence={float(self.confidence.mean()):.3f})"
        )

    def _require_split(self) -> None:
        if not self.split:
            raise ValueError(
                "Splitting the entropy needs separate draws, and this prediction holds only their "
                "average, as after calibration or the probit link. Use `entropy`, the prediction "
                'from before calibration, or link="mc".'
            )


class RegressionPrediction(Prediction):
    """For each value, the equal mixture of the laws that the draws give it, in the units of y.

    `draws` are their means and `noise` their sds. Without `mixture`, they are Gaussian.
    """

    task = "regression"
    likelihood: Likelihood = Gaussian()  # which checks the y that it is scored against
    output_shape: tuple[int, ...] | None = None  # of the net, where it is not that of the targets

    def __init__(
        self,
        draws: Tensor,
        noise: Tensor | float,
        *,
        mixture: Mixture | None = None,
        columns: Sequence[Any] | None = None,
        index: Any = None,
    ) -> None:
        super().__init__(draws, index)
        self.noise = torch.as_tensor(noise, dtype=self._dtype).detach().expand_as(draws)
        self.columns = None if columns is None else tuple(columns)
        self.mixture = mixture or GaussianMixture(self.draws, self.noise)
        is_normal = isinstance(self.mixture, GaussianMixture)
        for piece in self._pieces():
            # Another law may have a mean that overflows, though its arguments are sound.
            outputs = getattr(self.mixture, "arguments", [self.draws])[0]
            _require(outputs[piece].isfinite(), piece, "The net's output is not finite")
            sd = self.noise[piece]
            is_sound = (sd > 0) & (sd < math.inf) if is_normal else ~(sd < 0)
            _require(is_sound, piece, "The noise is not positive and finite")

    def targets(self, y: Any) -> tuple[Tensor, Tensor | None]:
        """`y`, checked and shaped like `mean`, and the weight of each value or None."""
        warn_if_reordered(self.index, apart(y)[0])
        shape = self.output_shape or self.mixture.shape
        targets, weights = self.likelihood.weighted_targets(y, shape, self.columns)
        if weights is not None:
            check_some_weight(float(weights.sum()))
        return targets, weights

    @cached_property
    def mean(self) -> Tensor:
        """The predictive mean, shaped like the net's output."""
        return self.mixture.mean().to(self._dtype)

    @cached_property
    def std(self) -> Tensor:
        """The predictive standard deviation: the spread of the draws and the noise together."""
        return self.mixture.std().to(self._dtype)

    def interval(self, level: float = 0.9, noise: bool = True) -> tuple[Tensor, Tensor]:
        """The central interval (low, high) that holds a new y with probability `level`.

        With `noise=False` it holds the underlying function, by the quantiles of the draws.
        For counts, the ends are whole numbers and the probability is at least `level`.
        The quantiles are exact, except for a `Custom` law with no `cdf`, which is sampled.

            low, high = prediction.interval(0.95)
        """
        low, high = self.mixture.interval(check_level(level), noise=noise)
        return low.to(self._dtype), high.to(self._dtype)

    def to_frame(self, *, level: float = 0.9) -> "pd.DataFrame":
        """Columns `mean`, `std`, `low` and `high`, the last two from `interval(level)`.

        With several targets per row, the index gains a level for them.
        """
        low, high = self.interval(level)
        columns = {"mean": self.mean, "std": self.std, "low": low, "high": high}
        return _frame(columns, self.index, self.columns)

    def __repr__(self) -> str:
        return (
            f"Prediction(rows={len(self)}, targets={self.mean[0].numel()}, "
            f"draws={len(self.draws)}, mean std={float(self.std.mean()):.3g})"
        )


def under(prediction: Prediction, likelihood: Any, output_shape: Sequence[int]) -> Prediction:
    """The prediction, set to read the y that it is scored against as the likelihood does."""
    if isinstance(prediction, ClassPrediction):
        prediction.skips_missing = likelihood.missing == "skip"
        prediction.class_weight = likelihood.weight_of_each_class(
            prediction.num_classes, prediction.classes
        )
    elif isinstance(prediction, RegressionPrediction):
        prediction.likelihood, prediction.output_shape = likelihood, tuple(output_shape)
    return prediction


def joined(parts: Sequence[Any]) -> Any:
    """One prediction of the rows of several, by the same draws. Shorter rows are padded."""
    whole = copy.copy(parts[0])
    rows_dim = 1 if isinstance(whole, Mixture) else 0
    for name, value in vars(parts[0]).items():
        each: Any = [getattr(part, name) for part in parts]
        if isinstance(value, Tensor):
            each = padded(each, 1 if name in ("draws", "noise") else rows_dim)
        elif isinstance(value, Mixture):
            each = joined(each)
        elif name in ("arguments", "_function"):
            each = [padded(tensors, rows_dim) for tensors in zip(*each, strict=True)]
        elif name in ("shape", "output_shape"):
            rows, *sizes = zip(*each, strict=True)
            each = (sum(rows), *map(max, sizes))
        else:
            continue
        setattr(whole, name, each)
    return whole


def _require(valid: Tensor, piece: slice, problem: str) -> None:
    if not valid.all():
        draw, row = (~valid).nonzero()[0, :2].tolist()
        raise ValueError(
            f"{problem} for row {row} in draw {piece.start + draw}. Check that this row is "
            "scaled like the training data, and that the fit did not diverge."
        )


def _frame(columns: dict[str, Any], index: Any, names: Sequence[Any] | None = None) -> Any:
    """With the user's index, which gains a level if a row has several values."""
    import pandas as pd

    count, *shape = next(iter(columns.values())).shape
    rows = pd.RangeIndex(count) if index is None else index
    if (width := math.prod(shape)) > 1:
        levels = [rows.repeat(width).get_level_values(level) for level in range(rows.nlevels)]
        outputs = list(names or range(width)) * count
        rows = pd.MultiIndex.from_arrays([*levels, outputs], names=[*rows.names, "output"])
    return pd.DataFrame({name: v.reshape(-1) for name, v in columns.items()}, rows, copy=True)
