"""Maximum-likelihood fits of the families of priors, and the correlations of weights.

Filters are [nets, outputs, inputs, taps].
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special

from bnnkit import priors

DF_RANGE = (1.0, 100.0)  # The upper end stands for a Gaussian.
LENGTHSCALE_RANGE = (0.1, 100.0)  # in pixels. The lower end stands for independent taps.
MOST_TAPS = 1024


class Fit(NamedTuple):
    """A fitted prior, and its log-likelihood per value."""

    prior: priors.Prior
    log_likelihood: float


def fit_independent(values: np.ndarray) -> dict[str, Fit]:
    """Each family's fit to `values`, none of which is zero."""
    return {
        "gaussian": _gaussian(values),
        "laplace": _laplace(values),
        "student_t": _student_t(values),
    }


def _gaussian(values: np.ndarray) -> Fit:
    variance = float(np.mean(values**2))
    return Fit(priors.Gaussian(variance**0.5), -0.5 * math.log(2 * math.pi * math.e * variance))


def _laplace(values: np.ndarray) -> Fit:
    scale = float(np.mean(np.abs(values)))
    return Fit(priors.Laplace(math.sqrt(2) * scale), -math.log(2 * math.e * scale))


def _student_t(values: np.ndarray) -> Fit:
    unit = float(np.median(np.abs(values)))
    squares = (values / unit) ** 2

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the mean log density, and its gradient in (log df, log scale)."""
        df, scale = np.exp(point)
        ratios = squares / (df * scale**2)
        log_term, share = np.log1p(ratios).mean(), (ratios / (1 + ratios)).mean()
        constant = special.betaln(df / 2, 0.5) + 0.5 * math.log(df)
        by_scale = 1 - (df + 1) * share
        digammas = special.digamma(df / 2) - special.digamma((df + 1) / 2)
        by_df = (df * (digammas + log_term) + by_scale) / 2
        return constant + point[1] + (df + 1) / 2 * log_term, np.array([by_df, by_scale])

    best = optimize.minimize(
        loss,
        [math.log(5.0), 0.3],
        jac=True,
        method="L-BFGS-B",
        bounds=[np.log(DF_RANGE), (-100, 100)],
        options={"ftol": 1e-13, "gtol": 1e-8},
    )
    df, scale = np.exp(best.x)
    prior = priors.StudentT(float(np.clip(df, *DF_RANGE)), scale=unit * scale)
    return Fit(prior, -float(best.fun) - math.log(unit))


def live_filters(filters: np.ndarray) -> np.ndarray:
    """[filters, taps], without those that are all zero."""
    flat = filters.reshape(-1, filters.shape[-1])
    return flat[flat.any(axis=1)]


def tap_covariance(filters: np.ndarray) -> np.ndarray:
    """The mean of w w' over the filters."""
    flat = live_filters(filters)
    return flat.T @ flat / len(flat)


def neighbour_correlation(covariance: np.ndarray, kernel: tuple[int, ...]) -> float:
    """The covariance of taps one pixel apart, over their variance."""
    first, second = np.nonzero(_distances(kernel) == 1)
    variance = covariance.diagonal()[first].mean()
    return float(covariance[first, second].mean() / variance)


def fit_matern(covariance: np.ndarray, kernel: tuple[int, ...]) -> tuple[priors.Matern, float]:
    """The likeliest Matérn-½ prior, and the nats per filter that it gains on a Gaussian."""
    distances, taps = _distances(kernel), len(covariance)

    def profile(log_lengthscale: float) -> tuple[float, float]:
        """The best variance, and minus twice the log-likelihood with it, up to a constant."""
        factor = linalg.cho_factor(np.exp(-distances / math.exp(log_lengthscale)))
        variance = np.trace(linalg.cho_solve(factor, covariance)) / taps
        return variance, taps * math.log(variance) + 2 * np.log(factor[0].diagonal()).sum()

    # The likelihood is flat at short lengthscales, where a search alone would lose its way.
    grid = np.log(np.geomspace(*LENGTHSCALE_RANGE, num=8))
    nearest = int(np.argmin([profile(point)[1] for point in grid]))
    bounds = grid[max(nearest - 1, 0)], grid[min(nearest + 1, len(grid) - 1)]
    best = optimize.minimize_scalar(lambda u: profile(u)[1], bounds=bounds, method="bounded")
    variance, loss = profile(best.x)
    gain = (taps * math.log(np.trace(covariance) / taps) - loss) / 2
    return priors.Matern(0.5, math.exp(best.x), std=math.sqrt(variance)), float(gain)


def by_unit(filters: np.ndarray, across: str) -> np.ndarray:
    """The same weights with the "inputs" or the "outputs" in the second place."""
    return filters.swapaxes(1, 2) if across == "inputs" else filters


def unit_correlation(units: np.ndarray) -> float:
    """The root mean square correlation of two units' weights, less what chance gives.

    Each net counts on its own, since hidden units have no common order.
    """
    excesses = [excess for net in units if not math.isnan(excess := _excess(net))]
    return math.sqrt(max(0.0, float(np.mean(excesses)))) if excesses else math.nan


def _excess(units: np.ndarray) -> float:
    """A correlation is a sum of one term per filter. Of its square, keep only the cross terms.

    Those have mean zero if the filters are independent, whatever their tails, scales and taps.
    """
    units = units[units.any(axis=(1, 2))]
    count, others, _ = units.shape
    if count < 2 or others < 2:
        return math.nan
    units = units / np.sqrt((units**2).sum(axis=(1, 2), keepdims=True))
    squares = _gram_norm(units.reshape(count, -1)) - count
    own_terms = _gram_norm(units.swapaxes(0, 1)) - ((units**2).sum(axis=2) ** 2).sum()
    return float(squares - own_terms) / (count * (count - 1))


def _gram_norm(matrices: np.ndarray) -> float:
    """Σ |A A'|², through whichever of A A' and A' A is smaller."""
    if matrices.shape[-2] > matrices.shape[-1]:
        matrices = matrices.swapaxes(-1, -2)
    return float(((matrices @ matrices.swapaxes(-1, -2)) ** 2).sum())


def _distances(kernel: tuple[int, ...]) -> np.ndarray:
    taps = np.array(list(np.ndindex(*kernel)))
    return np.linalg.norm(taps[:, None] - taps, axis=-1)
