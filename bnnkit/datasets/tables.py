"""The small sets: digits, wines, and UCI regressions split by Hernández-Lobato and Adams (2015).

A CSV file that a spreadsheet has saved again gives the same values.
"""

import csv
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from bnnkit.checks import check_choice, check_count, listed
from bnnkit.datasets.sources import Source, Split, WrongContentError, as_pair, check_md5, md5
from bnnkit.files import PathLike

WINE = Source(
    "Wine Quality",
    "https://archive.ics.uci.edu/ml/machine-learning-databases/wine-quality",
    ("wine", "wine-quality", "wine+quality"),
)
WINE_COLUMNS = (
    "fixed acidity",
    "volatile acidity",
    "citric acid",
    "residual sugar",
    "chlorides",
    "free sulfur dioxide",
    "total sulfur dioxide",
    "density",
    "ph",
    "sulphates",
    "alcohol",
    "quality",
)
# Rows, and the checksum of the values.
WINE_TABLES = {
    "red": (1599, "c539ea77784aeb8d0bffe05c409adf27"),
    "white": (4898, "a941e53d5572ab6574d2ebee41018ea7"),
}


def digits(*, seed: int = 0) -> Split:
    """scikit-learn's 1,797 handwritten digits, as [N, 1, 8, 8] in [0, 1]. Needs no download.

    `seed` picks the stratified 80/20 split.

    Examples:
        >>> train, test = bk.datasets.digits()
    """
    table = load_digits()
    x, y = table.images[:, None], table.target
    train, test = _stratified_rows(y, seed)
    return Split(as_pair(x[train], y[train], scale=16), as_pair(x[test], y[test], scale=16))


def wine(root: PathLike | None = None, *, download: bool = False, seed: int = 0) -> Split:
    """6,497 red and white wines in three classes: quality up to 5, 6, and from 7.

    The 13 features are 11 measurements, "is red" and "is white", all standardised by the training
    rows. `seed` picks the stratified 80/20 split, and `root` is as for `mnist`.

    Only 5,320 rows have distinct features, and all are kept. So about a quarter of the test rows
    also occur in training, which favours a model that memorises. Files that a spreadsheet has saved
    again are accepted, unless their values were rounded, edited or sorted.

    Examples:
        >>> train, test = bk.datasets.wine("~/data", download=True)
    """
    red, white = (
        WINE.load([f"winequality-{c}.csv"], partial(_read_wine, colour=c), root, download)
        for c in WINE_TABLES
    )
    table = np.concatenate([red, white])
    is_red = np.arange(len(table)) < len(red)
    x = np.column_stack([table[:, :-1], is_red, ~is_red])
    y = table[:, -1].clip(5, 7) - 5
    train, test = _stratified_rows(y, seed)
    x = (x - x[train].mean(0)) / x[train].std(0)
    return Split(as_pair(x[train], y[train]), as_pair(x[test], y[test]))


def _stratified_rows(y: np.ndarray, seed: int) -> list[np.ndarray]:
    seed = check_count("seed", seed, minimum=0)
    return train_test_split(np.arange(len(y)), test_size=0.2, stratify=y, random_state=seed)


def _read_wine(path: Path, *, colour: str) -> np.ndarray:
    rows, checksum = WINE_TABLES[colour]
    table = _read_cells(path)
    table.columns = table.columns.str.lower().str.replace(r"[\s_.]+", " ", regex=True).str.strip()
    missing = [name for name in WINE_COLUMNS if name not in table.columns]
    if missing:
        raise WrongContentError(f"does not name {listed(missing, most=3)} in its first line")
    cells = table.loc[:, ~table.columns.duplicated()][list(WINE_COLUMNS)]
    return _published_values(cells, rows, f"{colour} wines", checksum)


class Table(NamedTuple):
    title: str
    rows: int
    features: int
    target: str
    checksum: str


TABLES = {
    "yacht": Table(
        "Yacht Hydrodynamics", 308, 6, "residuary resistance", "ad3dae47fc755710a5a6eb395818c8a6"
    ),
    "energy": Table(
        "Energy Efficiency", 768, 8, "heating load", "b052e8a1b1fb2b3a1ff51e6a6f268347"
    ),
    "concrete": Table(
        "Concrete Compressive Strength", 1030, 8, "strength", "47a59b1881a01c2177e78f6b07535751"
    ),
}
SPLITS = 20


def uci(name: str, *, split: int = 0, root: PathLike | None = None) -> Split:
    """The regression set "yacht", "energy" or "concrete", in one of its 20 standard 90/10 splits.

    The features are standardised by the training rows, and the targets [N] keep their units.
    There is no download: `uci/NAME.csv` must lie under `root`, which is as for `mnist`.

    The splits are those of Hernández-Lobato and Adams (2015). The targets are the residuary
    resistance, the heating load and the compressive strength. Later columns are ignored.

    Examples:
        >>> train, test = bk.datasets.uci("yacht", split=3, root="~/data")
    """
    check_choice("name", name, TABLES)
    if check_count("split", split, minimum=0) >= SPLITS:
        raise ValueError(f"split must be from 0 to {SPLITS - 1}, got {split}.")
    table = TABLES[name]
    layout = (
        f"Save the UCI repository's {table.title} as {name}.csv: a line of column names, then its "
        f"{table.rows:,} rows in the published order, each with the {table.features} features and "
        f"the {table.target}."
    )
    source = Source(table.title, None, ("uci",), layout)
    values = source.load([f"{name}.csv"], partial(_read_uci, table=table), root, download=False)
    train, test = _standard_rows(table.rows, split)
    x, y = values[:, :-1], values[:, -1]
    x = (x - x[train].mean(0)) / x[train].std(0)
    inputs, targets = (torch.tensor(part, dtype=torch.float32) for part in (x, y))
    return Split((inputs[train], targets[train]), (inputs[test], targets[test]))


def _standard_rows(rows: int, split: int) -> tuple[np.ndarray, np.ndarray]:
    """The standard splits are successive shuffles by this stream, which NumPy keeps frozen."""
    stream = np.random.RandomState(1)
    order = [stream.permutation(rows) for _ in range(split + 1)][-1]
    cut = round(0.9 * rows)
    return np.sort(order[:cut]), order[cut:]


def _read_uci(path: Path, *, table: Table) -> np.ndarray:
    cells = _read_cells(path)
    columns = table.features + 1
    if cells.shape[1] < columns:
        raise WrongContentError(f"has {cells.shape[1]} of the {columns} columns")
    # The published energy table goes on with a second target, the cooling load.
    return _published_values(
        cells.iloc[:, :columns], table.rows, f"in {table.title}", table.checksum
    )


def _read_cells(path: Path) -> pd.DataFrame:
    """The text of each cell, under the names in the first line."""
    try:
        return pd.read_csv(
            path, sep=None, engine="python", encoding="utf-8-sig", dtype=str, na_filter=False
        ).fillna("")
    except (ValueError, csv.Error) as error:
        raise WrongContentError(f"is not a CSV table in UTF-8 ({error})") from None


def _published_values(cells: pd.DataFrame, rows: int, of: str, checksum: str) -> np.ndarray:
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
