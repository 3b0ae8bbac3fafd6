"""What every likelihood provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from pyro.distributions import TorchDistribution
from torch import Tensor

from bnnkit.data.arrays import column_names
from bnnkit.data.labels import real_targets
from bnnkit.likelihoods.fisher import Fisher
from bnnkit.metrics.mixture import GaussianMixture


@dataclass(frozen=True)
class ScalePrior:
    """log s ~ N(log(median), log_std²), for a positive parameter s of a likelihood.

    Examples:
        >>> bk.likelihoods.ScalePrior(median=0.1, log_std=0.5)
    """

    median: float | tuple[float, ...] = 1.0
    log_std: float = 2.0


class Quantity(NamedTuple):
    """What R̂ compares between the chains."""

    values: Tensor  # [draws, ...]
    magnitude: Tensor  # of the numbers that they were computed from, which sets their rounding
    first: int = 0  # The entries of the last dimension before this one add nothing.


class Likelihood(ABC):
    """The law of a row's targets, given the net's outputs for that row.

    `*sites` are one draw of the likelihood's own sites, in the order of `sites()`.

    Examples:
        >>> isinstance(bnn.likelihood, bk.likelihoods.Likelihood)
        True
    """

    task: ClassVar[str] = "regression"  # or "classification", which needs `log_probs`
    # Whether log_prob is quadratic in the outputs, with at most one site, the log of its sd.
    is_quadratic: ClassVar[bool] = False
    standardize: Any = None  # the scaling of y that the net works in, if any

    def sites(self) -> dict[str, ScalePrior]:
        """What is inferred beside the weights: logs of scales, with one entry per target column."""
        return {}

    def parameters(self, outputs: Tensor, *sites: Tensor) -> tuple[Tensor, ...]:
        """The arguments of `distribution`, each with the rows first: the outputs and the scales."""
        return outputs, *(site.exp().expand(self.target_shape(outputs.shape)) for site in sites)

    @abstractmethod
    def distribution(self, *parameters: Tensor) -> TorchDistribution:
        """The law of y, with one batch entry per target."""

    def law(self, outputs: Tensor, *sites: Tensor) -> TorchDistribution:
        return self.distribution(*self.parameters(outputs, *sites))

    def log_prob(self, outputs: Tensor, y: Tensor, *sites: Tensor) -> Tensor:
        """Log density of each target."""
        return self.law(outputs, *sites).log_prob(y)

    def check_outputs(self, outputs: Tensor) -> None:  # noqa: B027
        """Refuse outputs that are not what this likelihood was told to expect."""

    def target_shape(self, output_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(output_shape)

    def names(self, y: Any, output_shape: Sequence[int]) -> tuple[Any, ...] | None:
        """What the user calls the classes or the target columns, if `y` says."""
        names = column_names(y)
        return names if names is not None and len(names) > 1 else None

    def targets(self, y: Any, output_shape: Sequence[int], names: tuple[Any, ...] | None) -> Tensor:
        """The user's `y`, checked, in the shape that `log_prob` needs."""
        return real_targets(y, self.target_shape(output_shape), names)

    @property
    def is_unscaled(self) -> bool:
        """Whether the net must reach the size of y, though `standardize` could spare it that."""
        return False

    def moments(self, outputs: Tensor, *sites: Any) -> tuple[Tensor, Tensor]:
        """The mean and the sd of each target, in the units of y. The sd broadcasts to the mean."""
        law = self.law(outputs, *sites)
        return law.mean, law.stddev

    def log_probs(self, outputs: Tensor) -> Tensor:
        """For classification: normalised log-probabilities, with the classes last."""
        raise NotImplementedError

    def predictive(self, outputs: Tensor, *sites: Tensor) -> GaussianMixture:
        """For regression: the mixture over outputs [draws, rows, ...], which it may overwrite."""
        raise NotImplementedError

    def quantities(self, prediction: Any, row: int | None) -> dict[str, Quantity]:
        """What R̂ compares on one row of a prediction or, for None, what all rows share."""
        if row is None:
            return {}
        mean, log_noise = prediction.draws[:, row], prediction.noise[:, row].double().log()
        return {
            "mean": Quantity(mean, mean.abs().amax(0)),
            "log_noise": Quantity(log_noise, log_noise.abs().amax(0) + 1),
        }

    def unexplained(self, outputs: Tensor, y: Tensor, *sites: Tensor) -> Tensor:
        """The loss of each column of targets, as a share of the best constant's."""
        return (y - self.moments(outputs, *sites)[0]).square().mean(0) / y.var(0, correction=0)

    def on_logits(self) -> "Likelihood":
        """The same likelihood for `logits(outputs)`, which is what Laplace linearises."""
        return self

    def logits(self, outputs: Tensor, unsquashed: Tensor | None) -> Tensor:
        """The outputs with no bounds. `unsquashed` went into their softmax or sigmoid, if known."""
        return outputs

    def fisher(self, outputs: Tensor, *sites: Tensor) -> Fisher:
        """The information that the targets hold about float64 `logits(outputs)`."""
        raise TypeError(
            f"Laplace needs the curvature of the likelihood, and {type(self).__name__} has no "
            "fisher method. Give it one, or use one of bk.likelihoods."
        )
