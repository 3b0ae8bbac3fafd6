"""Pictures of trained weights: their tails, and their correlations."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from bnnkit import priors
from bnnkit.checks import check_choice, listed
from bnnkit.plots.style import (
    BLUE,
    GREEN,
    GREY,
    LIGHT_GREY,
    ORANGE,
    axes,
    heat_map,
    legend,
    literal,
)
from bnnkit.weights import families, weight_statistics
from bnnkit.weights.families import DF_RANGE
from bnnkit.weights.fitting import FEWEST_VALUES, Fits
from bnnkit.weights.tensors import TrainedNets, parameters_of

_MOST_QUANTILES = 200
_MOST_UNITS = 1024
_MOST_NAMED_LAYERS = 24
_MOST_NAMED_TAPS = 16


def weight_histogram(trained_nets: TrainedNets, name: str, *, ax: Axes | None = None) -> Axes:
    """The values of parameter `name` under each fitted density, on a log scale to show the tails.

    Examples:
        >>> bk.plots.weight_histogram(trained, "dense1.weight")
    """
    fits = _fits(trained_nets, name)
    centre, reach = fits.parameter.role.centre, np.abs(fits.values).max()
    bins = int(np.clip(math.sqrt(fits.values.size), 8, 100))
    density, edges = np.histogram(fits.values, bins, (-reach, reach), density=True)
    ax = axes(ax)
    ax.stairs(density, centre + edges, fill=True, facecolor=LIGHT_GREY, edgecolor=GREY, lw=0.5)
    grid = np.linspace(-reach, reach, 401)
    for label, (law, colour) in _laws(fits).items():
        ax.plot(centre + grid, law.pdf(grid), color=colour, lw=1.3, label=label)
    limits = density[density > 0].min() / 2, 30 * density.max()  # with room for the legend
    ax.set(yscale="log", ylim=limits, xlabel=literal(name), ylabel="density")
    legend(ax, "upper left", fontsize="x-small")
    return ax


def weight_qq(trained_nets: TrainedNets, name: str, *, ax: Axes | None = None) -> Axes:
    """Quantiles of parameter `name` against each fitted family's. A good fit is on the diagonal.

    Examples:
        >>> bk.plots.weight_qq(trained, "dense1.weight")
    """
    fits = _fits(trained_nets, name)
    centre, count = fits.parameter.role.centre, fits.values.size
    # Ranks evenly spaced in log-odds, so that the tails get their share of the points.
    odds = np.geomspace(1 / (2 * count), 2 * count, _MOST_QUANTILES)
    ranks = np.unique((count * odds / (1 + odds)).astype(int))
    observed = centre + np.sort(fits.values)[ranks]
    ax = axes(ax)
    ax.axline((centre, centre), slope=1, color=GREY, lw=0.8)
    for label, (law, colour) in _laws(fits).items():
        expected = centre + law.ppf((ranks + 0.5) / count)
        ax.plot(expected, observed, ".", color=colour, ms=3, label=label)
    reach = 1.5 * np.abs(fits.values).max()
    ax.set(xlim=(centre - reach, centre + reach), xlabel="fitted quantile", ylabel=literal(name))
    legend(ax, "upper left", fontsize="x-small", markerscale=2)
    return ax


def degrees_of_freedom(trained_nets: TrainedNets | pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The fitted Student-t df of each matrix and convolution, in order. Lower is heavier-tailed.

    It also takes the table of `bk.weight_statistics`, or some of its rows.

    Examples:
        >>> bk.plots.degrees_of_freedom(trained)
    """
    is_table = isinstance(trained_nets, pd.DataFrame)
    table: pd.DataFrame = trained_nets if is_table else weight_statistics(trained_nets)
    if not {"df", "shape"} <= set(table.columns):
        raise ValueError(
            f"The table has the columns {listed(table.columns)}, but needs 'df' and 'shape'. "
            "Pass that of bk.weight_statistics."
        )
    df = table["df"][table["shape"].map(len) > 1].dropna()
    if df.empty:
        raise ValueError("No matrix or convolution has enough different values to fit a df to.")
    depths = np.arange(1, len(df) + 1)
    ax = axes(ax)
    ax.axhline(DF_RANGE[1], color=GREY, lw=0.8, ls="--")
    ax.plot(depths, df.to_numpy(), "o-", color=BLUE, lw=1, ms=4)
    ax.set(yscale="log", ylim=(0.8, 130), ylabel="degrees of freedom")
    ax.set_yticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "Gaussian"])
    if len(df) <= _MOST_NAMED_LAYERS:
        names = [literal(str(name).removesuffix(".weight")) for name in df.index]
        ax.set_xticks(depths, names, rotation=0 if len(df) <= 4 else 90)
    else:
        ax.set_xlabel("layer")
    return ax


def weight_covariance(
    trained_nets: TrainedNets, name: str, *, across: str | None = None, ax: Axes | None = None
) -> Axes:
    """A map of the covariance of parameter `name`, as a multiple of its mean variance.

    `across` is "taps", the default for filters, or "inputs" or "outputs". Those two show the
    first 1,024 units of the first net, since nets do not share an order of hidden units.

    Examples:
        >>> bk.plots.weight_covariance(trained, "conv1.weight")
    """
    fits = _fits(trained_nets, name)
    if fits.filters is None:
        raise ValueError(f"{name} is no matrix and no convolution. Name a layer's weight.")
    choices = ("taps",) * (fits.tap_covariance is not None) + ("inputs", "outputs")
    across = choices[0] if across is None else across
    check_choice(f"For {name}, across", across, choices)
    if across == "taps" and fits.tap_covariance is not None:
        matrix = fits.tap_covariance
    else:
        units = families.by_unit(fits.filters, across)[0, :_MOST_UNITS]
        rows = units.reshape(len(units), -1)
        matrix = rows @ rows.T
    matrix = matrix / (matrix.diagonal().mean() or 1.0)
    # The diagonal would drown the rest, so it is allowed to run off the scale.
    others = np.abs(matrix[~np.eye(len(matrix), dtype=bool)])
    limit = (np.quantile(others, 0.995) if others.size else 0.0) or 1.0
    ax = axes(ax)
    bar = {"label": "covariance / mean variance", "extend": "max"}
    heat_map(ax, matrix, limit, bar, cmap="RdBu_r")
    ax.set(xlabel=f"{across} of {literal(name)}")
    if across == "taps" and len(matrix) <= _MOST_NAMED_TAPS:
        taps = [",".join(map(str, tap)) for tap in np.ndindex(fits.parameter.shape[2:])]
        ax.set_xticks(range(len(taps)), taps, rotation=90)
        ax.set_yticks(range(len(taps)), taps)
    return ax


def _fits(trained_nets: TrainedNets, name: str) -> Fits:
    parameters = {alias: p for p in parameters_of(trained_nets).values() for alias in p.names}
    check_choice("name", name, parameters)
    fits = Fits(parameters[name])
    if not fits.families:
        raise ValueError(
            f"{name} has under {FEWEST_VALUES} values off its centre, or only equal ones, so "
            "nothing can be fitted. Name another parameter, or pass more nets."
        )
    return fits


def _laws(fits: Fits) -> dict[str, tuple[stats.rv_continuous, str]]:
    """The fitted independent families, each with its colour."""
    laplace, student_t = fits.families["laplace"].prior, fits.families["student_t"].prior
    assert isinstance(student_t, priors.StudentT)
    t_law = stats.t(student_t.df, scale=student_t.scale)
    return {
        "Gaussian": (stats.norm(scale=fits.spread), BLUE),
        "Laplace": (stats.laplace(scale=laplace.spread(1.0) / math.sqrt(2)), ORANGE),
        f"Student-t, df {student_t.df:.3g}": (t_law, GREEN),
    }
