"""A fitted calibration map: applying it, saving it and loading it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bnnkit.checks import listed
from bnnkit.data.arrays import as_tensor, is_pandas
from bnnkit.files import PathLike, Stored, blaming_damage, read_stored, write_stored
from bnnkit.metrics.probabilities import ClassProbabilities, as_probabilities
from bnnkit.posterior.prediction import ClassPrediction, Prediction

KIND = "calibration"

_MASKED = -5e3  # Lower log-probabilities come from masks such as -1e4 or -1e9, and mean zero.


@dataclass(frozen=True, eq=False, repr=False)
class Calibrator:
    """The map p -> softmax(weight @ log p + bias), from `temperature`, `vector` or `dirichlet`.

    Called on probabilities, it returns them in the same form. Called on a `Prediction`, it returns
    a `Prediction` with the same labels and index.

    Examples:
        >>> cal = bk.calibration.dirichlet(posterior.predict(x_val), y_val)
        >>> bk.evaluate(cal(posterior.predict(x_test)), y_test)
    """

    method: str
    bias: Tensor  # [C]
    strengths: dict[str, float]  # of the penalties
    classes: tuple[str, ...] | None  # the user's labels, as text
    _slope: Tensor  # the weight: [C, C], or just its diagonal
    _log_zero: float  # what stands in for log 0

    @property
    def weight(self) -> Tensor:
        """[C, C]: entry (i, j) is how much log p of class j adds to the new logit of class i."""
        return self._slope if self._slope.ndim == 2 else self._slope.diag()

    @property
    def temperature(self) -> float:
        """What temperature scaling divides by. Above 1, the classifier was overconfident."""
        if self.method != "temperature":
            raise AttributeError(f"{self.method} calibration has no one temperature. See `weight`.")
        return 1 / float(self._slope[0])

    def __call__(self, probs: Any) -> Any:
        table = as_probabilities(probs)
        self._check_classes(table)
        z = finite_logs(table, self._log_zero)
        logits = (z @ self._slope.T if self._slope.ndim == 2 else z * self._slope) + self.bias
        if isinstance(probs, Prediction):
            return ClassPrediction(
                logits.log_softmax(-1).to(table.probs.dtype)[None],
                lambda log_probs: log_probs,
                classes=table.classes,
                index=table.index,
                split=False,
            )
        return _in_the_form_of(probs, logits.softmax(-1).to(table.probs.dtype))

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `bk.load(path)` reads back."""
        header = {
            "method": self.method,
            "strengths": self.strengths,
            "classes": self.classes,
            "log_zero": self._log_zero,
        }
        write_stored(path, Stored(KIND, {"slope": self._slope, "bias": self.bias}, header))

    @classmethod
    def restore(cls, stored: Stored) -> "Calibrator":
        """Rebuild a calibrator from the content of its file."""
        if stored.kind != KIND:
            raise ValueError(
                f"This file holds {stored.kind!r}, not a calibration. Use bk.load(path, net)."
            )
        header = stored.header
        return cls(
            header["method"],
            stored.tensors["bias"],
            header["strengths"],
            header["classes"] and tuple(header["classes"]),
            stored.tensors["slope"],
            header["log_zero"],
        )

    def __repr__(self) -> str:
        numbers = {"t": self.temperature} if self.method == "temperature" else self.strengths
        details = "".join(f", {name}={value:.3g}" for name, value in numbers.items())
        return f"Calibrator({self.method!r}, classes={len(self.bias)}{details})"

    def _check_classes(self, table: ClassProbabilities) -> None:
        if table.num_classes != len(self.bias):
            raise ValueError(
                f"This calibration was fitted to {len(self.bias)} classes, but the probabilities "
                f"have {table.num_classes}. Give (rows, {len(self.bias)}), even for one row."
            )
        if self.classes and table.classes and self.classes != class_texts(table):
            raise ValueError(
                f"This calibration was fitted to the classes {listed(self.classes)}, but the "
                f"probabilities are for {listed(table.classes)}. Give the same, in the same order."
            )


def load(path: PathLike) -> Calibrator:
    """Read the file that `Calibrator.save` wrote.

    Examples:
        >>> cal.save("calibration.safetensors")
        >>> cal = bk.calibration.load("calibration.safetensors")
    """
    stored = read_stored(path)
    with blaming_damage(path, stored):
        return Calibrator.restore(stored)


def class_texts(table: ClassProbabilities) -> tuple[str, ...] | None:
    return table.classes and tuple(map(str, table.classes))


def choose_log_zero(table: ClassProbabilities) -> float:
    """A zero means "less than this classifier can express": half of the least that it did."""
    least = float(table.log_probs[table.log_probs > _MASKED].min())
    return min(least - math.log(2), math.log(1e-3))


def finite_logs(table: ClassProbabilities, log_zero: float) -> Tensor:
    """Log-probabilities in float64. Zeros become finite, and stay the least of their row."""
    z = table.log_probs.double()
    zero = z <= _MASKED
    below_the_row = z.masked_fill(zero, 0).amin(-1, keepdim=True) - math.log(2)
    return torch.where(zero, below_the_row.clamp(max=log_zero), z)


def _in_the_form_of(given: Any, probs: Tensor) -> Any:
    shape = as_tensor(given, "probs").shape
    if shape != probs.shape:  # one column, for class 1 out of two
        probs = probs[:, 1].reshape(shape)
    if isinstance(given, Tensor):
        return probs.to(given.device)
    if is_pandas(given):
        return type(given)(probs.numpy(), *given.axes)
    return probs.numpy()
