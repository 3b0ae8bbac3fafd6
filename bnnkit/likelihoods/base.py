"""What every likelihood provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from bnnkit.checks import check_choice, check_positive
from bnnkit.data.arrays import as_tensor, check_finite, column_names, in_column_order
from bnnkit.data.labels import real_targets
from bnnkit.data.weights import SKIP_MISSING, apart, checked_weights, product, refuse_rows
from bnnkit.likelihoods import laws
from bnnkit.likelihoods.fisher import Fisher, ScoreFisher
from bnnkit.metrics.law_mixture import LawMixture
from bnnkit.metrics.mixture import PIECE, Mixture
from bnnkit.runtime import seeded

Names = tuple[Any, ...] | None


@dataclass(frozen=True)
class ScalePrior:
    """log s ~ N(log(median), log_std²), for a positive parameter s of a likelihood.

    Attributes:
        median: In the units of s: one number, or one per target column.
        log_std: Two thirds of the prior lie within a factor of exp(log_std) of the median.

    Examples:
        >>> bk.likelihoods.Gaussian(noise_prior=bk.likelihoods.ScalePrior(0.1, log_std=0.5))
    """

    median: float | tuple[float, ...] = 1.0
    log_std: float = 2.0

    def __post_init__(self) -> None:
        given = np.asarray(self.median)
        medians = tuple(check_positive("median", value) for value in given.ravel().tolist())
        object.__setattr__(self, "median", medians if given.ndim else medians[0])
        object.__setattr__(self, "log_std", check_positive("log_std", self.log_std))

    @classmethod
    def given(cls, name: str, value: Any) -> "ScalePrior | None":
        """An option's value: a prior, None, or a prior's fields as a file holds them."""
        if value is None or isinstance(value, cls):
            return value
        if not isinstance(value, Mapping):
            raise TypeError(
                f"{name} must be one such as bk.likelihoods.ScalePrior(median=0.1, log_std=0.5), "
                f"got {value!r}."
            )
        return cls(**value)


class Quantity(NamedTuple):
    """What R̂ compares between the chains."""

    values: Tensor  # [draws, ...]
    magnitude: Tensor  # of the numbers that they were computed from, which sets their rounding
    first: int = 0  # The entries of the last dimension before this one add nothing.


class Likelihood(ABC):
    """The law of a row's targets, given the net's outputs for that row.

    A subclass needs only `distribution`. All else follows from it, and may be overridden by a
    formula. `*sites` are one draw of the likelihood's own sites, in the order of `sites()`.

    Examples:
        >>> class Robust(bk.likelihoods.Likelihood):
        ...     def sites(self):
        ...         return {"log_scale": bk.likelihoods.ScalePrior()}
        ...
        ...     def distribution(self, outputs, scale):
        ...         return torch.distributions.Laplace(outputs, scale)
        >>> bnn = bk.lift(nn.Linear(4, 1), likelihood=Robust())
    """

    task: ClassVar[str] = "regression"  # or "classification", which needs `log_probs`
    # Whether log_prob is quadratic in the outputs, with at most one site, the log of its sd.
    is_quadratic: ClassVar[bool] = False
    moments_broadcast: ClassVar[bool] = False  # whether `moments` takes draws before the rows
    has_log_link: ClassVar[bool] = False  # whether the net returns the log of y's mean
    standardize: Any = None  # the scaling of y that the net works in, if any
    missing: str = "raise"  # or "skip", which gives NaN targets a weight of 0

    def sites(self) -> dict[str, ScalePrior]:
        """What is inferred beside the weights: logs of scales, with one entry per target column."""
        return {}

    def site_centre(self, name: str, like: Tensor) -> Tensor:
        """The log of a site's prior median, with the dtype and device of `like`."""
        return like.new_tensor(self.sites()[name].median).log().view(-1)

    def parameters(self, outputs: Tensor, *sites: Tensor) -> tuple[Tensor, ...]:
        """The arguments of `distribution`, each with the rows first: the outputs and the scales."""
        return outputs, *(site.exp().expand(self.target_shape(outputs.shape)) for site in sites)

    @abstractmethod
    def distribution(self, *parameters: Tensor) -> Distribution:
        """The law of y, with one batch entry per target."""

    def law(self, outputs: Tensor, *sites: Tensor) -> Distribution:
        return laws.unvalidated(self.distribution, *self.parameters(outputs, *sites))

    def log_prob(self, outputs: Tensor, y: Tensor, *sites: Tensor) -> Tensor:
        """Log density of each target."""
        return self.law(outputs, *sites).log_prob(y)

    def without_empty_rows(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """Outputs of 1 in rows that have no weight. No data holds the net's own back there, and
        the gradient of a density that overflows is NaN even under a weight of 0.
        """
        has_weight = (weights > 0).reshape(len(weights), -1).any(1)
        return torch.where(has_weight.view(-1, *[1] * (outputs.ndim - 1)), outputs, 1.0)

    def check_outputs(self, outputs: Tensor) -> None:  # noqa: B027
        """Refuse outputs that are not what this likelihood was told to expect."""

    def target_shape(self, output_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(output_shape)

    def names(self, y: Any, output_shape: Sequence[int]) -> Names:
        """What the user calls the classes or the target columns, if `y` says."""
        names = column_names(apart(y)[0])
        return names if names is not None and len(names) > 1 else None

    def targets(self, y: Any, output_shape: Sequence[int], names: Names) -> Tensor:
        """The user's `y`, checked, in the shape that `log_prob` needs."""
        targets = real_targets(y, self.target_shape(output_shape), names)
        law, other = (self._example_law(output_shape, value) for value in (1.0, 0.5))
        if repr(law.support) == repr(other.support):  # Else it depends on the outputs.
            allowed: Any = law.support
            rule = f"{type(self).__name__} needs targets in {allowed!r}"
            if allowed is torch.distributions.constraints.nonnegative_integer:
                rule = "Counts are whole numbers from 0"
            fix = "Correct it, or use another likelihood."
            refuse_rows(targets, ~allowed.check(targets), rule, fix)
            # torch counts 0 into the support of Gamma, and 0 and 1 into that of Beta.
            ends = (getattr(allowed, end, math.nan) for end in ("lower_bound", "upper_bound"))
            at_end = torch.stack([targets == end for end in ends]).any(0)
            if not allowed.is_discrete and at_end.any():
                like = laws.mean_and_sd(law, targets)[0]
                terms = [each.log_prob(targets.to(like)).cpu() for each in (law, other)]
                rule = "The law has no finite density at the ends of its range"
                fix = "Move such targets inside it, or use a law that gives them a probability."
                refuse_rows(targets, at_end & ~torch.stack(terms).isfinite().all(0), rule, fix)
        return targets

    def weighted_targets(
        self, y: Any, output_shape: Sequence[int], names: Names
    ) -> tuple[Tensor, Tensor | None]:
        """`targets`, and the weight of each. None stands for weights of 1."""
        (y, given), shape = apart(y), self.target_shape(output_shape)
        y, present = as_tensor(in_column_order(y, names, "y"), "y").cpu(), None
        if (gaps := y.isnan()).any() and self.missing == "skip":
            y, gaps = real_targets(y.masked_fill(gaps, 0), shape), gaps.reshape(shape)
            law = self._example_law(output_shape, 1.0)
            with seeded(0, torch.device("cpu")):
                stand_ins = law.sample().to(y)  # Their density and its gradient are finite.
            for dim in range(len(law.batch_shape), len(shape)):
                gaps = gaps.any(dim, keepdim=True).expand(shape)
            y, present = stand_ins.where(gaps, y), ~gaps
        check_finite(y, "y", fix=SKIP_MISSING if gaps.any() else "")
        weights = None if given is None else checked_weights(given, shape, names)
        return self.targets(y, output_shape, names), product(present, weights)

    @property
    def is_unscaled(self) -> bool:
        """Whether the net must reach the size of y, though `standardize` could spare it that."""
        return False

    def moments(self, outputs: Tensor, *sites: Any) -> tuple[Tensor, Tensor]:
        """The mean and the sd of each target, in the units of y. The sd broadcasts to the mean."""
        return laws.mean_and_sd(self.law(outputs, *sites), outputs)

    def log_probs(self, outputs: Tensor) -> Tensor:
        """For classification: normalised log-probabilities, with the classes last."""
        raise NotImplementedError

    def weight_of_each_class(self, count: int, names: Names) -> Tensor | None:
        """For classification: how many times a target of each class counts."""
        return None

    def predictive(self, outputs: Tensor, *sites: Tensor) -> Mixture:
        """For regression: the mixture over outputs [draws, rows, ...], which it may overwrite."""
        return self._mixture(outputs, sites, torch.float64)

    def quantities(self, prediction: Any, row: int | None) -> dict[str, Quantity]:
        """What R̂ compares on one row of a prediction or, for None, what all rows share."""
        if row is None:
            return {}
        if self.task == "classification":
            return {"logit": self._centred_logits(prediction, row)}
        mean, log_noise = prediction.draws[:, row], prediction.noise[:, row].double().log()
        found = {"mean": Quantity(mean, mean.abs().amax(0))}
        if log_noise.isfinite().all():
            found["log_noise"] = Quantity(log_noise, log_noise.abs().amax(0) + 1)
        return found

    def unexplained(self, outputs: Tensor, y: Tensor, weights: Tensor, *sites: Tensor) -> Tensor:
        """The loss of each column of targets, as a share of the best constant's."""
        errors = y - self.moments(outputs.to(y.dtype), *sites)[0]
        rows = [0] if y.ndim == 2 else list(range(y.ndim))
        deviations = y - (weights * y).sum(rows) / weights.sum(rows)
        return (weights * errors.square()).sum(rows) / (weights * deviations.square()).sum(rows)

    @property
    def coupled_dim(self) -> int | None:
        """The dimension along which several outputs give one target's law, if it is known."""
        return None

    @property
    def final_activation(self) -> str:
        """What the net itself applies to its logits: "identity", or a torch function's name."""
        return "identity"

    def on_logits(self) -> "Likelihood":
        """The same likelihood for `logits(outputs)`, which is what Laplace linearises."""
        return self

    def logits(self, outputs: Tensor, unsquashed: Tensor | None) -> Tensor:
        """The outputs with no bounds. `unsquashed` went into their softmax or sigmoid, if known."""
        return outputs

    def fisher(self, outputs: Tensor, weights: Tensor, *sites: Tensor) -> Fisher:
        """The information about float64 `logits(outputs)` in targets of these weights."""
        own = [site.to(weights) for site in sites]
        scores = partial(laws.scores, lambda leaf: self.law(leaf, *own), outputs, weights)
        return ScoreFisher(outputs, scores)

    def options(self) -> dict[str, Any] | None:
        """The JSON keywords that build it again. None if it holds code, which files cannot."""
        return None

    def _centred_logits(self, prediction: Any, row: int) -> Quantity:
        outputs = prediction.draws[:, row].double()
        # Without the floor, a class masked by -inf or -1e9 would swamp the centring.
        floor = math.log(torch.finfo(prediction.probs.dtype).tiny)
        log_probs = self.log_probs(outputs).clamp(min=floor)
        logits = log_probs - log_probs.mean(-1, keepdim=True)
        first = int(logits.shape[-1] == 2)  # Of two centred logits, one only mirrors the other.
        return Quantity(logits, outputs.max().abs() + log_probs.abs().max(), first)

    def _example_law(self, output_shape: Sequence[int], value: float) -> Distribution:
        return self.law(torch.full(output_shape, value), *(torch.zeros(1) for _ in self.sites()))

    def _mixture(self, outputs: Tensor, sites: Sequence[Tensor], dtype: torch.dtype) -> Mixture:
        shape = (len(outputs), *self.target_shape(outputs.shape[1:]))
        arguments = [outputs, *(site.expand(shape) for site in sites)]
        mean, sd = outputs.new_empty(shape), outputs.new_empty(shape)
        step = max(1, PIECE // outputs[:, 0].numel())
        for pieces in zip(*(t.split(step, 1) for t in (mean, sd, *arguments)), strict=True):
            moments = self.moments(*(piece.flatten(0, 1) for piece in pieces[2:]))
            for piece, values in zip(pieces, moments, strict=False):
                piece.copy_(values.expand_as(moments[0]).reshape(piece.shape))
        return LawMixture(mean, sd, self.law, arguments, dtype)


@dataclass(frozen=True, repr=False)
class BuiltIn(Likelihood):
    """A likelihood that is a value. Keywords at their defaults stay out of its text and files."""

    missing: str = field(default="raise", kw_only=True)

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, ("raise", "skip"))

    def without_empty_rows(self, outputs: Tensor, weights: Tensor) -> Tensor:
        return outputs  # These densities overflow only once the net has run away.

    def options(self) -> dict[str, Any] | None:
        return {name: value for name, value in asdict(self).items() if name in self._stated()}

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._stated())
        return f"{type(self).__name__}({options})"

    def _stated(self) -> list[str]:
        ordered = sorted(fields(self), key=lambda f: bool(f.kw_only))
        return [f.name for f in ordered if not f.kw_only or getattr(self, f.name) != f.default]
