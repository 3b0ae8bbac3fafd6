"""Three UCI regression sets, in the 20 splits of Hernández-Lobato and Adams (2015)."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bnnkit.checks import check_choice, check_count
from bnnkit.datasets.cells import published_values, read_cells
from bnnkit.datasets.sources import Source, WrongContentError
from bnnkit.datasets.split import Split
from bnnkit.files import PathLike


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
    values = source.load([f"{name}.csv"], partial(_read, table=table), root, download=False)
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


def _read(path: Path, *, table: Table) -> np.ndarray:
    cells = read_cells(path)
    columns = table.features + 1
    if cells.shape[1] < columns:
        raise WrongContentError(f"has {cells.shape[1]} of the {columns} columns")
    # The published energy table goes on with a second target, the cooling load.
    return published_values(
        cells.iloc[:, :columns], table.rows, f"in {table.title}", table.checksum
    )
