"""Pictures of class probabilities. Each takes a `Prediction` or any classifier's probabilities."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter, StrMethodFormatter

from bnnkit import decisions, metrics
from bnnkit.metrics.classification import Bins, confidence_bins
from bnnkit.plots.style import GREY, axes, colour, legend, literal


def reliability(prediction: object, y: object, *, bins: int = 15, ax: Axes | None = None) -> Axes:
    """Accuracy against confidence, above the number of rows in each bin.

    Points under the diagonal are overconfident. A single model gets 95% Wilson intervals. For
    several, pass a mapping of label to prediction.

    Examples:
        >>> bk.plots.reliability({"plain": before, "calibrated": after}, y_test)
    """
    models = {label: confidence_bins(p, y, bins) for label, p in _by_label(prediction).items()}
    ax = axes(ax)
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=0.9)
    for position, (label, totals) in enumerate(models.items()):
        count, stated, happened = (t[totals.rows > 0].numpy() for t in totals)
        if len(models) == 1:
            ax.vlines(stated / count, *_wilson(happened, count), color=colour(0), alpha=0.3)
        entry = _legend_entry(f"ECE {totals.calibration_error():.3f}", label)
        ax.plot(stated / count, happened / count, lw=1.2, label=entry, **_look(position))
    # The space under accuracy 0 holds the counts, so the plot stays inside the one Axes.
    ax.set(xlim=(0, 1.015), ylim=(-0.33, 1.04), xlabel="Confidence", yticks=np.linspace(0, 1, 6))
    ax.set_ylabel("Accuracy", y=0.61)
    legend(ax, "upper left")
    _draw_counts(ax, list(models.values()))
    return ax


def accuracy_coverage(prediction: object, y: object, *, ax: Axes | None = None) -> Axes:
    """Accuracy of the most confident rows against the share that is kept.

    For several models, pass a mapping of label to prediction.

    Examples:
        >>> bk.plots.accuracy_coverage({"plain": before, "Laplace": after}, y_test)
    """
    models = {
        _legend_entry(f"AURC {metrics.aurc(p, y):.3g}", label): decisions.accuracy_coverage(p, y)
        for label, p in _by_label(prediction).items()
    }
    ax = axes(ax)
    for position, (label, curve) in enumerate(models.items()):
        points = curve["coverage"], curve["accuracy"]
        ax.plot(*points, lw=1.4, markevery=[0, -1], label=label, **_look(position))
    ax.set(xlim=(0, 1.02), xlabel="Rows kept, most confident first", ylabel="Accuracy of kept rows")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    legend(ax, "lower left")
    return ax


def _look(position: int) -> dict[str, Any]:
    """The markers keep models apart in black and white."""
    return {"color": colour(position), "marker": "os^Dv"[position % 5], "markersize": 4}


def _by_label(prediction: object) -> Mapping[object, object]:
    if not isinstance(prediction, Mapping):
        return {"": prediction}
    if not prediction:
        raise ValueError("The mapping of label to prediction is empty. Give at least one.")
    return prediction


def _legend_entry(score: str, label: object) -> str:
    # The score leads, because matplotlib hides entries that start with an underscore.
    return score if label == "" else f"{score}: {literal(label)}"


def _wilson(hits: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    z = 1.96
    centre = (hits + z**2 / 2) / (count + z**2)
    half = z * np.sqrt(hits * (count - hits) / count + z**2 / 4) / (count + z**2)
    return centre - half, centre + half


def _draw_counts(ax: Axes, models: list[Bins]) -> None:
    strip = axes(ax.inset_axes((0, 0, 1, 0.2), sharex=ax))
    bins = len(models[0].rows)
    width = 0.86 / bins / len(models)
    for position, totals in enumerate(models):
        count = totals.rows.numpy()
        left = (np.flatnonzero(count) + 0.07) / bins + position * width
        bars = strip.bar(
            left, count[count > 0], width, align="edge", color=colour(position), alpha=0.6, log=True
        )
        if len(models) == 1 and bins <= 20:
            strip.bar_label(bars, fmt="{:.0f}", fontsize="xx-small", padding=1)
    most = max(int(totals.rows.max()) for totals in models)
    strip.set_ylim(0.5, 0.5 * (2 * most + 3) ** 1.45)  # Leaves room for the numbers.
    strip.set_ylabel("Rows", fontsize="small")
    strip.yaxis.set_major_locator(LogLocator(base=10 if most < 50 else 100))
    strip.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    strip.yaxis.set_minor_locator(NullLocator())
    strip.tick_params(labelbottom=False, labelsize="x-small")
    strip.grid(False)
    strip.spines["top"].set(visible=True, color=GREY, linewidth=0.5)
