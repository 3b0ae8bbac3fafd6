"""How one column becomes inputs of the net. Each kind is plain values, which a file can hold."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy.stats import iqr
from sklearn.preprocessing import OneHotEncoder

from bnnkit.checks import listed
from bnnkit.estimators import cells

_CENTRES = 0.0, 0.25, 0.5, 0.75, 1.0  # quantiles
_SPREADS = 2.0 ** np.arange(-4, 3)  # in interquartile ranges
_FEWEST_VALUES, _MOST_VALUES = 6, 500
_GAIN_PER_VALUE, _GAIN_IN_ALL = 0.1, 3.0  # nats that a transform must gain
_PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}
_FEW_LEVELS = 20
_REMARKS = re.compile(r"comment|remark|\bnotes?\b")


@dataclass(frozen=True)
class Number:
    """The value x itself or, if it is skewed or has heavy tails, asinh((x - centre) / spread)."""

    kind: ClassVar[str] = "number"
    name: str
    centre: float = 0.0
    spread: float | None = None

    @classmethod
    def of(cls, name: str, values: pd.Series) -> "Number":
        """Johnson's S_U by maximum likelihood. Repeats count once, or they would decide it all."""
        x = np.unique(values.dropna())
        if len(x) < _FEWEST_VALUES:
            return cls(name)
        x = x[np.linspace(0, len(x) - 1, min(len(x), _MOST_VALUES)).astype(int)]
        centres, spreads = np.meshgrid(np.quantile(x, _CENTRES), iqr(x) * _SPREADS)
        z = (x - centres.reshape(-1, 1)) / spreads.reshape(-1, 1)
        gains = np.log(z.std(1) / np.arcsinh(z).std(1)) - np.log(np.hypot(1, z)).mean(1)
        best = gains.argmax()
        if not gains[best] > max(_GAIN_PER_VALUE, _GAIN_IN_ALL / len(x)):
            return cls(name)
        return cls(name, float(centres.flat[best]), float(spreads.flat[best]))

    @property
    def features(self) -> list[str]:
        if self.spread is None:
            return [self.name]
        return [f"asinh(({self.name} - {self.centre!r}) / {self.spread!r})"]

    def encode(self, column: pd.Series) -> np.ndarray:
        values = cells.as_numbers(column).to_numpy()[:, None]
        return values if self.spread is None else np.arcsinh((values - self.centre) / self.spread)


@dataclass(frozen=True)
class Date:
    """Days since 1970, and the phase of each cycle that the training rows went through twice."""

    kind: ClassVar[str] = "date"
    name: str
    cycles: list[str]
    order: cells.DateOrder | None = None

    @classmethod
    def of(cls, name: str, dates: pd.Series, order: cells.DateOrder | None) -> "Date":
        days = pd.Series(_days(dates)).dropna()
        cycles = [
            cycle
            for cycle, period in _PERIODS.items()
            # Rounding, so that two whole years count as two. Two phases are a change of clocks.
            if round(np.ptp(days) / period) >= 2 and (days % period).round(4).nunique() > 2
        ]
        return cls(name, cycles, order)

    @property
    def features(self) -> list[str]:
        phases = [f"{f}({self.name}, {cycle})" for cycle in self.cycles for f in ("sin", "cos")]
        return [f"days({self.name})", *phases]

    def encode(self, column: pd.Series) -> np.ndarray:
        days = _days(cells.as_dates(column, self.order))
        angles = [2 * math.pi * days / _PERIODS[cycle] for cycle in self.cycles]
        return np.column_stack([days, *(f(angle) for angle in angles for f in (np.sin, np.cos))])


@dataclass(frozen=True)
class Time:
    """A time of day: the hours since midnight, and their phase."""

    kind: ClassVar[str] = "time"
    name: str

    @property
    def features(self) -> list[str]:
        return [f"hours({self.name})", f"sin({self.name}, day)", f"cos({self.name}, day)"]

    def encode(self, column: pd.Series) -> np.ndarray:
        hours = cells.as_numbers(cells.as_times(column)).to_numpy() / 3600
        return np.column_stack([hours, np.sin(math.pi * hours / 12), np.cos(math.pi * hours / 12)])


@dataclass(frozen=True)
class Category:
    """An indicator for each level. Any other value is unknown, like a missing cell."""

    kind: ClassVar[str] = "category"
    name: str
    levels: list[str]
    has_rest: bool = False  # whether training had rarer values too

    @classmethod
    def of(cls, name: str, text: pd.Series, most: int) -> "Category":
        counts = text.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        return cls(name, sorted(counts.index[:most]), len(counts) > most)

    @property
    def features(self) -> list[str]:
        return [f"{self.name}={level}" for level in self.levels[self._first :]]

    def encode(self, column: pd.Series) -> np.ndarray:
        codes = self.codes(cells.as_text(column))
        indicators = self._one_hot.transform(codes[:, None])
        indicators[codes < 0] = np.nan
        return indicators[:, self._first :]

    def codes(self, text: pd.Series) -> np.ndarray:
        """The place of each cell among the levels, or -1."""
        keys = Counter(map(_loosely, self.levels))
        loose = {_loosely(v): i for i, v in enumerate(self.levels) if keys[_loosely(v)] == 1}
        exact = {level: place for place, level in enumerate(self.levels)}
        found, values = pd.factorize(text)
        return np.array([*(exact.get(v, loose.get(_loosely(v), -1)) for v in values), -1])[found]

    @property
    def _first(self) -> int:
        """Of two levels, one indicator says all."""
        return 1 if len(self.levels) <= 2 else 0

    @cached_property
    def _one_hot(self) -> OneHotEncoder:
        places = np.arange(len(self.levels))[:, None]
        return OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(places)


Column = Number | Date | Time | Category
KINDS: dict[str, type[Column]] = {kind.kind: kind for kind in (Number, Date, Time, Category)}


def reason_to_leave_out(values: pd.Series, is_named: bool) -> str | None:
    """Why a typed column cannot help to predict other rows, if it cannot."""
    present = values.dropna()
    distinct = present.nunique()
    if distinct == 0:
        return "empty"
    if values.nunique(dropna=False) == 1:
        return "constant"
    is_varied = distinct > _FEW_LEVELS and distinct > len(present) / 3
    if isinstance(values.dtype, pd.CategoricalDtype):
        counts = present.astype(object).value_counts()
        words = np.mean([len(text.split()) for text in counts.index])
        is_remark = words >= 3 and distinct > 2 and _REMARKS.search(cells.folded(values.name))
        if is_remark or (words >= 5 and (is_varied or (counts == 1).mean() >= 0.25)):
            return "free text"
        return "an identifier" if is_varied or distinct == len(present) > 5 else None
    # Distinct whole numbers may as well be years or prices, so the name must say it too.
    if is_named and values.dtype == float and cells.IDENTIFIER.search(cells.tidy(values.name)):
        is_varied |= distinct > 0.9 * len(values)
        return "an identifier" if is_varied and (present % 1 == 0).all() else None
    return None


def are_coded_dates(values: pd.Series) -> bool:
    """Whether numbers look like a spreadsheet's days since 1900, or like 20240131."""
    present = values.dropna()
    is_coded = present.between(20_000, 60_000).all() or present.between(19e6, 21e6).all()
    if is_coded and re.search("dat[eu]|day|time", cells.folded(values.name)):
        return True
    is_recent = present.between(36_526, 49_310).all()  # from 2000 to 2034
    is_compact = present.between(19e6, 21e6).all() and (present % 10_000).between(101, 1231).all()
    return bool((is_recent or is_compact) and present.nunique() >= 10 and (present % 1 == 0).all())


def spellings(levels: list[str]) -> str | None:
    """Levels that may be one value, though they may also differ, as the genotypes Aa and aa do."""
    keys = Counter(map(_loosely, levels))
    alike = sorted((level for level in levels if keys[_loosely(level)] > 1), key=_loosely)
    return listed(alike) if alike else None


def _loosely(level: str) -> str:
    return level.casefold().rstrip(".")


def _days(dates: pd.Series) -> np.ndarray:
    since = dates.dt.tz_localize(None).to_numpy("datetime64[ms]") - np.datetime64(0, "ms")
    return since / np.timedelta64(1, "D")
