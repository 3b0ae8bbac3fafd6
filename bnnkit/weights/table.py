"""The table of weight statistics."""

from typing import Any

import numpy as np
import pandas as pd

from bnnkit import priors
from bnnkit.weights import covariance
from bnnkit.weights.fitting import Fits
from bnnkit.weights.tensors import TrainedNets, parameters_of

_COLUMNS = (
    *("layer", "shape", "values", "zeros", "mean", "spread", "gain", "kurtosis", "df", "scale"),
    *("log_lik_gaussian", "log_lik_laplace", "log_lik_student_t", "log_lik_matern"),
    *("lengthscale", "tap_correlation", "input_correlation", "output_correlation", "family"),
)


def weight_statistics(trained_nets: TrainedNets) -> pd.DataFrame:
    """The spread, tails and correlations of each parameter, with the nets' values pooled.

    Args:
        trained_nets: A net, a list of nets of one architecture, or the result of `bk.train`.

    Returns:
        One row per parameter, under its name, and NaN where a column does not apply. `spread` is
        the root mean square around the prior's centre, and `gain` its ratio to the default std.
        `kurtosis` is the excess over a Gaussian's. `df` and `scale` are the fitted Student-t's,
        `lengthscale` is the fitted Matérn-½'s, and `log_lik_*` are in nats per weight. `family`
        is what `fit_priors` chooses.

    Examples:
        >>> bk.weight_statistics(bk.train(bnn, (x, y), members=5))[["spread", "df", "family"]]
    """
    rows = {name: _row(Fits(parameter)) for name, parameter in parameters_of(trained_nets).items()}
    index = pd.Index(list(rows), name="parameter")
    return pd.DataFrame(list(rows.values()), index=index, columns=list(_COLUMNS))


def _row(fits: Fits) -> dict[str, Any]:
    parameter, values = fits.parameter, fits.values
    row = {
        "layer": type(parameter.layer).__name__,
        "shape": parameter.shape,
        "values": values.size,
        "zeros": 1 - values.size / max(1, fits.deviations.size),
        "mean": parameter.role.centre + (values.mean() if values.size else 0.0),
        "spread": fits.spread,
        "gain": fits.spread / parameter.role.std,
        "family": fits.family,
    }
    if not fits.families:
        return row
    squares = (values - values.mean()) ** 2
    row["kurtosis"] = np.mean((squares / squares.mean()) ** 2) - 3
    for name, (prior, log_likelihood) in fits.families.items():
        row[f"log_lik_{name}"] = log_likelihood
        if isinstance(prior, priors.StudentT):
            row |= {"df": prior.df, "scale": prior.scale}
        elif isinstance(prior, priors.Matern):
            row["lengthscale"] = prior.lengthscale
    if fits.tap_covariance is not None and (kernel := parameter.role.kernel):
        row["tap_correlation"] = covariance.neighbour_correlation(fits.tap_covariance, kernel)
    if fits.filters is not None:
        for side in ("input", "output"):
            units = covariance.by_unit(fits.filters, f"{side}s")
            row[f"{side}_correlation"] = covariance.unit_correlation(units)
    return row
