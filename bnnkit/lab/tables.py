"""A sweep's results as tables: a row per cell, and a row per group of repeats."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from bnnkit.lab.job import DIVERGED, Outcome
from bnnkit.lab.plan import BASELINE, Cell

METRICS = {
    "classification": ("error", "nll", "brier", "ece", "classwise_ece"),
    "regression": ("rmse", "nll", "coverage", "crps"),
}
# Settings at which 1 is the Bayes posterior, and less is colder.
TEMPERATURES = ("temperature", "kl_weight")
_ABOUT_THE_FIT = ("r_hat", "verdict", "seconds", "reason")
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")

Item = TypeVar("Item")


@dataclass(frozen=True)
class Design:
    """What a sweep compared."""

    priors: list[str]
    axes: dict[str, list[Any]]  # the labels of each setting
    metrics: list[str]
    repeats: int
    has_baseline: bool
    folds: int | None = None

    @property
    def fits(self) -> int:
        """The number of cells in a group, which is one prior at one setting."""
        return self.repeats * (self.folds or 1)

    @property
    def labels(self) -> list[str]:
        """The columns that tell the cells apart."""
        return ["prior", *self.axes, "repeat", *(["fold"] if self.folds else [])]

    @property
    def temperature(self) -> str | None:
        return next((name for name in TEMPERATURES if self.is_numeric(name)), None)

    def is_numeric(self, axis: str) -> bool:
        return axis in self.axes and not isinstance(self.axes[axis][0], str)

    def is_baseline(self, table: pd.DataFrame) -> pd.Series:
        return (table["prior"] == BASELINE) & self.has_baseline


def in_groups(items: list[Item], design: Design) -> list[Item]:
    """From the order in which cells run to that of the table: by group, repeat and fold."""
    groups = len(items) // design.fits
    return [item for first in range(groups) for item in items[first::groups]]


def tabulate(cells: list[Cell], outcomes: list[Outcome], design: Design) -> pd.DataFrame:
    rows = [
        {
            **cell.labels,
            "seed": cell.seed,
            "error": 1 - outcome.metrics.get("accuracy", math.nan),
            **outcome.metrics,
            **{name: getattr(outcome, name) for name in _ABOUT_THE_FIT},
        }
        for cell, outcome in zip(cells, outcomes, strict=True)
    ]
    table = pd.DataFrame(rows, columns=[*design.labels, "seed", *design.metrics, *_ABOUT_THE_FIT])
    if any(stopped := [outcome.stopped for outcome in outcomes]) and "stopped" not in table:
        table["stopped"] = stopped
    return table


def tabulate_scales(table: pd.DataFrame, outcomes: list[Outcome], design: Design) -> pd.DataFrame:
    labels = table[design.labels].itertuples(index=False, name=None)
    rows = [
        (*cell, name, quantiles["median"], quantiles["low"], quantiles["high"])
        for cell, outcome in zip(labels, outcomes, strict=True)
        for name, quantiles in outcome.scales.items()
    ]
    results = ["scale", "median", "low", "high"]
    return pd.DataFrame(rows, columns=[*apart_from(results, design.labels), *results])


def apart_from(results: list[str], settings: list[str]) -> list[str]:
    """The columns of `settings`. One that is named like a result gets "grid_" in front."""

    def free(name: str) -> str:
        return free(f"grid_{name}") if name in results or name in settings else name

    return [free(name) if name in results else name for name in settings]


def by_repeat(values: pd.Series, outcomes: list[Outcome], design: Design) -> np.ndarray:
    """A column as [groups, repeats]. Folds count by their rows, and a repeat needs all of them."""
    shape = (-1, design.repeats, design.folds or 1)
    sizes = [o.held_out.row_weights.sum() if design.folds and o.held_out else 1 for o in outcomes]
    return np.average(values.to_numpy(float).reshape(shape), 2, np.reshape(sizes, shape))


def summarise(table: pd.DataFrame, outcomes: list[Outcome], design: Design) -> pd.DataFrame:
    verdicts = table["verdict"]
    flags = {
        "finished": verdicts != DIVERGED,
        "not_converged": verdicts == "not converged",
        "not_assessed": verdicts == "not assessed",
        "diverged": verdicts == DIVERGED,
    }
    groups = table.assign(**flags).groupby(["prior", *design.axes], sort=False, dropna=False)
    columns: dict[str, pd.Series] = {}
    for metric in design.metrics:
        scores = pd.DataFrame(by_repeat(table[metric], outcomes, design), groups.size().index)
        columns |= {metric: scores.mean(axis=1), f"{metric}_se": scores.sem(axis=1)}
    columns["r_hat"] = groups["r_hat"].max()
    columns |= {name: groups[name].sum() for name in flags}
    columns["seconds"] = groups["seconds"].mean()
    return pd.DataFrame(columns).reset_index()


def idle_settings(table: pd.DataFrame, design: Design) -> list[str]:
    """The settings, and the seed, that never changed a result. The method may have dropped them."""
    rows = table[~design.is_baseline(table)].dropna(subset="nll")
    names, idle = [*design.axes, "seed"], []
    fixed = ["prior", "fold"] if design.folds else ["prior"]
    for name in names:
        scores = rows.groupby([*fixed, *(other for other in names if other != name)])["nll"]
        if (scores.size() > 1).any() and (scores.nunique() == 1).all():
            idle.append(name)
    return idle


def to_csv(table: pd.DataFrame) -> str:
    return table.map(_as_text).rename(columns=_as_text).to_csv(index=False, lineterminator="\r\n")


def point_name(labels: dict[str, Any]) -> str:
    """Such as "temperature = 0.1, augment = flip"."""
    return ", ".join(f"{name} = {label_text(label)}" for name, label in labels.items())


def label_text(label: Any) -> str:
    return f"{label:.10g}" if isinstance(label, float) else str(label)


def _as_text(value: Any) -> Any:
    """A spreadsheet runs text that looks like a formula, unless it starts with an apostrophe."""
    if isinstance(value, str) and (
        value.startswith(_STARTS_A_FORMULA) or value.lstrip().startswith(_STARTS_A_FORMULA)
    ):
        return f"'{value}"
    return value
