"""Whether the sampler's two estimates of its temperature match the target T.

R-hat cannot see a bias that all chains share. These can: for a tensor of d weights w with
momentum p, both p'p / d (kinetic) and w'∇U / d (configurational) have mean T.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from bnnkit.diagnostics.mixing import MIN_DRAWS_FOR_ARVIZ, arviz_statistic

OVERALL = "all weights"

# Shares of T that a finite step and minibatch noise are allowed: over all weights, and per tensor.
TOLERANCES = {"kinetic": (0.10, 0.20), "configurational": (0.25, 0.40)}
_FALSE_ALARM_RATE = 0.01  # for all readings together, if each sits at the edge of its tolerance


@dataclass(frozen=True, eq=False, repr=False)
class Temperatures:
    """Readings as multiples of `target`, so that 1 is right.

    `table` has a row per (kind, tensor), with the columns size, ratio (the mean over draws),
    error (its Monte-Carlo margin), tolerance and ok: |ratio - 1| <= tolerance + error.
    """

    target: float
    table: pd.DataFrame

    @property
    def kinds(self) -> list[str]:
        return list(self.table.index.unique("kind"))

    def __repr__(self) -> str:
        overall = self.table.xs(OVERALL, level="tensor")["ratio"]
        readings = ", ".join(f"{kind}={ratio:.2f} T" for kind, ratio in overall.items())
        return f"Temperatures(T={self.target:g}, {readings})"


def measure_temperatures(
    readings: Mapping[str, np.ndarray], sizes: Mapping[str, int], target: float
) -> Temperatures:
    """Judge finite readings {kind: [chains, draws, tensors]} of tensors with the given sizes."""
    size = np.array(list(sizes.values()))
    false_alarm_rate = _FALSE_ALARM_RATE / (len(readings) * (len(sizes) + 1))
    tables = {}
    for kind, reading in readings.items():
        per_tensor = np.asarray(reading, dtype=np.float64) / target
        overall = np.average(per_tensor, axis=-1, weights=size, keepdims=True)
        ratios = np.concatenate([overall, per_tensor], axis=-1)
        overall_tolerance, tensor_tolerance = TOLERANCES[kind]
        tables[kind] = pd.DataFrame(
            {
                "size": [size.sum(), *size],
                "ratio": ratios.mean((0, 1)),
                "error": margin_of_mean(ratios, false_alarm_rate),
                "tolerance": [overall_tolerance] + [tensor_tolerance] * len(sizes),
            },
            index=[OVERALL, *sizes],
        )
    table = pd.concat(tables, names=["kind", "tensor"])
    table["ok"] = (table["ratio"] - 1).abs() <= table["tolerance"] + table["error"]
    return Temperatures(target, table)


def margin_of_mean(values: np.ndarray, false_alarm_rate: float) -> np.ndarray:
    """Half the width of a Student-t interval, with the effective sample size as its count."""
    chains, draws, count = values.shape
    if chains * draws == 1:
        return np.full(count, np.inf)
    if draws < MIN_DRAWS_FOR_ARVIZ:
        ess = np.full(count, chains)
    else:
        ess = np.fmin(arviz_statistic("ess", values, method="mean"), chains * draws)
    quantile = stats.t.isf(false_alarm_rate / 2, np.maximum(ess - 1, 1))
    return quantile * values.std((0, 1), ddof=1) / np.sqrt(ess)
