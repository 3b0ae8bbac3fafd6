"""A sweep's results as tables: a row per cell, and a row per group of repeats."""

import math
from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class Design:
    """What a sweep compared."""

    priors: list[str]
    axes: dict[str, list[Any]]  # the labels of each setting
    metrics: list[str]
    repeats: int
    has_baseline: bool

    @property
    def temperature(self) -> str | None:
        return next((name for name in TEMPERATURES if self.is_numeric(name)), None)

    def is_numeric(self, axis: str) -> bool:
        return axis in self.axes and not isinstance(self.axes[axis][0], str)

    def is_baseline(self, table: pd.DataFrame) -> pd.Series:
        return (table["prior"] == BASELINE) & self.has_baseline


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
    columns = ["prior", *design.axes, "repeat", "seed", *design.metrics, *_ABOUT_THE_FIT]
    per_repeat = len(rows) // design.repeats
    in_groups = [row for first in range(per_repeat) for row in rows[first::per_repeat]]
    return pd.DataFrame(in_groups, columns=columns)


def summarise(table: pd.DataFrame, design: Design) -> pd.DataFrame:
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
        columns |= {metric: groups[metric].mean(), f"{metric}_se": groups[metric].sem()}
    columns["r_hat"] = groups["r_hat"].max()
    columns |= {name: groups[name].sum() for name in flags}
    columns["seconds"] = groups["seconds"].mean()
    return pd.DataFrame(columns).reset_index()


def idle_settings(table: pd.DataFrame, design: Design) -> list[str]:
    """The settings, and the seed, that never changed a result. The method may have dropped them."""
    rows = table[~design.is_baseline(table)].dropna(subset="nll")
    names, idle = [*design.axes, "seed"], []
    for name in names:
        scores = rows.groupby(["prior", *(other for other in names if other != name)])["nll"]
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
