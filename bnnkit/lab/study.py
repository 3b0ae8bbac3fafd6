"""The result of a sweep: its table, its curves and its page."""

import math
import textwrap
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bnnkit.checks import check_choice
from bnnkit.files import PathLike, write_atomically
from bnnkit.lab.findings import (
    FALSE_CLAIM_RATE,
    Finding,
    about_convergence,
    about_cooling,
    about_priors,
    compare,
    curve_name,
)
from bnnkit.lab.tables import Design, label_text, point_name, summarise, to_csv
from bnnkit.plots.style import GREY, axes, colour, legend, literal
from bnnkit.report.figures import Picture, draw_picture
from bnnkit.report.page import fill, framed

_NOT_ON_THE_PAGE = ("brier", "classwise_ece")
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


class Study:
    """What `sweep` found. A notebook shows it as a page.

    Examples:
        >>> print(study)  # which prior wins, and whether cooling helps
        >>> study.table.groupby("prior")["nll"].min()
    """

    def __init__(
        self, table: pd.DataFrame, design: Design, facts: dict[str, str], notes: list[str]
    ) -> None:
        self._table, self._design, self._facts, self._notes = table, design, facts, notes

    @property
    def table(self) -> pd.DataFrame:
        """A row per cell: its labels and seed, the metrics, r_hat, verdict, seconds and reason."""
        return self._table.copy()

    @property
    def summary(self) -> pd.DataFrame:
        """A row per prior and setting: each metric's mean over repeats, and its "..._se"."""
        return summarise(self._table, self._design)

    @property
    def findings(self) -> list[str]:
        """What the page says about the priors, cold posteriors and convergence."""
        return [str(finding) for finding in self._findings().values() if finding]

    def plot(self, metric: str = "nll", ax: Axes | None = None, *, x: str | None = None) -> Axes:
        """A metric's mean and standard error against a setting, with a curve for each prior.

        Args:
            x: A setting of the grid, or "prior". None is the temperature, if that was swept.

        Examples:
            >>> study.plot("ece").figure.savefig("ece.png")
        """
        check_choice("metric", metric, self._design.metrics)
        x = default_axis(self._design) if x is None else x
        check_choice("x", x, [*self._design.axes, "prior"])
        return draw_curves(self.summary, self._design, metric, x, ax)

    def save(self, path: PathLike) -> None:
        """Write one self-contained page (.html), or the table (.csv).

        Examples:
            >>> study.save("study.html")
        """
        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".csv"):
            raise ValueError(f"A study's file name must end in .html or .csv, got {str(path)!r}.")
        text = self._page() if suffix == ".html" else to_csv(self._table)
        write_atomically(path, text.encode())

    def _findings(self) -> dict[str, Finding | None]:
        found = compare(self._table, self._design)
        return {
            "priors": about_priors(found, self._design),
            "cooling": about_cooling(found, self._design),
            "convergence": about_convergence(self._table, self._design),
        }

    def _page(self) -> str:
        design = self._design
        metrics = {m: METRIC_NAMES[m] for m in design.metrics if m not in _NOT_ON_THE_PAGE}
        return fill(
            "study.html",
            design=design,
            metrics=metrics,
            precision={metric: _precision(self._table[metric]) for metric in metrics},
            findings=self._findings(),
            comparisons=compare(self._table, design),
            rate=FALSE_CLAIM_RATE,
            pictures=[self._picture(metric) for metric in metrics],
            groups=self.summary.to_dict("records"),
            cells=self._table.to_dict("records"),
            facts=self._facts,
            notes=self._notes,
            label=lambda value: "" if pd.isna(value) else label_text(value),
            point_name=point_name,
            curve_name=curve_name,
        )

    def _picture(self, metric: str) -> Picture:
        curves = len(self.summary) / len(self._design.axes.get(default_axis(self._design), [0]))
        description = f"{METRIC_NAMES[metric]} by {default_axis(self._design)}"
        plot, height = partial(self.plot, metric), 2.9 + 0.13 * curves
        with warnings.catch_warnings():  # The browser has the glyphs.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            return draw_picture(description, plot, height, as_text=True)

    def _repr_html_(self) -> str:
        return framed(self._page(), "bnnkit study")

    def __repr__(self) -> str:
        design = self._design
        sizes = {"prior": design.priors, **design.axes, "repeat": range(design.repeats)}
        shape = " × ".join(f"{name} ({len(labels)})" for name, labels in sizes.items())
        wrap = partial(textwrap.fill, width=100, initial_indent="- ", subsequent_indent="  ")
        lines = [wrap(text, break_on_hyphens=False) for text in self.findings]
        return "\n".join([f"Study of {shape}", *lines])


def _precision(values: pd.Series) -> str:
    """One format for a column: four decimals, or as many as suit the units of y."""
    size = values[values.abs().between(0, math.inf, inclusive="neither")].abs().median()
    if pd.isna(size) or 0.001 <= size < 10:
        return ".4f"
    return f",.{max(0, 3 - math.floor(math.log10(size)))}f"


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
