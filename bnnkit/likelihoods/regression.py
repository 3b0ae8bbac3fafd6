"""Likelihoods of real-valued targets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional

from bnnkit.checks import check_positive
from bnnkit.data.arrays import as_tensor, check_finite, constant
from bnnkit.data.labels import real_targets
from bnnkit.data.weights import SKIP_MISSING
from bnnkit.likelihoods.base import BuiltIn, Names, Quantity, ScalePrior
from bnnkit.likelihoods.fisher import Fisher
from bnnkit.metrics.mixture import PIECE, GaussianMixture

_SMALLEST_SCALE = 1e-6


@dataclass(frozen=True)
class Scaling:
    """y = mean + std * z, with one entry per target column or one for all."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, y: Any, skip_missing: bool = False) -> "Scaling":
        """From the training targets, or from its own fields as a file holds them."""
        if isinstance(y, Mapping) and y.keys() == {"mean", "std"}:
            return cls(tuple(y["mean"]), tuple(y["std"]))
        targets = as_tensor(y, "standardize").double()
        known = targets[~targets.isnan()] if skip_missing else targets
        check_finite(known, "standardize", fix=SKIP_MISSING if known.isnan().any() else "")
        if targets.ndim == 0 or len(targets) < 2:
            raise ValueError(f"standardize takes the training targets, y_train, got {y!r}.")
        columns = targets if targets.ndim == 2 else targets.reshape(-1, 1)
        mean, std = columns.mean(0), columns.std(0, correction=0)
        if mean.isnan().any():
            mean = columns.nanmean(0)
            std = (columns - mean).square().nanmean(0).sqrt().nan_to_num()
        if (std == 0).any():
            raise ValueError(
                f"Column {int(std.argmin())} of standardize is constant, so it has no scale. "
                "Drop that target."
            )
        return cls(tuple(mean.tolist()), tuple(std.tolist()))

    def __repr__(self) -> str:
        mean, std = (", ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        return f"Scaling(mean=[{mean}], std=[{std}])"


class Regression(BuiltIn):
    """Real values, which the net may predict as z-scores. The noise is normal by default."""

    moments_broadcast = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.standardize is not None and not isinstance(self.standardize, Scaling):
            scaling = Scaling.of(self.standardize, self.missing == "skip")
            object.__setattr__(self, "standardize", scaling)

    @property
    def scaling(self) -> Scaling:
        return self.standardize or Scaling()

    @property
    def is_unscaled(self) -> bool:
        return self.standardize is None

    def check_outputs(self, outputs: Tensor) -> None:
        self._check_columns("standardize", self.scaling.std, outputs)

    def targets(self, y: Any, output_shape: Sequence[int], names: Names) -> Tensor:
        return real_targets(y, self.target_shape(output_shape), names)

    def log_prob(self, outputs: Tensor, y: Tensor, log_noise: Tensor | None = None) -> Tensor:
        mean, noise = self.moments(outputs, log_noise)
        return -0.5 * ((y - mean) / noise).square() - (noise.log() + 0.5 * math.log(2 * math.pi))

    def parameters(self, outputs: Tensor, log_noise: Tensor | None = None) -> tuple[Tensor, ...]:
        mean, noise = self.moments(outputs, log_noise)
        return mean, noise.expand_as(mean)

    def distribution(self, *parameters: Tensor) -> dist.Normal:
        mean, noise = parameters
        return dist.Normal(mean, noise)

    def _precision(self, noise: Tensor) -> Tensor:
        """In the units of the net."""
        return (constant(self.scaling, "std", noise) / noise).square()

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


class Homoscedastic(Regression):
    """Noise of the same size on every row, which is given or inferred."""

    std: Any
    noise_prior: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "noise_prior", ScalePrior.given("noise_prior", self.noise_prior))
        if self.std is not None:
            if self.noise_prior is not None:
                raise ValueError(f"std={self.std} fixes the noise. Drop it, or drop noise_prior.")
            given = as_tensor(self.std, "std").flatten().tolist()
            stds = tuple(check_positive("std", std) for std in given)
            object.__setattr__(self, "std", stds[0] if len(stds) == 1 else stds)

    def sites(self) -> dict[str, ScalePrior]:
        if self.std is not None:
            return {}
        median = tuple(std / math.e for std in self.scaling.std) if self.standardize else 1 / math.e
        return {"log_noise": self.noise_prior or ScalePrior(median)}

    def site_centre(self, name: str, like: Tensor) -> Tensor:
        if self.sites() != Homoscedastic.sites(self) or self.noise_prior:
            return super().site_centre(name, like)
        # To the last bit as in version 1 checkpoints, which hold a checksum of their start.
        return like.new_tensor(self.scaling.std).log() - 1

    def quantities(self, prediction: Any, row: int | None) -> dict[str, Quantity]:
        found = super().quantities(prediction, row or 0)
        kinds = self.sites() if row is None else ["mean"]
        return {kind: found[kind] for kind in kinds if kind in found}

    def check_outputs(self, outputs: Tensor) -> None:
        super().check_outputs(outputs)
        if isinstance(self.std, tuple):
            self._check_columns("std", self.std, outputs)

    def _noise(self, outputs: Tensor, log_noise: Tensor | None) -> Tensor:
        return constant(self, "std", outputs) if log_noise is None else log_noise.exp()


@dataclass(frozen=True, repr=False)
class Gaussian(Homoscedastic):
    """Normal noise of the same size on every row.

    Attributes:
        std: The noise sd in the units of y: one number, or one per target column. None infers it
            per column, as the site "log_noise".
        standardize: The training targets. The net then works on their z-scores, while all that
            you pass and get back stays in the units of y.
        noise_prior: Of inferred noise, in the units of y. None is vague: a median of 0.37 times
            the sd of `standardize`, or of 0.37, and a `log_std` of 2.
        missing: "skip" leaves out targets that are NaN, and keeps the rest of their rows.

    Examples:
        >>> bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian(standardize=y_train))
    """

    is_quadratic = True
    std: float | Sequence[float] | None = None
    standardize: Any = None
    noise_prior: ScalePrior | None = field(default=None, kw_only=True)

    def moments(self, outputs: Tensor, log_noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._in_units_of_y(outputs), self._noise(outputs, log_noise)

    def predictive(self, outputs: Tensor, *sites: Tensor) -> GaussianMixture:
        for part in _in_pieces(outputs):
            mean, noise = self.moments(part, *sites)  # The noise is the same on every row.
            part.copy_(mean)
        return GaussianMixture(outputs, noise.clone())

    def fisher(self, outputs: Tensor, weights: Tensor, *sites: Tensor) -> Fisher:
        return Fisher(weights * self._precision(self.moments(outputs, *sites)[1].double()))


@dataclass(frozen=True, repr=False)
class Heteroscedastic(Regression):
    """Normal noise whose size the net predicts for each row.

    For K targets the net returns K means, then K unconstrained values whose softplus is the sd.

    Attributes:
        standardize: As for `Gaussian`, and so is `missing`.

    Examples:
        >>> bnn = bk.lift(nn.Linear(4, 2), likelihood=bk.likelihoods.Heteroscedastic())
    """

    standardize: Any = None

    @property
    def coupled_dim(self) -> int:
        return -1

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

    def fisher(self, outputs: Tensor, weights: Tensor) -> Fisher:
        precision = weights * self._precision(self.moments(outputs)[1])
        slope = outputs.chunk(2, dim=-1)[1].sigmoid()  # of the softplus
        return Fisher(torch.cat([precision, 2 * slope.square() * precision], dim=-1))

    def check_outputs(self, outputs: Tensor) -> None:
        if outputs.ndim < 2 or outputs.shape[-1] % 2:
            raise ValueError(
                "Heteroscedastic needs K means and then K scales, but the net returns shape "
                f"{tuple(outputs.shape)}. Give it two outputs per target."
            )
        super().check_outputs(outputs)


def _in_pieces(outputs: Tensor) -> tuple[Tensor, ...]:
    return outputs.split(max(1, PIECE // outputs[:, 0].numel()), dim=1)
