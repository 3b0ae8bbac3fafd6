"""From a study's summary to its curves."""

import textwrap
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from bnnkit.lab.tables import Design, point_name
from bnnkit.plots.style import literal
from bnnkit.plots.tempering import Curve, tempering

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
_LABEL_WIDTH = 30
_AXIS_WIDTH = 50  # in characters


def default_axis(design: Design) -> str:
    varied = [name for name, labels in design.axes.items() if len(labels) > 1]
    if design.temperature in varied:
        return str(design.temperature)
    return next(iter([*filter(design.is_numeric, varied), *varied]), "prior")


def draw_curves(
    summary: pd.DataFrame, design: Design, metric: str, x: str, ax: Axes | None = None
) -> Axes:
    others = [name for name, labels in design.axes.items() if name != x and len(labels) > 1]
    styles: dict[str, int] = {}
    curves = []
    for (prior, *labels), rows in summary.groupby(["prior", *others], sort=False, dropna=False):
        given = {name: v for name, v in zip(others, labels, strict=True) if pd.notna(v)}
        point, is_prior = point_name(given), prior in design.priors
        is_flat = not is_prior and (x == "prior" or rows[x].isna().all())
        curves.append(
            Curve(
                label=_wrapped(f"{prior}, {point}" if point else prior),
                shade=design.priors.index(prior) if is_prior else None,
                style=styles.setdefault(point, len(styles)),
                x=[] if is_flat else rows[x].tolist(),
                mean=rows[metric].to_numpy(float),
                error=rows[f"{metric}_se"].to_numpy(float),
            )
        )
    ticks = design.priors if x == "prior" else design.axes[x]
    ax = tempering(curves, ticks, x, METRIC_NAMES[metric], ax)
    if not design.is_numeric(x):
        _keep_apart(ax, ticks)
    return ax


def _keep_apart(ax: Axes, ticks: list[str]) -> None:
    """Labels too long for their share of the axis are wrapped, or slanted if a word is."""
    width = _AXIS_WIDTH // len(ticks)
    if max(map(len, ticks)) <= width:
        return
    look: dict[str, Any] = {}
    if all(len(word) <= width for tick in ticks for word in tick.split()):
        labels = [textwrap.fill(tick, max(width, 1)) for tick in ticks]
    else:
        labels = [_wrapped(tick) for tick in ticks]
        look = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(ticks)), [literal(label) for label in labels], **look)


def _wrapped(label: str) -> str:
    return textwrap.fill(label, _LABEL_WIDTH)
