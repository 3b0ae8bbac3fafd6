"""A column's cells as numbers, dates or text. A cell that could be misread is refused."""

import re
import unicodedata
from collections.abc import Collection
from typing import Any, Literal, NoReturn

import numpy as np
import pandas as pd
from pandas.api import types

DateOrder = Literal["day-first", "month-first"]

_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "NaT"]
# These may name a category, but no number or date.
_NO_VALUE = ["na", "n.a.", "nan", "none", "null", "nil", "missing", "unknown", *"?-–—."]
BOOLEANS = {"true": "1", "false": "0"}
_NEARLY_ALL = 0.9  # of a column's cells. The rest are then mistakes, and not categories.
_FEW_VALUES = 12
_FEW_WORDS = 4  # distinct ones among many numbers, such as "<0.5" or "refused"
_LAST_SHORT_YEAR = 2040  # of those written with two digits. Later ones may be of the 1900s.
_NO_DATE = ("0001-01-01", "9999-12-31")  # what databases write for none

IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|uuid|key|no|nr|number)\W*$|^id[\W_]|^(index|row|unnamed: 0|)$)|[a-z]I[Dd]$"
)
_CODE = re.compile(
    r"(?i:(^|[\W_])(id|zip|(zip|post|postal|bar)?code|(tele)?phone)\W*$)|[a-z](I[Dd]|Code)$"
)

_DIGITS = r"\d(?:[\d.,' ]*\d)?"
_WITH_MARKS = re.compile(rf"[$€£¥(+\-−]{{0,3}} ?{_DIGITS} ?(?P<unit>[^\d ]{{0,8}})")
_WITH_COMMA = r"[-+−]?\d+,\d+"
_TIME = r"(?P<time>(?:[ T,].*)?)"
_CLOCK = re.compile(r"([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?( ?[ap]m)?", re.IGNORECASE)
_YEAR_FIRST = re.compile(rf"\d{{4}}([-/.])\d\d?\1\d\d?{_TIME}")
_NO_DAY = re.compile(r"\d{4}-\d\d|(0?[1-9]|1[0-2])/(19|20)\d\d")
_YEAR_LAST = re.compile(
    rf"(?P<a>\d\d?)(?P<mark>[-/.]) ?(?P<b>\d\d?)(?P=mark) ?(?P<year>\d{{4}}|\d\d){_TIME}"
)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NAMED_MONTH = re.compile(
    rf"(?:[a-z]+,? )?(?:\d\d?\w*\W+{_MONTH}\W+\d\d(?:\d\d)?|{_MONTH}\W+(?:\d\d?\w*\W+)?\d{{4}})"
    + _TIME,
    re.IGNORECASE,
)


def typed(column: pd.Series, order: DateOrder | None = None) -> pd.Series:
    """The column as what it holds: floats, dates in UTC, times of day, or a categorical."""
    if _holds_numbers(column):
        return as_numbers(column)
    if _holds_dates(column):
        return as_dates(column, order)
    text = as_text(column)
    counts = _values(text).value_counts()
    if not isinstance(column.dtype, pd.CategoricalDtype) and len(counts):
        cells = counts.index.to_series()
        is_number = _plain_numbers(cells).notna()
        if is_number.all():
            return as_numbers(column)
        if _are_nearly_all(counts, cells.map(_looks_like_date)):
            _check_short_years(text)
            return as_dates(text, order)
        if cells.str.fullmatch(_CLOCK).all():
            return as_times(text)
        if (is_number | cells.str.fullmatch(_WITH_COMMA)).all():
            return as_numbers(text)  # which refuses them
        has_few_values = len(counts) <= min(_FEW_VALUES, counts.sum() / 2)  # such as 1, 2, "3+"
        has_few_words = is_number.sum() > _FEW_VALUES and (~is_number).sum() <= _FEW_WORDS
        are_figures = has_few_words or _are_nearly_all(counts, is_number | _have_units(cells))
        if are_figures and not has_few_values:
            _check_single_values(column)
            return as_numbers(text)  # which names the first cell that is none
    return text.astype("category")


def typed_input(column: pd.Series) -> pd.Series:
    """`typed`, but whole numbers that only label things, as a postcode does, are categories."""
    name = tidy(column.name)
    if _holds_dates(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return typed(column)
    if _CODE.search(name) or IDENTIFIER.search(name):
        text = as_text(column)
        cells = _values(text).dropna().drop_duplicates().astype("string")
        are_whole = cells.str.fullmatch(r"\d+(\.0+)?").all()
        are_words = _plain_numbers(cells).isna().any() and not cells.map(_looks_like_date).all()
        if _CODE.search(name) if are_whole else are_words:
            return text.astype("category")
    elif not types.is_numeric_dtype(column):
        text = column.astype("string").str.strip().dropna()
        if text.str.fullmatch(r"0\d{3,}").any() and text.str.fullmatch(r"\d*").all():
            return as_text(column).astype("category")
    return typed(column)


def as_numbers(column: pd.Series) -> pd.Series:
    """float64, with NaN for a missing cell. Booleans are 0 and 1."""
    if types.is_timedelta64_dtype(column):
        return column.dt.total_seconds()
    if types.is_complex_dtype(column):
        raise ValueError(f"Complex data not supported: split {_name(column)} into two columns.")
    if types.is_numeric_dtype(column):
        numbers = pd.Series(column.to_numpy(float, na_value=np.nan), column.index, name=column.name)
    else:
        numbers = _plain_numbers(column.astype("string"))
        if (rest := numbers.isna().to_numpy()).any():
            text = _values(as_text(column[rest]))
            numbers[rest] = tidied = _plain_numbers(text).to_numpy()
            if (wrong := text.notna() & np.isnan(tidied)).any():
                _refuse_number(text, wrong)
    if (infinite := np.isinf(numbers)).any():
        refuse(numbers, infinite, "is not finite", "Correct the cell, or leave it empty.")
    return numbers


def as_dates(column: pd.Series, order: DateOrder | None = None) -> pd.Series:
    """Times in UTC. `order` settles dates like 01/02/2024 where the column itself does not."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if types.is_datetime64_any_dtype(column):
        return pd.to_datetime(column, utc=True)
    text = _values(as_text(column))
    text = text.mask(text.astype("string").str.startswith(_NO_DATE, na=False))
    order = date_order(text) or order
    spelled = {}
    for cell in filter(_looks_like_date, text.dropna().unique()):
        if parts := _YEAR_LAST.fullmatch(cell):
            if order is None:
                refuse(
                    text,
                    text == cell,
                    "may have the day or the month first",
                    "Write dates as 2024-01-31, or convert them with pandas.to_datetime.",
                )
            day, month = parts.group("a", "b") if order == "day-first" else parts.group("b", "a")
            year = int(parts["year"])
            year += 0 if year > 99 else 1900 if year > 68 else 2000  # as strptime does
            if int(month) <= 12:
                spelled[cell] = f"{year:04}-{month:0>2}-{day:0>2}{parts['time']}"
        else:
            spelled[cell] = cell
    dates = pd.to_datetime(text.map(spelled), format="mixed", errors="coerce", utc=True)
    if (wrong := text.notna() & dates.isna()).any():
        refuse(text, wrong, "is not a date", "Write it as 2024-01-31, or leave the cell empty.")
    if (late := dates.dt.year > _LAST_SHORT_YEAR).any():
        late &= ~text.astype("string").str.contains(r"\d{4}", na=False)
        if late.any():
            refuse(text, late, "does not give its century", "Write dates as 1964-01-31.")
    return dates


def as_times(column: pd.Series) -> pd.Series:
    """Times of day, as the time since midnight."""
    text = _values(as_text(column))
    clocks = "1970-01-01 " + text.astype("string")
    times = pd.to_datetime(clocks, format="mixed", errors="coerce", utc=True)
    is_clock = text.map(_CLOCK.fullmatch, na_action="ignore").notna() & times.notna()
    if (wrong := text.notna() & ~is_clock).any():
        refuse(text, wrong, "is not a time of day", "Write it as 17:30, or leave the cell empty.")
    return times - pd.Timestamp(0, tz="UTC")


def date_order(column: pd.Series) -> DateOrder | None:
    """The order that the column's own dates prove, by a number above 12."""
    if types.is_datetime64_any_dtype(column):
        return None
    proofs: dict[DateOrder, str] = {}
    for cell in column.dropna().unique():
        if parts := _YEAR_LAST.fullmatch(str(cell).strip()):
            if int(parts["a"]) > 12 >= int(parts["b"]):
                proofs.setdefault("day-first", cell)
            elif int(parts["b"]) > 12 >= int(parts["a"]):
                proofs.setdefault("month-first", cell)
    if len(proofs) == 2:
        raise ValueError(
            f"The {_name(column)} has the day first in "
            f"{proofs['day-first']!r} and the month first in {proofs['month-first']!r}. "
            "Write all dates one way, best as 2024-01-31."
        )
    return next(iter(proofs), None)


def as_text(column: pd.Series) -> pd.Series:
    """Texts with one spelling of each character and space, and None for a missing cell."""
    try:
        codes, values = pd.factorize(column)
    except TypeError:  # Lists and the like cannot be hashed.
        codes, values = pd.factorize(column.map(str, na_action="ignore"))
    texts = [None if (text := tidy(value)) in _MISSING else text for value in values.tolist()]
    cells = np.array([*texts, None], dtype=object)[codes]
    return pd.Series(cells, column.index, dtype=object, name=column.name)


def tidy(value: Any) -> str:
    """1.0 is "1", since pandas turns whole numbers into floats beside a missing cell."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return " ".join(unicodedata.normalize("NFKC", str(value)).split())


def folded(name: Any) -> str:
    """What is left of a name without its letter case and outer spaces."""
    return tidy(name).casefold()


def refuse(column: pd.Series, wrong: Any, problem: str, fix: str) -> NoReturn:
    """Name the first of the `wrong` cells by its index label."""
    cells = column[np.asarray(wrong, dtype=bool)]
    others = f" ({len(cells) - 1:,} more like it)" if len(cells) > 1 else ""
    raise ValueError(
        f"Row {cells.index[0]} of {_name(column)} has {cells.tolist()[0]!r}{others}, which "
        f"{problem}. {fix}"
    )


def _name(column: pd.Series) -> str:
    return f"column {column.name!r}"


def _holds_numbers(column: pd.Series) -> bool:
    """By the type, or by a quick look that spares long columns of figures the tidying."""
    if types.is_numeric_dtype(column) or types.is_timedelta64_dtype(column):
        return True
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    text = column.astype("string").dropna()
    return bool(text.str.fullmatch(r"(?:[-+]?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?)?").all())


def _holds_dates(column: pd.Series) -> bool:
    return types.is_datetime64_any_dtype(column) or isinstance(column.dtype, pd.PeriodDtype)


def _values(text: pd.Series) -> pd.Series:
    return text.mask(text.astype("string").str.lower().isin(_NO_VALUE))


def _plain_numbers(text: pd.Series) -> pd.Series:
    text = text.astype("string").str.replace("−", "-").str.lower().replace(BOOLEANS)
    numbers = pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan, copy=True)
    return pd.Series(numbers, text.index, name=text.name)


def _have_units(cells: pd.Series) -> pd.Series:
    """Numbers with a currency, a unit or digit groups. Codes like 12A and 7F have many endings."""
    units = cells.map(lambda cell: (parts := _WITH_MARKS.fullmatch(cell)) and parts["unit"])
    return units.notna() & (units.nunique() <= 3)


def _looks_like_date(cell: str) -> bool:
    return any(form.fullmatch(cell) for form in (_YEAR_FIRST, _YEAR_LAST, _NAMED_MONTH, _NO_DAY))


def _check_short_years(text: pd.Series) -> None:
    """In 24-03-15, the year may be either end. It is the end that takes fewer values."""
    found = {cell: _YEAR_LAST.fullmatch(cell) for cell in text.dropna().unique()}
    ends = {cell: (int(p["a"]), int(p["year"])) for cell, p in found.items() if p}
    first, last = {a for a, _ in ends.values()}, {year for _, year in ends.values()}
    if len(first) < len(last) and min(last) >= 1 and max(last) <= 31 and max(first) > 12:
        refuse(text, text.isin(list(ends)), "may have the year first", "Write dates as 2024-01-31.")


def _are_nearly_all(counts: pd.Series, chosen: pd.Series) -> bool:
    """In a short column, one odd cell is allowed for."""
    total, found = counts.sum(), counts[chosen.to_numpy(bool)].sum()
    return bool(found > total / 2 and found >= min(_NEARLY_ALL * total, total - 1))


def _check_single_values(column: pd.Series) -> None:
    for row, cell in column.items():
        if not types.is_scalar(cell) and isinstance(cell, Collection):
            raise TypeError(
                f"Row {row} of {_name(column)} holds a {type(cell).__name__}, and each cell of "
                "this argument must be a string or a number. Give each value a column."
            )


def _refuse_number(text: pd.Series, wrong: pd.Series) -> NoReturn:
    first = text[wrong.to_numpy()].iloc[0]
    if re.fullmatch(rf"[-+−]?{_DIGITS}", first):
        marks = _marks(text[wrong.to_numpy()].astype("string").str.lstrip("-+−"))
        fix = f'Read the table with {marks}, or mark a column of codes with astype("category").'
    elif _WITH_MARKS.fullmatch(first):
        fix = "Write numbers like -1234.5, with no unit, currency or brackets."
    else:
        fix = "Correct the cell or leave it empty, or delete the row if it holds no data."
    refuse(text, wrong, "is not a plain number", fix)


def _marks(figures: pd.Series) -> str:
    """The options of `pandas.read_csv` under which all of these are numbers."""
    ways = ["decimal=','"] if figures.str.fullmatch(r"\d+,\d+").all() else []
    for group, point in (",.", ".,", " ,", " .", "'."):
        whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+|\d+)"
        is_grouped = figures.str.contains(group, regex=False).any()
        if is_grouped and figures.str.fullmatch(rf"{whole}(?:[{point}]\d+)?").all():
            ways.append(f"thousands={group!r}" + (" decimal=','" if point == "," else ""))
    return " or else ".join(ways) or "decimal= and thousands= set to its marks"
