"""The small sets that come without a test part: the digits and the wines."""

from functools import partial
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from bnnkit.checks import check_count, listed
from bnnkit.datasets.cells import published_values, read_cells
from bnnkit.datasets.sources import Source, WrongContentError
from bnnkit.datasets.split import Split, as_pair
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
    table = read_cells(path)
    table.columns = table.columns.str.lower().str.replace(r"[\s_.]+", " ", regex=True).str.strip()
    missing = [name for name in WINE_COLUMNS if name not in table.columns]
    if missing:
        raise WrongContentError(f"does not name {listed(missing, most=3)} in its first line")
    cells = table.loc[:, ~table.columns.duplicated()][list(WINE_COLUMNS)]
    return published_values(cells, rows, f"{colour} wines", checksum)
