"""A study's plots: scores against a setting, and paired differences with their intervals."""

import math
import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bnnkit.lab.comparisons import Comparison
from bnnkit.lab.tables import Design, point_name
from bnnkit.plots.style import FIGURE_SIZE, GREY, axes, colour, legend, literal

METRIC_NAMES = {
    "error": "Error",
    "nll": "NLL",
    "brier": "Brier score",
    "ece": "ECE",
    "classwise_ece": "Classwise ECE",
    "ood_auroc": "OOD AUROC",
    "rmse": "RMSE",
    "coverage": "90% coverage",
    "crps": "CRPS",
}
_STYLES = (("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"))
_LOG_SPAN = 8  # the ratio of the largest value to the smallest from which an axis is logarithmic
_MOST_TICKS = 8
_DODGE = 0.3  # of the distance between two categories
_LABEL_WIDTH = 30
_AXIS_WIDTH = 50  # in characters
_GAP = 0.5  # between two blocks of differences, in rows


def height_for(differences: int) -> float:
    return 1.3 + 0.3 * differences


def draw_differences(
    tests: list[Comparison], design: Design, reference: str, ax: Axes | None = None
) -> Axes:
    """A row for each comparison, from the top. Those with the same reference form a block."""
    ax = axes(ax, (FIGURE_SIZE[0], height_for(len(tests))))
    varied = [name for name, labels in design.axes.items() if len(labels) > 1]
    places: list[float] = []
    labels = []
    for test, before in zip(tests, [*tests[:1], *tests], strict=False):
        step = 1 if test.reference is before.reference else 1 + _GAP
        places.append(at := places[-1] + step if places else 0)
        shade = colour(design.priors.index(test.group.prior))
        for margin, width in ((test.margin, 1.2), (test.margin_given_train, 4)):
            if math.isfinite(margin):
                ends = test.difference - margin, test.difference + margin
                ax.hlines(at, *ends, color=shade, linewidth=width)
        fill = shade if test.is_decided else "white"
        ax.plot(test.difference, at, "o", color=shade, markerfacecolor=fill, markersize=6.5)
        point = point_name({name: test.group.point[name] for name in varied})
        label = f"{test.group.prior}, {point}" if point else test.group.prior
        labels.append(literal(textwrap.fill(label, _LABEL_WIDTH + 5)))
    ax.axvline(0, color=GREY, linewidth=1, zorder=1)
    ax.set_yticks(places, labels)
    ax.set_ylim(places[-1] + 0.7, -0.7)
    ax.grid(False, axis="y")
    ax.locator_params(axis="x", nbins=5)
    meaning = textwrap.fill(f"NLL minus that of {reference}", _LABEL_WIDTH + 5)
    ax.set_xlabel(literal(f"{meaning}\n(lower is better; filled: decided)"))
    return ax


def default_axis(design: Design) -> str:
    varied = [name for name, labels in design.axes.items() if len(labels) > 1]
    if design.temperature in varied:
        return str(design.temperature)
    return next(iter([*filter(design.is_numeric, varied), *varied]), "prior")


def draw_curves(
    summary: pd.DataFrame, design: Design, metric: str, x: str, ax: Axes | None = None
) -> Axes:
    """Points of categories are not joined. A baseline that lacks the setting is a level line."""
    ax, is_numeric = axes(ax), design.is_numeric(x)
    ticks: list[Any] = design.priors if x == "prior" else design.axes[x]
    others = [name for name, labels in design.axes.items() if name != x and len(labels) > 1]
    groups = list(summary.groupby(["prior", *others], sort=False, dropna=False))
    drawn = sum(rows[x].isin(ticks).any() for _, rows in groups)
    shifts = iter(np.linspace(-_DODGE / 2, _DODGE / 2, drawn) if drawn > 1 else [0.0])
    styles: dict[str, int] = {}
    handles, names = [], []
    for (prior, *labels), rows in groups:
        point = point_name({n: v for n, v in zip(others, labels, strict=True) if pd.notna(v)})
        line, marker = _STYLES[styles.setdefault(point, len(styles)) % len(_STYLES)]
        shade = colour(design.priors.index(prior)) if prior in design.priors else GREY
        look: dict[str, Any] = {"color": shade, "linestyle": line, "linewidth": 1.3}
        mean, error = rows[[metric, f"{metric}_se"]].to_numpy(float).T
        if rows[x].isin(ticks).any():
            look |= {"marker": marker, "markersize": 4, "linestyle": line if is_numeric else ""}
            at = (rows[x] if is_numeric else rows[x].map(ticks.index) + next(shifts)).to_numpy()
            order = at.argsort()
            ax.errorbar(at[order], mean[order], error[order], capsize=2, **look)
        elif np.isfinite(mean[0]):
            ax.axhline(mean[0], **look)
            if np.isfinite(error[0]):
                ax.axhspan(mean[0] - error[0], mean[0] + error[0], color=shade, alpha=0.12, lw=0)
        handles.append(Line2D([], [], label="label", **look))
        names.append(textwrap.fill(f"{prior}, {point}" if point else prior, _LABEL_WIDTH))
    (_mark_numbers if is_numeric else _mark_categories)(ax, ticks)
    ax.set(xlabel=literal(x), ylabel=METRIC_NAMES[metric])
    ax.use_sticky_edges = False
    ax.margins(y=0.08)
    above = {"bbox_to_anchor": (0, 1.01), "ncols": 3 if max(map(len, names)) < 14 else 2}
    texts = legend(ax, "lower left", handles=handles, borderaxespad=0, **above).get_texts()
    for text, name in zip(texts, names, strict=True):
        text.set_text(literal(name))  # Given to `legend`, one that starts with _ is lost.
    return ax


def _mark_numbers(ax: Axes, ticks: list[float]) -> None:
    if min(ticks) > 0 and max(ticks) >= _LOG_SPAN * min(ticks):
        ax.set_xscale("log")
    if len(ticks) <= _MOST_TICKS:
        ax.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
        ax.set_xticks([], minor=True)


def _mark_categories(ax: Axes, ticks: list[str]) -> None:
    """Labels too long for their share of the axis are wrapped, or slanted if a word is."""
    width = max(1, _AXIS_WIDTH // len(ticks))
    look: dict[str, Any] = {}
    if any(len(word) > width for tick in ticks for word in tick.split()):
        width, look = _LABEL_WIDTH, {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(ticks)), [literal(textwrap.fill(t, width)) for t in ticks], **look)
    ax.set_xlim(-0.5, len(ticks) - 0.5)
