"""Maximum-likelihood fits of the independent families to values around zero."""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from bnnkit import priors

DF_RANGE = (1.0, 100.0)  # The upper end stands for a Gaussian.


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
