"""A score against a setting, with a curve for each prior."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bnnkit.plots.style import GREY, axes, colour, literal

_STYLES = (("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"))
_LOG_SPAN = 8  # the ratio of the largest value to the smallest from which an axis is logarithmic
_MOST_TICKS = 8
_DODGE = 0.3  # of the distance between two categories


class Curve(NamedTuple):
    label: str
    shade: int | None  # None is a reference that does not depend on the setting
    style: int
    x: Sequence[Any]
    mean: np.ndarray
    error: np.ndarray


def tempering(
    curves: Sequence[Curve], ticks: Sequence[Any], xlabel: str, ylabel: str, ax: Axes | None = None
) -> Axes:
    """Ticks that are text are categories, whose points are not joined."""
    ax = axes(ax)
    is_numeric = not isinstance(ticks[0], str)
    drawn = sum(bool(len(curve.x)) for curve in curves)
    shifts = iter(np.linspace(-_DODGE / 2, _DODGE / 2, drawn) if drawn > 1 else [0.0])
    handles = []
    for curve in curves:
        line, marker = _STYLES[curve.style % len(_STYLES)]
        shade = GREY if curve.shade is None else colour(curve.shade)
        look: dict[str, Any] = {"color": shade, "linestyle": line, "linewidth": 1.3}
        if len(curve.x):
            look |= {"marker": marker, "markersize": 4, "linestyle": line if is_numeric else ""}
            x = np.array(curve.x if is_numeric else [list(ticks).index(x) for x in curve.x])
            order, shift = np.argsort(x), 0 if is_numeric else next(shifts)
            ax.errorbar(x[order] + shift, curve.mean[order], curve.error[order], capsize=2, **look)
        elif np.isfinite(mean := curve.mean[0]):
            ax.axhline(mean, **look)
            if np.isfinite(error := curve.error[0]):
                ax.axhspan(mean - error, mean + error, color=shade, alpha=0.12, linewidth=0)
        handles.append(Line2D([], [], **look))
    _mark(ax, ticks, is_numeric)
    ax.set(xlabel=literal(xlabel), ylabel=ylabel)
    ax.use_sticky_edges = False
    ax.margins(y=0.08)
    legend = ax.legend(
        handles,
        ["label"] * len(handles),
        loc="lower left",
        bbox_to_anchor=(0, 1.01),
        ncols=3 if max(len(curve.label) for curve in curves) < 14 else 2,
        frameon=False,
        fontsize="small",
        borderaxespad=0,
    )
    for text, curve in zip(legend.get_texts(), curves, strict=True):
        text.set_text(literal(curve.label))  # Given to `legend`, one that starts with _ is lost.
    return ax


def _mark(ax: Axes, ticks: Sequence[Any], is_numeric: bool) -> None:
    if not is_numeric:
        ax.set_xticks(range(len(ticks)), [literal(tick) for tick in ticks])
        ax.set_xlim(-0.5, len(ticks) - 0.5)
        return
    if min(ticks) > 0 and max(ticks) >= _LOG_SPAN * min(ticks):
        ax.set_xscale("log")
    if len(ticks) <= _MOST_TICKS:
        ax.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
        ax.set_xticks([], minor=True)
