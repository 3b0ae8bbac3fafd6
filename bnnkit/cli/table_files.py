"""Read and write a table as people save it. A file that needs a flag gets a message with it."""

import argparse
import codecs
import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet

from bnnkit.checks import check_count, listed
from bnnkit.cli.shared import READING_FLAGS
from bnnkit.estimators import cells
from bnnkit.estimators.encoder import MOST_CELLS, MOST_ROWS, as_frame, check_size, counted, note
from bnnkit.files import write_atomically

_PARQUET, _TSV = (".parquet", ".pq"), (".tsv", ".tab")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".numbers", ".json", ".jsonl", ".gz", ".zip", ".pkl")
_SEPARATORS = {",": ",", ";": "';'", "\t": "tab", "|": "'|'"}
_TOP_LINES = 50  # that are searched for the header, to word a message
_SUMMARY = re.compile(r"(grand |sub-?)?(totals?|sum|average|mean)\W*", re.IGNORECASE)
_FORMULA = r"\s*(?:[=@\t\r]|[-+](?![\d.,' ]*(?:[eE][-+]?\d+)?%?$))"


@dataclass(frozen=True)
class Dialect:
    """How a text file is written, from the flags."""

    sep: str = ","
    decimal: str = "."
    thousands: str | None = None
    encoding: str = "utf-8"
    header: int | None = None  # counting from 1. None is the first row that is not empty.
    has_marks: bool = False  # whether a flag gave `decimal` or `thousands`

    @classmethod
    def of(cls, path: Path, options: argparse.Namespace) -> "Dialect":
        given = {n: v for n in READING_FLAGS if (v := getattr(options, n)) is not None}
        if given.get("sep", "tab" if path.suffix.lower() in _TSV else ",") in ("tab", r"\t"):
            given["sep"] = "\t"
        return cls(**given, has_marks="decimal" in given or "thousands" in given)

    def __post_init__(self) -> None:
        for name in ("sep", "decimal", "thousands"):
            if (mark := getattr(self, name)) is not None and (len(mark) != 1 or mark.isalnum()):
                raise ValueError(f"--{name} must be one character such as ',', got {mark!r}.")
        if self.decimal == self.thousands:
            raise ValueError(f"--thousands and --decimal are both {self.decimal!r}. Give each.")
        if self.header is not None:
            check_count("--header", self.header)
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f"--encoding {self.encoding} is unknown. Try cp1252.") from None


def read_table(path: Path, dialect: Dialect, wanted: Sequence[str]) -> pd.DataFrame:
    """The rows that are not empty, by their number in the file. A text file's cells stay text.

    `wanted` are the columns that the caller needs, by which a misplaced header is found.
    """
    check_format(path)
    if not path.is_file():
        raise ValueError(f"There is no file {path}.")
    if path.suffix.lower() in _PARQUET:
        table = _read_parquet(path)
    else:
        try:
            table = _read_text(path, dialect, wanted)
        except UnicodeError:
            raise ValueError(_wrong_encoding(path, dialect)) from None
        except csv.Error as error:
            raise ValueError(f"{path} is no table: {error}. Check its quotes.") from None
    if table.empty:
        raise ValueError(f"{path} has a header and no rows.")
    table = as_frame(table)[0]
    _check_rows(table, path)
    return table


def with_plain_numbers(table: pd.DataFrame, names: Iterable[str], dialect: Dialect) -> pd.DataFrame:
    """In these columns, numbers written with the dialect's marks become ones like 1234.5."""
    if (dialect.decimal, dialect.thousands) == (".", None):
        return table
    group, point = re.escape(dialect.thousands or ""), re.escape(dialect.decimal)
    whole = rf"(?:\d{{1,3}}(?:{group}\d{{3}})+|\d*)"
    table = table.copy(deep=False)
    for name in [name for name in names if pd.api.types.is_string_dtype(table[name])]:
        text = table[name].astype("string").str.normalize("NFKC").str.strip().fillna("")
        fits = text.str.fullmatch(rf"[-+−]?{whole}(?:{point}\d+)?(?:[eE][-+]?\d+)?")
        fits &= text.str.match(rf"[-+−]?{point}?\d")
        if (wrong := ~fits & text.str.fullmatch(r"[-+−]?\d*\.\d+")).any():
            fix = "Pass --thousands . if it groups digits, or else correct the cell."
            cells.refuse(text, wrong, f"has a point, under --decimal {dialect.decimal}", fix)
        plain = text.str.replace(dialect.thousands or "", "").str.replace(dialect.decimal, ".")
        table[name] = plain.where(fits, text)
    return table


def write_table(table: pd.DataFrame, path: Path, source: Path, dialect: Dialect) -> None:
    """In the format of the path's suffix, and otherwise as the source was written."""
    if path.suffix.lower() in _PARQUET:
        write_atomically(path, table.to_parquet(index=False))
        return
    sep = "," if source.suffix.lower() in _TSV and dialect.sep == "\t" else dialect.sep
    texts = {n: _inert(c) for n, c in table.items() if c.dtype.kind not in "biufmM"}
    text = pd.DataFrame(dict(table.items()) | texts).to_csv(
        sep="\t" if path.suffix.lower() in _TSV else sep,
        decimal=dialect.decimal,
        header=_inert(table.columns.to_series()).tolist(),
        index=False,
        lineterminator="\r\n",  # With "\n", a lone "\r" in a cell would go unquoted.
    )
    has_mark = dialect.encoding == "utf-8" and _start_of(source).startswith(codecs.BOM_UTF8)
    write_atomically(path, text.encode("utf-8-sig" if has_mark else dialect.encoding))


def check_format(path: Path) -> None:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"{path} is not CSV, TSV or Parquet. Use one of those.")


def _read_parquet(path: Path) -> pd.DataFrame:
    with path.open("rb") as file:
        try:
            metadata = pyarrow.parquet.read_metadata(file)
        except pyarrow.ArrowInvalid:
            raise ValueError(f"{path} is cut short or is not a Parquet file.") from None
        check_size(metadata.num_rows, metadata.num_columns)
        table = pd.read_parquet(file)
    table = table.reset_index(drop=not any(table.index.names))
    return table.set_axis(range(1, len(table) + 1)).rename(columns=str)


def _read_text(path: Path, dialect: Dialect, wanted: Sequence[str]) -> pd.DataFrame:
    with path.open(encoding=dialect.encoding) as file:
        lines = [line.lstrip("\ufeff") for line in islice(file, (dialect.header or 0) + _TOP_LINES)]
        header = _header_row(path, lines, dialect, wanted)
        width = len(_fields(lines[header - 1], dialect.sep))
        most = min(MOST_ROWS, MOST_CELLS // width)
        file.seek(0)
        try:
            rows = pd.read_csv(
                file,
                sep=dialect.sep,
                header=None,  # or pandas would rename doubles, and take a long row's start as index
                skiprows=header - 1,
                nrows=most + 2,
                dtype="string[pyarrow]",
                na_filter=False,
                skipinitialspace=True,
                skip_blank_lines=False,
            )
        except pd.errors.ParserError as error:
            cause = str(error).rpartition("error: ")[2].strip()
            raise ValueError(
                f"{path} cannot be read: {cause}. Check that row's quotes and separators. If the "
                f"names of the columns are not in row {header}, give their row with --header."
            ) from None
    if len(rows) > most + 1:
        raise ValueError(
            f"{path} has over {most:,} rows, the limit for {width} columns. Split it, or take a "
            "sample of its rows."
        )
    rows.index += header
    _check_fields(rows, path, dialect)
    is_filled = rows.apply(lambda column: column.str.strip() != "").astype(bool)
    rows = rows.loc[is_filled.any(axis=1), is_filled.any(axis=0)]
    names = [name if name.strip() else f"Unnamed: {at}" for at, name in rows.iloc[0].items()]
    return rows.iloc[1:].set_axis(names, axis=1)


def _check_fields(rows: pd.DataFrame, path: Path, dialect: Dialect) -> None:
    """What pandas lets pass: a row with too few fields, a stray quote, and 1.234 for 1234."""
    width, body = rows.shape[1], rows.iloc[1:]
    if (body[width - 1] == "").any():
        with path.open(encoding=dialect.encoding, newline="") as file:
            records = enumerate(csv.reader(file, delimiter=dialect.sep, skipinitialspace=True), 1)
            short = [row for row, f in records if len(f) < width and "".join(f).strip()]
        if short := [row for row in short if row > rows.index[0]]:
            note(
                f"{path} has fewer fields than its header in {counted(len(short), 'row')}: "
                f"{listed(short)}. The last ones count as empty. If others are missing, add them."
            )
    whole_row = rf"\n(?:[^\n]*{re.escape(dialect.sep)}){{{width - 1}}}[^\n]*\n"
    for _, column in body.items():
        if (merged := column.str.contains(whole_row)).any() and width > 2:
            note(
                f"A quoted cell in row {column.index[merged][0]} of {path} holds what look like "
                "whole rows. If they are, delete the stray quote."
            )
    if dialect.sep == ";" and not dialect.has_marks:
        grouped = r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+"
        figures = [c[c.str.fullmatch(rf"{grouped}|[-+]?\d*\.\d+")] for _, c in body.items()]
        if len(found := pd.concat(figures)) and found.str.fullmatch(grouped).all():
            raise ValueError(
                f"Row {found.index[0]} of {path} has {found.iloc[0]!r}, whose point may group "
                "digits. If so, pass --thousands . --decimal , and otherwise --decimal ."
            )


def _header_row(path: Path, lines: list[str], dialect: Dialect, wanted: Sequence[str]) -> int:
    """The row that the flags name. It is refused if the wanted columns show that they are wrong."""
    if any("\0" in line for line in lines):
        if b"\0" in _start_of(path):
            raise ValueError(_wrong_encoding(path, dialect))
        raise ValueError(f"{path} has NUL characters, so it is not plain text. Export it again.")
    filled = [row for row, line in enumerate(lines, 1) if any(_fields(line, dialect.sep))]
    if not filled:
        raise ValueError(f"{path} is empty.")
    header, keys = dialect.header or filled[0], set(map(cells.folded, wanted))
    if header not in filled:
        raise ValueError(f"--header {header} is an empty row of {path}. Rows count from 1.")

    def found(row: int, sep: str) -> tuple[int, int]:
        names = set(_fields(lines[row - 1], sep))
        return len(keys & names), len(names - {""}) > 1

    given = header, dialect.sep
    best = max([given, *((r, s) for r in filled for s in _SEPARATORS)], key=lambda at: found(*at))
    if found(*best) > found(*given) and (found(*best)[0] or not found(*given)[1]):
        flags = [f"--header {best[0]}"] * (best[0] != header)
        flags += [f"--sep {_SEPARATORS[best[1]]}"] * (best[1] != dialect.sep)
        raise ValueError(
            f"The names of the columns in {path} seem to be in row {best[0]}, separated by "
            f"{best[1]!r}. Pass {' '.join(flags)}."
        )
    return header


def _fields(line: str, sep: str) -> list[str]:
    return [cells.folded(f) for f in next(csv.reader([line], delimiter=sep, skipinitialspace=True))]


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def _wrong_encoding(path: Path, dialect: Dialect) -> str:
    start = _start_of(path)
    is_wide = b"\0" in start or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return (
        f"{path} is not text in {dialect.encoding}. Give its encoding, such as "
        f"--encoding {'utf-16' if is_wide else 'cp1252'}."
    )


def _check_rows(table: pd.DataFrame, path: Path) -> None:
    """Refuse rows that hold no data, but would pass for it."""
    texts = [(name, column) for name, column in table.items() if column.dtype == "string"]
    if len(texts) == table.shape[1] > 1:
        repeats = table.index[pd.concat([c == name for name, c in texts], axis=1).all(axis=1)]
        if len(repeats):
            raise ValueError(
                f"{path} has the header again in {counted(len(repeats), 'row')}: "
                f"{listed(repeats)}. Delete them."
            )
    for name, column in texts:
        last: Any = column.iloc[-1]
        if _SUMMARY.fullmatch(str(last).strip()) and (column == last).sum() == 1:
            text = f"Row {column.index[-1]} of {path} has {last!r} in column {name!r}"
            if name != table.columns[0] or len(table) < 3:
                note(f"{text}. Delete the row if it sums up the others.")
            else:
                raise ValueError(f"{text}, so it seems to sum up the others. Delete that row.")


def _inert(column: pd.Series) -> pd.Series:
    """A spreadsheet would run a cell like =1+1. With an apostrophe before it, it stays text."""
    text = column.astype("string[python]")
    return text.mask(text.str.match(_FORMULA, na=False), "'" + text)
