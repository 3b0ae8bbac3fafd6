"""The Laplace estimate of the marginal likelihood, and the prior and noise that maximise it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

_LOG_RANGE = (math.log(1e-10), math.log(1e14))


@dataclass(frozen=True)
class Evidence:
    """log Z as a function of δ, the precision of the whitened prior, and s, a factor on the noise.

    Attributes:
        eigenvalues: Of the whitened curvature, at s = 1.
        distance: The squared length of the whitened centre.
        log_likelihood: At s = 1.
        residuals: If the noise is inferred, the sum of the squared standardised residuals at s = 1.
        count: Of the targets.
    """

    eigenvalues: Tensor
    distance: float
    log_likelihood: float
    residuals: float | None
    count: int

    def __call__(self, precision: float, noise: float = 1.0) -> float:
        fit = self.log_likelihood
        if self.residuals is not None:
            fit += self.residuals / 2 * (1 - noise**-2) - self.count * math.log(noise)
        volume = float((self.eigenvalues / (precision * noise**2)).log1p().sum())
        return fit - (precision * self.distance + volume) / 2

    def best(self) -> tuple[float, float]:
        """δ and s. For each ratio δ s² of the prior to the data, the best s has a closed form."""

        def at(ratio: float) -> tuple[float, float]:
            if self.residuals is None:
                return ratio, 1.0
            variance = (self.residuals + ratio * self.distance) / self.count
            return ratio / variance, math.sqrt(variance)

        return at(_maximiser(lambda ratio: self(*at(ratio))))

    def best_noise(self, precision: float) -> float:
        return 1.0 if self.residuals is None else _maximiser(lambda noise: self(precision, noise))

    def effective_weights(self, precision: float) -> float:
        """How many directions the data rather than the prior decide."""
        return float((self.eigenvalues / (self.eigenvalues + precision)).sum())


def _maximiser(function: Callable[[float], float]) -> float:
    from scipy.optimize import minimize_scalar

    best = minimize_scalar(
        lambda log: -function(math.exp(log)), bounds=_LOG_RANGE, method="bounded"
    )
    return math.exp(best.x)
