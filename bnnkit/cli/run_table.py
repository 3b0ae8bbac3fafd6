"""`bnnkit run --data FILE --target COLUMN`: a table to a scored model."""

import argparse
import shlex
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bnnkit.checks import check_count, check_fraction, check_positive, listed
from bnnkit.cli import choices, shared
from bnnkit.cli.table_files import Dialect, read_table, with_plain_numbers
from bnnkit.estimators import BNNClassifier, BNNRegressor, cells, recipe
from bnnkit.estimators.columns import KINDS, Column
from bnnkit.estimators.encoder import counted, find_column, note
from bnnkit.priors import Prior
from bnnkit.runtime import choose_seed

_HELD_OUT = 0.2
_MOST_HELD_OUT = 10_000  # More would barely sharpen the scores.
_FEWEST_ROWS = 10
_FEW_CLASSES, _ROWS_A_CLASS = 10, 5  # Whole numbers within these are taken as classes.
_SHOWN_CLASSES, _SHOWN_COLUMNS = 8, 20


def run(options: argparse.Namespace) -> int:
    started = time.monotonic()
    model = _model_options(options)
    share = check_fraction("--holdout", _HELD_OUT if options.holdout is None else options.holdout)
    x, target, categories = _read(options)
    task = options.task or ("classes" if target.name in categories else None)
    y, is_classes = _as_target(target, task)
    x = _typed(x.loc[y.index], categories)
    held_out = _held_out(y, is_classes, share, options.seed)
    out = shared.out_folder(options)

    if options.max_time is not None:
        model["max_time"] = max(options.max_time - (time.monotonic() - started), 1e-3)
    fitted = (BNNClassifier if is_classes else BNNRegressor)(**model)
    fitted.fit(x[~held_out], y[~held_out]).save(out / "model.safetensors")
    _say_kinds(fitted.encoder_.columns)
    if held_out.any():
        report = fitted.diagnose(x[held_out], y[held_out])
        print(f"Fitted on {(~held_out).sum():,} rows, and scored on {held_out.sum():,} others.")
    else:
        report = fitted.report_
        print(f"Fitted on all {len(x):,} rows. Scores on training rows are optimistic.")
    status = shared.publish(report, fitted.posterior_, options.method, out)
    print(f"Model: bnnkit predict {shlex.quote(str(out / 'model.safetensors'))} FILE")
    return status


def _model_options(options: argparse.Namespace) -> dict[str, Any]:
    """Flags that were left out stay with the recipe for tables."""
    if options.target is None:
        raise ValueError(
            f"--data {options.data} is none of {', '.join(choices.DATA)}. For a table of your "
            "own, name the column to predict with --target."
        )
    shared.refuse_given(options, ["calibrate", "root", "download"], "is for the named data sets")
    if options.net != "fcnn":
        raise ValueError(f"--net {options.net} needs images, and {options.data} is a table.")
    settings = shared.given(options, ["chains", *shared.SAMPLER_FLAGS])
    if "max_time" in settings:
        check_positive("--max-time", settings.pop("max_time"))
    if options.method == "ensemble" and "chains" in settings:
        settings["members"] = settings.pop("chains")
    if options.epochs is not None:
        settings |= choices.length_of(options.method, check_count("--epochs", options.epochs))
    if options.device is not None:
        settings["device"] = options.device
    return {
        "prior": _prior(options),
        "method": options.method,
        "options": settings,
        "random_state": choose_seed(options.seed),
        "progress": True,
    }


def _prior(options: argparse.Namespace) -> Prior | None:
    if options.prior == "auto":  # the recipe's own, so that naming the default changes nothing
        return replace(recipe.default_prior(), gain=1.0 if options.gain is None else options.gain)
    is_default = options.prior is None and options.gain is None
    return None if is_default else shared.prior_of(options.prior or "gaussian", options)


def _read(options: argparse.Namespace) -> tuple[pd.DataFrame, pd.Series, set[str]]:
    path = Path(options.data).expanduser()
    dialect = Dialect.of(path, options)
    table = read_table(path, dialect, [options.target])
    target = find_column(options.target, table.columns)
    dropped, categories = (
        {find_column(name, table.columns) for name in names or ()}
        for names in (options.drop, options.categories)
    )
    table = table.drop(columns=list(dropped - {target}))
    if table.shape[1] == 1:
        raise ValueError(f"{path} has no column to predict {target!r} from. Check --sep.")
    table = with_plain_numbers(table, [name for name in table if name not in categories], dialect)
    return table.drop(columns=target), table[target], categories


def _as_target(column: pd.Series, task: str | None) -> tuple[pd.Series, bool]:
    """The values in the rows that have one, and whether they are classes. It says which."""
    text = cells.as_text(column)
    if task == "numbers":
        values = cells.as_numbers(column)
    else:
        values = text if task == "classes" and not _are_numbers(text) else cells.typed(column)
    if values.dtype.kind in "mM":
        raise ValueError(
            f"The target {column.name!r} holds dates or times. Predict a number of days or hours "
            "instead, or pass --task classes."
        )
    if missing := int(values.isna().sum()):
        note(f"Left out because the target is missing: {counted(missing, 'row')}.")
    values = values.dropna()
    if len(values) < _FEWEST_ROWS:
        raise ValueError(
            f"The target {column.name!r} has a value in {counted(len(values), 'row')}, and a fit "
            f"needs {_FEWEST_ROWS}."
        )
    is_numeric = values.dtype == float
    is_whole = is_numeric and bool(((values % 1 == 0) & (values.abs() < 2**53)).all())
    are_few = is_whole and values.nunique() <= min(_FEW_CLASSES, len(values) / _ROWS_A_CLASS)
    if task == "numbers" or (task is None and is_numeric and not are_few):
        _refuse_total(values)
        print(
            f"Target {column.name!r}: numbers, from {values.min():g} to {values.max():g}. "
            "For classes, pass --task classes."
        )
        return values, False
    if text[values.index].str.lower().isin(["true", "false"]).all():
        values = values.astype(bool)
    else:
        values = values.astype(int) if is_whole else cells.as_text(values)
    counts = values.value_counts().sort_index()
    if task is None and len(counts) > max(_FEW_CLASSES, len(values) / 2):
        raise ValueError(
            f"The target {column.name!r} has {len(counts):,} values in {len(values):,} rows, such "
            f"as {counts.index[0]!r}, so it holds neither numbers nor classes that can be learnt."
        )
    shown = [f"{name!r} ({rows:,})" for name, rows in counts.head(_SHOWN_CLASSES).items()]
    print(
        f"Target {column.name!r}: {len(counts):,} classes, {', '.join(shown)}"
        f"{', ...' if len(counts) > len(shown) else '.'}"
        f"{' For numbers, pass --task numbers.' if is_numeric else ''}"
    )
    return values, True


def _are_numbers(text: pd.Series) -> bool:
    present = text.dropna().drop_duplicates().str.lower()
    return bool(pd.to_numeric(present.replace(cells.BOOLEANS), errors="coerce").notna().all())


def _refuse_total(values: pd.Series) -> None:
    last, others = values.iloc[-1], values.iloc[:-1]
    if abs(last) > 4 * others.abs().max() and np.isclose(last, others.sum(), rtol=1e-3):
        is_last = values.index == values.index[-1]
        cells.refuse(values, is_last, "is the sum of the rows above", "Delete that row.")


def _typed(table: pd.DataFrame, categories: set[str]) -> pd.DataFrame:
    """All rows are checked now, so that a held-out one cannot stop the run after the fit."""
    columns = {}
    for name, column in table.items():
        values = cells.typed_input(column.astype("category") if name in categories else column)
        # Dates stay text, from which the model learns whether the day comes first.
        columns[name] = column if values.dtype.kind in "mM" else values
    # Sorted, so that the order of the file's columns cannot change the fit.
    return pd.DataFrame({name: columns[name] for name in sorted(columns, key=cells.folded)})


def _say_kinds(columns: list[Column]) -> None:
    for kind in KINDS:
        if names := [column.name for column in columns if column.kind == kind]:
            print(f"Read as a {kind}: {listed(names, _SHOWN_COLUMNS)}.")


def _held_out(y: pd.Series, is_classes: bool, share: float, seed: int) -> np.ndarray:
    """A random share of the rows, or of each class. Every class keeps a row to learn from."""
    order = pd.Series(np.random.default_rng(seed).permutation(len(y)))
    groups = order.groupby(y.to_numpy() if is_classes else np.zeros(len(y)))
    sizes = groups.transform("size")
    wanted = (sizes * min(share, _MOST_HELD_OUT / len(y))).round()
    return (groups.rank() <= wanted.clip(upper=sizes - 1)).to_numpy()
