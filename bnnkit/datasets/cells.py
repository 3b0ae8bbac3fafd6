"""CSV tables of numbers, read so that a copy saved again by a spreadsheet gives the same."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd

from bnnkit.datasets.sources import WrongContentError, check_md5, md5


def read_cells(path: Path) -> pd.DataFrame:
    """The text of each cell, under the names in the first line."""
    try:
        return pd.read_csv(
            path, sep=None, engine="python", encoding="utf-8-sig", dtype=str, na_filter=False
        ).fillna("")
    except (ValueError, csv.Error) as error:
        raise WrongContentError(f"is not a CSV table in UTF-8 ({error})") from None


def published_values(cells: pd.DataFrame, rows: int, of: str, checksum: str) -> np.ndarray:
    """The numbers in `cells`, if there are `rows` rows whose millionths have that MD5."""
    cells = cells[(cells != "").any(axis="columns")]
    # Taking a comma for the decimal mark is safe, because the checksum catches a wrong guess.
    numbers = cells.apply(lambda c: pd.to_numeric(c.str.replace(",", "."), errors="coerce"))
    values = numbers.to_numpy(float)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise WrongContentError(
            f"has {cells.iat[row, column]!r} in place of a number in data row {row + 1}, "
            f"column {cells.columns[column]!r}"
        )
    if len(values) != rows:
        raise WrongContentError(f"has {len(values):,} rows, but there are {rows:,} {of}")
    millionths = np.rint(values * 1e6) + 0.0  # Adding zero turns -0 into 0.
    check_md5(
        md5(millionths.astype("<f8").tobytes()),
        checksum,
        "the published values: some were rounded, edited or sorted",
    )
    return millionths / 1e6
