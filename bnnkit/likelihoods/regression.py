"""Likelihoods of real-valued targets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional

from bnnkit.checks import check_positive
from bnnkit.data.arrays import as_tensor, check_finite, constant
from bnnkit.likelihoods.base import Likelihood, Quantity, ScalePrior
from bnnkit.likelihoods.fisher import Fisher, in_runs
from bnnkit.metrics.mixture import PIECE, GaussianMixture

_SMALLEST_SCALE = 1e-6


@dataclass(frozen=True)
class Scaling:
    """y = mean + std * z, with one entry per target column or one for all."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, y: Any) -> "Scaling":
        """From the training targets, or from its own fields as a file holds them."""
        if isinstance(y, Mapping) and y.keys() == {"mean", "std"}:
            return cls(tuple(y["mean"]), tuple(y["std"]))
        targets = as_tensor(y, "standardize").double()
        check_finite(targets, "standardize")
        if targets.ndim == 0 or len(targets) < 2:
            raise ValueError(f"standardize takes the training targets, y_train, got {y!r}.")
        columns = targets if targets.ndim == 2 else targets.reshape(-1, 1)
        std = columns.std(0, correction=0)
        if (std == 0).any():
            raise ValueError(
                f"Column {int(std.argmin())} of standardize is constant, so it has no scale. "
                "Drop that target."
            )
        return cls(tuple(columns.mean(0).tolist()), tuple(std.tolist()))

    def __repr__(self) -> str:
        mean, std = (", ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        return f"Scaling(mean=[{mean}], std=[{std}])"


class Regression(Likelihood):
    def __post_init__(self) -> None:
        if self.standardize is not None and not isinstance(self.standardize, Scaling):
            object.__setattr__(self, "standardize", Scaling.of(self.standardize))

    @property
    def scaling(self) -> Scaling:
        return self.standardize or Scaling()

    @property
    def is_unscaled(self) -> bool:
        return self.standardize is None

    def check_outputs(self, outputs: Tensor) -> None:
        self._check_columns("standardize", self.scaling.std, outputs)

    def log_prob(self, outputs: Tensor, y: Tensor, log_noise: Tensor | None = None) -> Tensor:
        mean, noise = self.moments(outputs, log_noise)
        return -0.5 * ((y - mean) / noise).square() - (noise.log() + 0.5 * math.log(2 * math.pi))

    def parameters(self, outputs: Tensor, log_noise: Tensor | None = None) -> tuple[Tensor, ...]:
        mean, noise = self.moments(outputs, log_noise)
        return mean, noise.expand_as(mean)

    def distribution(self, *parameters: Tensor) -> dist.Normal:
        mean, noise = parameters
        return dist.Normal(mean, noise)

    def _precision(self, outputs: Tensor, *sites: Tensor) -> Tensor:
        """Of each target, in the units of the net."""
        mean, noise = self.moments(outputs, *sites)
        return (constant(self.scaling, "std", outputs) / noise).square().expand_as(mean)

    def _in_units_of_y(self, z: Tensor) -> Tensor:
        if self.scaling == Scaling():
            return z
        return z * constant(self.scaling, "std", z) + constant(self.scaling, "mean", z)

    def _check_columns(self, name: str, values: Sequence[float], outputs: Tensor) -> None:
        shape = self.target_shape(outputs.shape)
        if len(values) > 1 and shape[1:] != (len(values),):
            raise ValueError(
                f"{name} has {len(values)} columns, but the net predicts targets of shape "
                f"{shape}. Give one column per target."
            )


@dataclass(frozen=True)
class Gaussian(Regression):
    """Normal noise of the same size on every row.

    Attributes:
        std: The noise sd in the units of y: one number, or one per target column. None infers it
            per column, as the site "log_noise".
        standardize: The training targets. The net then works on their z-scores, while all that
            you pass and get back stays in the units of y.

    Examples:
        >>> bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian(standardize=y_train))
    """

    is_quadratic = True
    std: float | Sequence[float] | None = None
    standardize: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.std is not None:
            given = as_tensor(self.std, "std").flatten().tolist()
            stds = tuple(check_positive("std", std) for std in given)
            object.__setattr__(self, "std", stds[0] if len(stds) == 1 else stds)

    def sites(self) -> dict[str, ScalePrior]:
        """Vague, and in the units of y."""
        median = tuple(std / math.e for std in self.scaling.std) if self.standardize else 1 / math.e
        return {"log_noise": ScalePrior(median)} if self.std is None else {}

    def moments(self, outputs: Tensor, log_noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        noise = constant(self, "std", outputs) if log_noise is None else log_noise.exp()
        return self._in_units_of_y(outputs), noise

    def predictive(self, outputs: Tensor, *sites: Tensor) -> GaussianMixture:
        for part in _in_pieces(outputs):
            mean, noise = self.moments(part, *sites)  # The noise is the same on every row.
            part.copy_(mean)
        return GaussianMixture(outputs, noise.clone())

    def quantities(self, prediction: Any, row: int | None) -> dict[str, Quantity]:
        found = super().quantities(prediction, row or 0)
        kinds = self.sites() if row is None else ["mean"]
        return {kind: found[kind] for kind in kinds}

    def fisher(self, outputs: Tensor, *sites: Tensor) -> Fisher:
        return Fisher(in_runs(self._precision(outputs, *sites)))

    def check_outputs(self, outputs: Tensor) -> None:
        super().check_outputs(outputs)
        if isinstance(self.std, tuple):
            self._check_columns("std", self.std, outputs)


@dataclass(frozen=True)
class Heteroscedastic(Regression):
    """Normal noise whose size the net predicts for each row.

    For K targets the net returns K means, then K unconstrained values whose softplus is the sd.

    Attributes:
        standardize: As for `Gaussian`.

    Examples:
        >>> bnn = bk.lift(nn.Linear(4, 2), likelihood=bk.likelihoods.Heteroscedastic())
    """

    standardize: Any = None

    def target_shape(self, output_shape: Sequence[int]) -> tuple[int, ...]:
        return (*output_shape[:-1], output_shape[-1] // 2)

    def moments(self, outputs: Tensor, log_noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        mean, raw = outputs.chunk(2, dim=-1)
        noise = (functional.softplus(raw) + _SMALLEST_SCALE) * constant(self.scaling, "std", raw)
        return self._in_units_of_y(mean), noise

    def predictive(self, outputs: Tensor) -> GaussianMixture:
        for part in _in_pieces(outputs):
            part.copy_(torch.cat(self.moments(part), dim=-1))
        return GaussianMixture(*outputs.chunk(2, dim=-1))

    def fisher(self, outputs: Tensor) -> Fisher:
        precision, slope = self._precision(outputs), outputs.chunk(2, dim=-1)[1].sigmoid()
        return Fisher(in_runs(torch.cat([precision, 2 * slope.square() * precision], dim=-1)))

    def check_outputs(self, outputs: Tensor) -> None:
        if outputs.ndim < 2 or outputs.shape[-1] % 2:
            raise ValueError(
                "Heteroscedastic needs K means and then K scales, but the net returns shape "
                f"{tuple(outputs.shape)}. Give it two outputs per target."
            )
        super().check_outputs(outputs)


def _in_pieces(outputs: Tensor) -> tuple[Tensor, ...]:
    return outputs.split(max(1, PIECE // outputs[:, 0].numel()), dim=1)
