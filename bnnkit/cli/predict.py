"""Write a table's rows back with a model's predictions, and their intervals or probabilities."""

import argparse
from pathlib import Path
from typing import Any

import bnnkit as bk
from bnnkit.cli import shared
from bnnkit.files import read_stored, writable_folder

_DIGITS = 7  # as many as the fit has, in float32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="the model.safetensors of `bnnkit run`, or of an estimator's save")
    add("file", type=Path, help="a CSV, TSV or Parquet file with the model's columns")
    add("--out", metavar="FILE", type=Path, default=Path("predictions.csv"), help=shared.DEFAULT)
    add("--level", type=float, default=0.9, help=f"of the intervals; {shared.DEFAULT}")
    shared.add_reading_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from bnnkit.cli import table_files  # here, since it loads pandas and scikit-learn
    from bnnkit.estimators.encoder import counted, find_column

    path, out = options.file.expanduser(), options.out.expanduser()
    if not 0 < options.level < 1:
        raise ValueError(f"--level must lie between 0 and 1, like 0.9, got {options.level:g}.")
    if out.resolve() in (path.resolve(), options.model.expanduser().resolve()):
        raise ValueError(f"--out {out} would overwrite an input. Give another name.")
    table_files.check_format(out)
    model, dialect = _load(options.model), table_files.Dialect.of(path, options)
    columns = model.encoder_.columns
    table = table_files.read_table(path, dialect, [column.name for column in columns])
    numbers = [find_column(c.name, table.columns) for c in columns if c.kind == "number"]
    writable_folder(out.parent, "--out ")

    x = table_files.with_plain_numbers(table, numbers, dialect)
    added = _predictions(model, x, options.level)
    while not added.keys().isdisjoint(table.columns):
        added = {f"new_{name}": values for name, values in added.items()}
    table_files.write_table(table.assign(**added), out, path, dialect)
    print(f"Wrote {counted(len(table), 'row')} to {out}, with {', '.join(map(repr, added))}.")
    return 0


def _load(path: Path) -> Any:
    if not path.expanduser().exists():
        raise ValueError(f"There is no file {path}. The order is: bnnkit predict MODEL FILE.")
    if read_stored(path).kind != "estimator":
        raise ValueError(
            f"{path} is no model of a table. Give the model.safetensors that "
            "`bnnkit run --data FILE --target COLUMN` wrote."
        )
    model = bk.load(path)
    if not model.encoder_.is_named:
        raise ValueError(f"{path} was fitted on columns without names. Fit it on a DataFrame.")
    return model


def _predictions(model: Any, table: Any, level: float) -> dict[str, Any]:
    target = model.target_name_.strip()
    if isinstance(model, bk.BNNClassifier):
        probs = model.predict_proba(table)
        added = {f"p({name})": _rounded(p) for name, p in zip(model.classes_, probs.T, strict=True)}
        return {f"{target}_predicted": model.classes_[probs.argmax(1)], **added}
    summary = model.predict_frame(table, level).rename(columns={"mean": "predicted"})
    return {f"{target}_{name}": _rounded(values) for name, values in summary.items()}


def _rounded(values: Any) -> list[float]:
    return [float(f"{value:.{_DIGITS}g}") for value in values]
