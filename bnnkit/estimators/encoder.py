"""A raw table to the standardised inputs of a net."""

import dataclasses
import difflib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array

from bnnkit.checks import listed
from bnnkit.estimators import cells
from bnnkit.estimators.columns import (
    KINDS,
    Category,
    Column,
    Date,
    Number,
    Time,
    are_coded_dates,
    reason_to_leave_out,
    spellings,
)

MOST_ROWS, MOST_INPUTS, MOST_CELLS = 1_000_000, 2_000, 100_000_000

_FEWEST_LEVELS, _MOST_LEVELS, _ALL_LEVELS = 10, 100, 500  # for one column, and shared by all
STAND_INS = 20  # values that a column offers in place of a cell that the model cannot read
_INDICATOR_SCALE = 0.5  # the sd of an even split. A rare level's own sd would blow it up.


@dataclasses.dataclass
class TableEncoder:
    """What an estimator does to a table before the net sees it: its `encoder_`.

    Each input is (feature - mean) / scale, and 0 where the cell is missing or unknown. A column
    that had missing cells in training has one more feature, which marks them.

    Attributes:
        left_out: {column: why}, for identifiers, free text and columns that do not vary.

    Examples:
        >>> model = bk.BNNRegressor().fit(frame, target)
        >>> x = model.encoder_.transform(frame)
        >>> model.posterior_.predict(x).mean
    """

    names: list[str]  # of all columns in training, in order
    is_named: bool  # False for an array, whose columns go by position
    columns: list[Column]
    with_gaps: list[str]
    left_out: dict[str, str]
    mean: list[float]
    scale: list[float]
    stand_ins: list[list[float]]  # [features, STAND_INS]: evenly spread inputs of each column

    @classmethod
    def of(cls, table: Any) -> Self:
        """The encoder for a training table. It logs what it leaves out."""
        frame, is_named = as_frame(table)
        check_size(*frame.shape)
        self = cls(list(frame.columns), is_named, [], [], {}, [], [], [])
        kept = {}
        for name in self.names:
            values = cells.typed_input(frame[name])
            if reason := reason_to_leave_out(values, is_named):
                self.left_out[name] = reason
            else:
                kept[name] = values
        reasons = "; ".join(f"{name!r} ({why})" for name, why in self.left_out.items())
        if not kept:
            raise ValueError(f"No column is left to learn from: {reasons}. Add others.")
        if reasons:
            note(f"Columns left out: {reasons}.")
        texts = sum(values.dtype == "category" for values in kept.values())
        most = min(_MOST_LEVELS, max(_FEWEST_LEVELS, _ALL_LEVELS // max(1, texts)))
        self.columns = [_column_for(frame[name], values, most) for name, values in kept.items()]
        self.with_gaps = [name for name, values in kept.items() if values.isna().any()]
        check_size(len(frame), len(self.features))
        for column in self.columns:
            values = kept[column.name]
            self._add_scaling(column, frame[column.name] if column.kind == "time" else values)
        return self

    @property
    def features(self) -> list[str]:
        """The name of each input of the net."""
        gaps = {name: [f"missing({name})"] for name in self.with_gaps}
        return [f for column in self.columns for f in column.features + gaps.get(column.name, [])]

    def transform(self, table: Any) -> np.ndarray:
        """The net's inputs, as float32 [rows, features]. A DataFrame's columns go by name."""
        return np.nan_to_num(self.with_unknowns(table), copy=False)

    def with_unknowns(self, table: Any, owner: str = "the model") -> np.ndarray:
        """The inputs, but NaN for a new category, and for a gap in a column that had none."""
        frame, is_named = as_frame(table)
        if not (is_named and self.is_named):
            if frame.shape[1] != len(self.names):
                raise ValueError(
                    f"X has {frame.shape[1]} features, but {owner} is expecting "
                    f"{len(self.names)} features as input. Pass the columns that it was fitted on."
                )
            frame = frame.set_axis(self.names, axis=1)
        found = [find_column(column.name, frame.columns) for column in self.columns]
        if twice := [name for name, count in Counter(found).items() if count > 1]:
            raise ValueError(f"The model has several columns named like {twice[0]!r}. Pass each.")
        inputs = np.empty((len(frame), len(self.mean)), dtype=np.float32)
        start = 0
        for column, name in zip(self.columns, found, strict=True):
            block = self._block(column, frame[name])
            part = slice(start, start := start + block.shape[1])
            block = (block - self.mean[part]) / self.scale[part]
            is_known = self._marked_gaps(column, block)
            if isinstance(column, Category) and column.has_rest:
                is_known |= ~_gaps(column, frame[name])  # like the rare levels of training
            block[is_known] = np.nan_to_num(block[is_known])
            if (wrong := (np.abs(block) > np.finfo(np.float32).max).any(1)).any():
                cells.refuse(frame[name], wrong, "is far too large", "Correct the cell.")
            inputs[:, part] = block
        return inputs

    def note_unknown(self, table: Any, consequence: str) -> None:
        """Log the cells that the model never met the like of."""
        frame, is_named = as_frame(table)
        by_name, empty = is_named and self.is_named, {}
        for column in self.columns:
            name = find_column(column.name, frame.columns) if by_name else None
            values = frame[name] if by_name else frame.iloc[:, self.names.index(column.name)]
            if isinstance(column, Category) and not column.has_rest:
                text = cells.as_text(values)
                if len(new := text[text.notna() & (column.codes(text) < 0)]):
                    note(
                        f"Column {column.name!r} has values that the model does not know, in "
                        f"{counted(len(new), 'row')}: {listed(new.unique())}. {consequence}"
                    )
            if column.name not in self.with_gaps and (gaps := _gaps(column, values)).any():
                empty[column.name] = gaps
        if empty:
            rows = frame.index[np.any(list(empty.values()), axis=0)].tolist()
            note(
                f"Cells of {listed(empty)}, which had no gaps in training, are empty in "
                f"{counted(len(rows), 'row')}: {listed(rows)}. {consequence}"
            )

    def to_frame(self) -> pd.DataFrame:
        """The `mean` and `scale` of each feature: all that other code needs to make the inputs."""
        index = pd.Index(self.features, name="feature")
        return pd.DataFrame({"mean": self.mean, "scale": self.scale}, index)

    def record(self) -> dict[str, Any]:
        """Plain JSON values."""
        columns = [{"kind": column.kind, **dataclasses.asdict(column)} for column in self.columns]
        return vars(self) | {"columns": columns}

    @classmethod
    def restore(cls, record: dict[str, Any]) -> Self:
        columns = [KINDS[fields.pop("kind")](**fields) for fields in map(dict, record["columns"])]
        return dataclasses.replace(cls(**record), columns=columns)

    def __repr__(self) -> str:
        kinds = Counter(column.kind for column in self.columns)
        held = ", ".join(f"{kind}: {count}" for kind, count in kinds.items())
        return f"TableEncoder({held}, left out: {len(self.left_out)}, inputs: {len(self.mean)})"

    def _block(self, column: Column, values: pd.Series) -> np.ndarray:
        block = column.encode(values)
        if column.name not in self.with_gaps:
            return block
        return np.column_stack([block, _gaps(column, values)])

    def _marked_gaps(self, column: Column, scaled: np.ndarray) -> np.ndarray:
        return scaled[:, -1] > 0 if column.name in self.with_gaps else np.zeros(len(scaled), bool)

    def _add_scaling(self, column: Column, values: pd.Series) -> None:
        block = self._block(column, values)
        known = block[~np.isnan(block[:, 0])]
        # Far from zero, as timestamps are, a column would pass for constant.
        scaler = StandardScaler().fit(block - known[0])
        mean = scaler.mean_ + known[0]
        scale = np.full_like(scaler.scale_, _INDICATOR_SCALE)  # Sines are bounded too.
        if not isinstance(column, Category):
            scale[0] = scaler.scale_[0]
        self.mean += mean.tolist()
        self.scale += scale.tolist()
        # Quantiles, in an order of the column's own, so that several unknowns vary apart.
        places = np.random.default_rng(len(self.mean)).permutation(STAND_INS) + 0.5
        chosen = known[np.lexsort(known.T[::-1])[(places * len(known) / STAND_INS).astype(int)]]
        self.stand_ins += ((chosen - mean) / scale).T.round(2).tolist()


def as_frame(table: Any) -> tuple[pd.DataFrame, bool]:
    """A DataFrame whose columns have distinct texts as names, and whether the user gave those."""
    if hasattr(table, "to_pandas"):  # polars or Arrow
        table = table.to_pandas()
    if isinstance(table, list) and table and isinstance(table[0], Mapping):  # as JSON gives rows
        table = pd.DataFrame(table)
    if not isinstance(table, pd.DataFrame):
        array = check_array(table, dtype=None, ensure_all_finite=False)
        table = pd.DataFrame(array, copy=False)
    if table.empty:
        raise ValueError(f"The table has the shape {table.shape}. Give it rows and columns.")
    is_named = list(table.columns) != list(range(table.shape[1]))
    names = [str(name) if is_named else f"x{name}" for name in table.columns]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Several columns are named {listed(twice)}. Give each its own name.")
    return table.set_axis(names, axis=1), is_named


def find_column(wanted: str, names: Sequence[str]) -> str:
    """The column of that name or, failing that, of that name in another letter case."""
    if wanted in names:
        return wanted
    alike = [name for name in names if cells.folded(name) == cells.folded(wanted)]
    if len(alike) == 1:
        return alike[0]
    by_key = {cells.folded(name): name for name in names}
    near = [by_key[key] for key in difflib.get_close_matches(cells.folded(wanted), by_key)]
    near += [name for key, name in by_key.items() if cells.folded(wanted) in key]
    hint = f"Did you mean {listed(alike or dict.fromkeys(near))}?" if near else ""
    raise ValueError(
        f"The table has no column {wanted!r}. {hint or f'It has {listed(names, 20)}.'}"
    )


def check_size(rows: int, inputs: int) -> None:
    if rows > MOST_ROWS or inputs > MOST_INPUTS or rows * inputs > MOST_CELLS:
        raise ValueError(
            f"The table gives {rows:,} rows of {inputs:,} inputs. The limits are {MOST_ROWS:,} "
            f"rows, {MOST_INPUTS:,} inputs and {MOST_CELLS:,} of both multiplied. Take a sample "
            "of the rows or fewer columns, or pass a Dataset to bk.sgmcmc."
        )


def note(text: str) -> None:
    """Logged, not warned: the result is right, so `-W error` must not stop the fit."""
    logging.getLogger("bnnkit").warning("%s", text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _gaps(column: Column, values: pd.Series) -> np.ndarray:
    if isinstance(column, Category):
        return cells.as_text(values).isna().to_numpy()
    return np.isnan(column.encode(values)[:, 0])


def _column_for(raw: pd.Series, values: pd.Series, most_levels: int) -> Column:
    name = str(raw.name)
    if values.dtype == float:
        if are_coded_dates(values):
            note(
                f"Column {name!r} is taken as numbers. If they are dates, write them as 2024-01-31."
            )
        return Number.of(name, values)
    if values.dtype.kind == "m":
        return Time(name)
    if values.dtype != "category":
        return Date.of(name, values, cells.date_order(raw))
    column = Category.of(name, values.astype(object), most_levels)
    if column.has_rest:
        note(
            f"Of the {values.nunique():,} values of {name!r}, the {most_levels} most frequent are "
            "used. All others, new ones too, count as one."
        )
    if pd.api.types.is_numeric_dtype(raw):
        note(f"By its name, {name!r} is taken as categories. If it holds amounts, rename it.")
    if alike := spellings(column.levels):
        note(f"Column {name!r} has {alike}, which count as different values. Is that meant?")
    return column
