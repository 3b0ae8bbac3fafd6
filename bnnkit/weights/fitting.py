"""Each family fitted to each parameter: a table of the fits, and the choice of a prior."""

import dataclasses
import glob
import math
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd

from bnnkit import priors
from bnnkit.errors import warn
from bnnkit.weights import families
from bnnkit.weights.families import Fit, fit_independent
from bnnkit.weights.tensors import Parameter, TrainedNets, parameters_of

FEWEST_VALUES = 8
_MARGIN = 3.0  # nats by which any other family must beat the Gaussian
_SHAPE_PARAMETERS = {"gaussian": 0, "laplace": 0, "student_t": 1, "matern": 1}
_UNEQUAL_SCALES = 1.5  # Two Gaussian nets this far apart pool to a Student-t with df near 17.
_VALUES_TO_COMPARE = 1000
_COLUMNS = (
    *("layer", "shape", "values", "zeros", "mean", "spread", "gain", "kurtosis", "df", "scale"),
    *("log_lik_gaussian", "log_lik_laplace", "log_lik_student_t", "log_lik_matern"),
    *("lengthscale", "tap_correlation", "input_correlation", "output_correlation", "family"),
)


class Fits:
    """Every family fitted to one parameter, and the one that is chosen.

    Attributes:
        values: The deviations that are not zero. Zeros come from pruning or decay, and would
            draw a fitted scale down to nothing.
        families: Empty if the values are too few, or all equal.
    """

    def __init__(self, parameter: Parameter) -> None:
        self.parameter = parameter
        self.deviations = parameter.deviations()
        self.values = self.deviations[self.deviations != 0]
        self.filters = parameter.as_filters(self.deviations) if self.values.size else None
        self.families: dict[str, Fit] = {}
        self.tap_covariance: np.ndarray | None = None
        if self.values.size >= FEWEST_VALUES and np.ptp(self.values) > 0:
            self.families = fit_independent(self.values)
            self._fit_filters()
            self._warn_of_unequal_nets()

    @property
    def spread(self) -> float:
        return math.sqrt(np.mean(self.values**2)) if self.values.size else 0.0

    @property
    def family(self) -> str:
        """The best by Schwarz's criterion, with a head start for the Gaussian."""
        count = self.values.size

        def score(name: str) -> float:
            penalty = _MARGIN * (name != "gaussian") + _SHAPE_PARAMETERS[name] * math.log(count) / 2
            return count * self.families[name].log_likelihood - penalty

        return max(self.families, key=score, default="default")

    @property
    def prior(self) -> priors.Prior:
        if self.families:
            return _rounded(self.families[self.family].prior)
        is_wider = self.spread > self.parameter.role.std
        return _rounded(priors.Gaussian(self.spread if is_wider else None))

    def _fit_filters(self) -> None:
        kernel = self.parameter.role.kernel
        if self.filters is None or kernel is None:
            return
        if 1 < math.prod(kernel) <= families.MOST_TAPS:
            self.tap_covariance = families.tap_covariance(self.filters)
            prior, gain = families.fit_matern(self.tap_covariance, kernel)
            gain *= len(families.live_filters(self.filters)) / self.values.size
            self.families["matern"] = Fit(prior, self.families["gaussian"].log_likelihood + gain)

    def _warn_of_unequal_nets(self) -> None:
        if len(self.deviations) == 1:
            return
        sizes = (np.abs(net[net != 0]) for net in self.deviations)
        medians = [np.median(net) for net in sizes if net.size >= _VALUES_TO_COMPARE]
        if medians and (ratio := max(medians) / min(medians)) > _UNEQUAL_SCALES:
            warn(
                f"{self.parameter.name} is {ratio:.2g} times as wide in one net as in another, and "
                "pooling them makes its tails look heavier. Pass nets that were trained alike."
            )


def fit_priors(trained_nets: TrainedNets) -> dict[str, priors.Prior | None]:
    """The prior that fits each parameter's trained values best, as a mapping for `lift`.

    The candidates are Gaussian, Laplace, Student-t and, for filters, Matérn. A frozen parameter
    gets None. One with under 8 values, or only equal ones, keeps the default Gaussian.

    The highest log-likelihood wins, after a penalty of 3 nats for any family but the Gaussian, and
    of ½ log(values) more for Student-t and Matérn, which have one more parameter. No family has
    both heavy tails and correlated taps, so a filter gets whichever gains more.

    Args:
        trained_nets: A net, a list of nets of one architecture, or the result of `bk.train`.

    Examples:
        >>> trained = bk.train(bk.lift(net), (x, y), members=5, prior_weight=0)
        >>> bnn = bk.lift(net, bk.fit_priors(trained))
    """
    parameters = parameters_of(trained_nets)
    if not any(parameter.is_random for parameter in parameters.values()):
        raise ValueError(
            "Every parameter is frozen, so none would take a prior. Call net.requires_grad_() "
            "first."
        )
    names = {alias for parameter in parameters.values() for alias in parameter.names}
    keys = {name: _key(name, names) for name in parameters}
    # An escaped name may spell another name, whose own key is longer and must then come first.
    order = sorted(keys, key=lambda name: 0 if keys[name] == name else -len(keys[name]))
    return {
        keys[name]: Fits(parameters[name]).prior if parameters[name].is_random else None
        for name in order
    }


def _key(name: str, names: Collection[str]) -> str:
    """`lift` reads keys as globs, so a name that would match another is escaped."""
    escaped = glob.escape(name)
    if escaped != name and any(fnmatchcase(other, name) for other in names if other != name):
        return escaped
    return name


def _rounded(prior: priors.Prior) -> priors.Prior:
    """Four digits are more than the weights can tell, and print well."""
    numbers = {name: v for name, v in dataclasses.asdict(prior).items() if isinstance(v, float)}
    rounded: dict[str, Any] = {name: float(f"{v:.4g}") for name, v in numbers.items()}
    return dataclasses.replace(prior, **rounded)


def weight_statistics(trained_nets: TrainedNets) -> pd.DataFrame:
    """The spread, tails and correlations of each parameter, with the nets' values pooled.

    All fits are by maximum likelihood, around the prior's centre. Zeros, as from pruning, are left
    out. Nets of unequal scale would fake heavy tails, so a ratio above 1.5 gives a warning.

    Args:
        trained_nets: A net, a list of nets of one architecture, or the result of `bk.train`.

    Returns:
        One row per parameter, under its name, and NaN where a column does not apply. `spread` is
        the root mean square around the prior's centre, and `gain` its ratio to the default std.
        `kurtosis` is the excess over a Gaussian's. `df` and `scale` are the fitted Student-t's,
        `lengthscale` is the fitted Matérn-½'s, and `log_lik_*` are in nats per weight. `family`
        is what `fit_priors` chooses. `df` runs from 1 to 100, which stands for Gaussian tails, and
        `lengthscale` from 0.1 pixels, which stands for independent taps, to 100. `values` counts
        the values fitted, and `zeros` is the share left out. `tap_correlation` is that of taps one
        pixel apart. `input_correlation` and `output_correlation` are the root mean square
        correlation between the weights of two inputs or two outputs, less what chance would give.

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
        row["tap_correlation"] = families.neighbour_correlation(fits.tap_covariance, kernel)
    if fits.filters is not None:
        for side in ("input", "output"):
            units = families.by_unit(fits.filters, f"{side}s")
            row[f"{side}_correlation"] = families.unit_correlation(units)
    return row
