"""Pictures of real-valued predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from scipy import stats
from torch import Tensor

from bnnkit.checks import listed
from bnnkit.data.arrays import as_tensor, check_finite
from bnnkit.data.labels import real_targets
from bnnkit.plots.style import BLUE, GREY, LIGHT_GREY, PALETTE, RED, axes, legend, literal
from bnnkit.posterior.prediction import Prediction, RegressionPrediction

_MOST_VECTOR_POINTS = 2000  # More are drawn as pixels, to keep SVG and PDF files small.
_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_BAND: dict[str, Any] = {"color": LIGHT_GREY, "linewidth": 0}


def predicted_vs_observed(
    prediction: Prediction,
    y: object,
    *,
    level: float = 0.9,
    target: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Predictive means and intervals against the observed values. Misses have their own colour.

    All targets are drawn together, unless `target` picks one by its name or position.

    Examples:
        >>> bk.plots.predicted_vs_observed(samples.predict(x_test), y_test)
    """
    columns, name = pick_target(prediction, target)
    targets, known = _known(prediction, y, columns)
    observed, mean, low, high = (
        _values(t, columns)[known] for t in (targets, prediction.mean, *prediction.interval(level))
    )
    inside = (low <= observed) & (observed <= high)
    ax = axes(ax)
    ends = [observed.min(), observed.max()]
    ax.plot(ends, ends, color=GREY, linestyle="--", linewidth=0.9, zorder=3)
    fade = float(np.clip(8 / np.sqrt(len(mean)), 0.2, 1))
    groups = (
        (inside, BLUE, "o", f"inside the {100 * level:g}% interval"),
        (~inside, RED, "D", "outside"),
    )
    for rows, colour, marker, where in groups:
        style: dict[str, Any] = {"color": colour, "rasterized": len(mean) > _MOST_VECTOR_POINTS}
        ax.vlines(observed[rows], low[rows], high[rows], linewidth=0.8, alpha=0.4 * fade, **style)
        label = f"{rows.mean():.1%} {where}"
        style |= {"marker": marker, "linewidths": 0, "zorder": 2.5}
        ax.scatter(observed[rows], mean[rows], 14 * fade, label=label, **style)
    ax.set(xlabel=f"Observed {name}".strip(), ylabel=f"Predicted {name}".strip())
    legend(ax, "upper left", markerscale=fade**-0.5)
    return ax


def residuals(
    prediction: Prediction, y: object, *, target: Any = None, ax: Axes | None = None
) -> Axes:
    """Observed minus predicted values, in predictive sds, against the predicted values.

    Examples:
        >>> bk.plots.residuals(samples.predict(x_test), y_test)
    """
    columns, name = pick_target(prediction, target)
    targets, known = _known(prediction, y, columns)
    tensors = targets, prediction.mean, prediction.std
    observed, mean, std = (_values(tensor, columns)[known] for tensor in tensors)
    ax = axes(ax)
    ax.axhspan(-2, 2, color=LIGHT_GREY, alpha=0.6, linewidth=0)
    ax.axhline(0, color=GREY, linewidth=0.9)
    size, is_large = np.clip(120 / np.sqrt(len(mean)), 3, 14), len(mean) > _MOST_VECTOR_POINTS
    ax.scatter(mean, (observed - mean) / std, size, color=BLUE, linewidths=0, rasterized=is_large)
    ax.set(xlabel=f"Predicted {name}".strip(), ylabel="Residual / predictive sd")
    return ax


def coverage(
    prediction: Prediction, y: object, *, target: Any = None, ax: Axes | None = None
) -> Axes:
    """The share of values inside the central interval of each level. The band is 95% of chance.

    Examples:
        >>> bk.plots.coverage(samples.predict(x_test), y_test)
    """
    columns, _ = pick_target(prediction, target)
    targets, known = _known(prediction, y, columns)
    covered = [_values(prediction.mixture.covers(targets, level), columns) for level in _LEVELS]
    count, levels = len(covered[0][known]), np.linspace(0, 1, 101)
    ax = axes(ax)
    ax.fill_between(levels, *np.divide(stats.binom.interval(0.95, count, levels), count), **_BAND)
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=0.9)
    ax.plot(_LEVELS, [each[known].mean() for each in covered], "o-", color=BLUE, ms=4, lw=1.2)
    ax.set(xlabel="Level of the interval", ylabel="Share covered", xlim=(0, 1.01), ylim=(0, 1.02))
    return ax


def bands(
    prediction: Prediction,
    x: object,
    *,
    data: tuple[object, object] | None = None,
    level: float = 0.9,
    target: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean along one input, with intervals for the function and for a new observation.

    `x` has one number for each predicted row. `data=(x, y)` adds points, such as the training
    rows. With several targets, `target` picks one by its name or position.

    Examples:
        >>> bk.plots.bands(samples.predict(grid), grid, data=(x_train, y_train))
    """
    columns, name = pick_target(prediction, target)
    position = along_input(prediction, x, columns)
    order = position.argsort()
    ax = axes(ax)
    for noise, alpha, what in ((True, 0.15, "a new y"), (False, 0.35, "the function")):
        low, high = (_values(end, columns)[order] for end in prediction.interval(level, noise))
        label = f"{100 * level:g}% for {what}"
        ax.fill_between(position[order], low, high, color=BLUE, alpha=alpha, lw=0, label=label)
    ax.plot(position[order], _values(prediction.mean, columns)[order], color=BLUE, label="mean")
    if data is not None:
        inputs = _one_input(data[0], "The x of data")
        y = real_targets(data[1], (len(inputs), *prediction.mean.shape[1:]), prediction.columns)
        ax.scatter(inputs, _values(y, columns), 8, color=PALETTE[-1], linewidths=0, label="data")
    ax.set(xlabel=literal(getattr(x, "name", None) or "x"), ylabel=name or "y")
    ax.margins(x=0)
    ax.legend(loc="best", fontsize="small")  # Framed, or its dot would pass for a data point.
    return ax


def pick_target(prediction: Prediction, target: Any) -> tuple[Sequence[int], str]:
    """The positions of the targets to draw, and their name if there is just one."""
    if not isinstance(prediction, RegressionPrediction):
        raise TypeError(
            f"This plot needs a regression prediction, got {type(prediction).__name__}. "
            "For classes, see bk.plots.reliability."
        )
    positions = range(prediction.mean[0].numel())
    names = prediction.columns or ()
    if target in names:
        positions = positions[names.index(target) :][:1]
    elif target in positions:
        positions = positions[target:][:1]
    elif target is not None:
        raise ValueError(f"target must be one of {listed(names or positions)}, got {target!r}.")
    return positions, literal(names[positions[0]]) if names and len(positions) == 1 else ""


def along_input(prediction: Prediction, x: object, columns: Sequence[int]) -> np.ndarray:
    """Where each row lies, in a plot of one target along one input."""
    if len(columns) > 1:
        raise ValueError(f"There are {len(columns)} targets. Pick one, as in target=0.")
    position = _one_input(x, "x")
    if len(position) != len(prediction):
        raise ValueError(f"x has {len(position)} rows and the prediction has {len(prediction)}.")
    return position


def _known(prediction: Prediction, y: object, columns: Sequence[int]) -> tuple[Tensor, Any]:
    """The targets, and which of their `_values` are not missing."""
    targets, weights = prediction.targets(y)
    return targets, slice(None) if weights is None else _values(weights, columns) > 0


def _values(tensor: Tensor, columns: Sequence[int]) -> np.ndarray:
    return tensor.reshape(len(tensor), -1)[:, list(columns)].flatten().numpy()


def _one_input(x: object, name: str) -> np.ndarray:
    values = torch.atleast_1d(as_tensor(x, name))
    if values.numel() != len(values):
        raise ValueError(
            f"{name} must have one number per row, got shape {tuple(values.shape)}. "
            "Give the column to plot along."
        )
    check_finite(values, name)
    return values.cpu().double().flatten().numpy()
