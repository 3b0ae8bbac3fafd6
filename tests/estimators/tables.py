"""A made-up table with the usual kinds of column, and a schedule that takes no time."""

import numpy as np
import pandas as pd

import bnnkit as bk

NOISE = 5.0
TINY = {"chains": 2, "schedule": bk.schedules.Cyclical(6, 60), "compile": True}


def houses(rows, seed=0):
    """The table, and the true mean of the price."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "listing": [f"L{seed}-{row:05}" for row in range(rows)],
            "area": rng.normal(1500, 300, rows).round(1),
            "town": rng.choice(["Ash", "Birch", "Cedar"], rows),
            "garden": rng.random(rows) < 0.5,
            "sold": pd.Timestamp("2020-03-01") + pd.to_timedelta(rng.integers(0, 300, rows), "D"),
            "rooms": rng.integers(1, 7, rows).astype(float),
        }
    )
    mean = (
        0.1 * table["area"]
        + table["town"].map({"Ash": 0, "Birch": 40, "Cedar": -30}).astype(float)
        + 25 * table["garden"]
        + 0.2 * (table["sold"] - pd.Timestamp("2020-03-01")).dt.days
    )
    table["price"] = (mean + rng.normal(0, NOISE, rows)).round(2)
    table.loc[rng.random(rows) < 0.1, "rooms"] = np.nan
    return table, mean.to_numpy()
