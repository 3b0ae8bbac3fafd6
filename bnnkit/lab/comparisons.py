"""Which groups of cells are compared, and what each comparison decides.

The intervals of a family hold jointly, by Bonferroni's correction. One family is every pair of
priors at every setting. The other is every temperature below 1 against 1.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import pandas as pd

from bnnkit.lab.job import Outcome
from bnnkit.lab.noise import Fits, Noise, effective_count, paired
from bnnkit.lab.tables import Design, apart_from, by_repeat

FALSE_CLAIM_RATE = 0.05  # for each family

ONE_REPEAT = "With one repeat and no chains, the seed's noise is unknown. Pass repeats=3 or more."
_NO_RESULT = "Some fits have no result, and the rest are no fair sample."
_NO_ROWS = (
    "Some cells were stored by an earlier bnnkit, which kept no score for each row. "
    "To fit them again, pass a new out= folder."
)
_FEW_ROWS = "It takes at least two held-out rows."
_MOST_MORE = 1000  # times the rows or the repeats
_MORE = np.geomspace(1.1, _MOST_MORE, 72).tolist()


@dataclass(frozen=True, eq=False)
class Group:
    """The cells of one prior at one setting."""

    prior: str
    point: dict[str, Any]
    nll: np.ndarray  # by repeat, and not finite where there is none
    outcomes: list[Outcome]  # by repeat, then by fold

    @cached_property
    def finished(self) -> np.ndarray:
        return np.isfinite(self.nll)

    @cached_property
    def mean(self) -> float:
        return float(self.nll[self.finished].mean()) if self.finished.any() else math.nan

    def fits(self, repeats: np.ndarray) -> Fits | None:
        folds = len(self.outcomes) // len(self.nll)
        fits = [[o.held_out for o in self.outcomes[r * folds : (r + 1) * folds]] for r in repeats]
        return None if any(None in each for each in fits) else cast(Fits, fits)


@dataclass(frozen=True)
class Comparison:
    group: Group
    reference: Group
    level: float  # the chance left in each tail
    difference: float  # in NLL, so below 0 if `group` is the better
    noise: Noise | None
    obstacle: str = ""  # why there is no interval, if so

    @cached_property
    def margin(self) -> float:
        return math.nan if self.noise is None else self.noise.margin(self.level)

    @property
    def margin_given_train(self) -> float:
        """For these very training rows. Folds have no such interval, as each has its own."""
        if self.noise is None or self.has_folds:
            return math.nan
        return self.noise.margin(self.level, train=math.inf)

    @property
    def has_folds(self) -> bool:
        return len(self.group.outcomes) > len(self.group.nll)

    @property
    def is_decided(self) -> bool:
        return abs(self.difference) > self.margin

    @property
    def wins(self) -> bool:
        return self.is_decided and self.difference < 0

    @property
    def cells(self) -> int:
        return 2 * len(self.group.outcomes)

    def count(self, verdict: str) -> int:
        return sum(o.verdict == verdict for o in (*self.group.outcomes, *self.reference.outcomes))

    @property
    def note(self) -> str:
        """Why it is undecided, or what would decide a difference of this size."""
        if self.noise is None or self.is_decided:
            return self.obstacle
        return _remedy(self.noise, abs(self.difference), self.level, self.has_folds)


def compare(group: Group, reference: Group, level: float) -> Comparison:
    repeats = np.flatnonzero(group.finished & reference.finished)
    gap = float((group.nll[repeats] - reference.nll[repeats]).mean()) if len(repeats) else math.nan
    first, second = group.fits(repeats), reference.fits(repeats)
    noise = None
    # A rival's lost repeats only flatter the rival.
    if not len(repeats) or not (group if gap < 0 else reference).finished.all():
        obstacle = _NO_RESULT
    elif first is None or second is None:
        obstacle = _NO_ROWS
    elif effective_count(np.concatenate([fit.row_weights for fit in first[0]])) < 2:
        obstacle = _FEW_ROWS
    else:
        gap, noise = paired(first, second)
        obstacle = "" if noise else ONE_REPEAT if len(group.nll) == 1 else _NO_RESULT
    return Comparison(group, reference, level, gap, noise, obstacle)


class Comparisons:
    """All that a study compares. Each part is computed when it is first read."""

    def __init__(self, table: pd.DataFrame, outcomes: list[Outcome], design: Design) -> None:
        self._design = design
        labels = table[["prior", *design.axes]][:: design.fits].itertuples(index=False, name=None)
        scores, size = by_repeat(table["nll"], outcomes, design), design.fits
        self._groups = [
            Group(prior, _point(design, point), nll, outcomes[k * size : (k + 1) * size])
            for k, ((prior, *point), nll) in enumerate(zip(labels, scores, strict=True))
            if prior in design.priors  # not the baseline
        ]
        self._points = _split(self._groups, lambda group: tuple(group.point.values()))
        self.pair_count = len(self._points) * math.comb(len(design.priors), 2)
        self._level = FALSE_CLAIM_RATE / (2 * max(1, self.pair_count))

    @cached_property
    def pairs(self) -> list[Comparison]:
        """Each prior against each earlier one, at each setting."""
        return [
            compare(group, reference, self._level)
            for rivals in self._points
            for reference, group in itertools.combinations(rivals, 2)
        ]

    def against(self, prior: str) -> list[Comparison]:
        place = self._design.priors.index(prior)
        return [
            compare(group, rivals[place], self._level)
            for rivals in self._points
            for group in rivals
            if group.prior != prior
        ]

    @cached_property
    def by_point(self) -> list[Comparison]:
        return [found for rivals in self._points if (found := self._best_prior(rivals))]

    @cached_property
    def overall(self) -> Comparison | None:
        """The best group against all groups of the other priors.

        It needs no correction of its own. A group that is not the best at its own setting can win
        only by a false claim there, and one that is has not spent its share of the rate.
        """
        if len(self._points) == 1:
            return next(iter(self.by_point), None)
        return self._best_prior(self._groups)

    @cached_property
    def cooling(self) -> list[list[Comparison]]:
        """For each curve, each temperature below 1 against 1."""
        if (axis := self._design.temperature) is None:
            return []
        level = FALSE_CLAIM_RATE / (2 * max(1, sum(g.point[axis] < 1 for g in self._groups)))
        curves = _split(self._groups, lambda g: (g.prior, *(g.point | {axis: None}).values()))
        found = [
            [compare(cold, bayes, level) for cold in curve if cold.point[axis] < 1]
            for curve in curves
            for bayes in curve
            if bayes.point[axis] == 1
        ]
        return [curve for curve in found if curve]

    def _best_prior(self, groups: list[Group]) -> Comparison | None:
        """The lowest NLL against its closest rival, of those that it fails to beat if any."""
        scored = [group for group in groups if group.finished.any()]
        if not scored:
            return None
        best = min(scored, key=lambda group: group.mean)
        tests = [compare(best, rival, self._level) for rival in scored if rival.prior != best.prior]
        return min(tests, key=lambda test: (test.wins, -test.difference), default=None)


def tabulate_comparisons(
    tests: Iterable[Comparison], design: Design, *, with_reference: bool
) -> pd.DataFrame:
    rows = [
        (
            *(test.group.prior, *([test.reference.prior] if with_reference else [])),
            *test.group.point.values(),
            test.difference,
            *(test.difference + side * test.margin for side in (-1, 1)),
            test.is_decided,
            *(test.difference + side * test.margin_given_train for side in (-1, 1)),
            *(test.count("converged"), test.cells, test.note),
        )
        for test in tests
    ]
    priors = ["prior", "reference"] if with_reference else ["prior"]
    results = ["difference", "low", "high", "decided", "low_given_train", "high_given_train"]
    results += ["converged", "cells", "note"]
    settings = apart_from([*priors, *results], list(design.axes))
    return pd.DataFrame(rows, columns=[*priors, *settings, *results])


def _point(design: Design, labels: list[Any]) -> dict[str, Any]:
    return dict(zip(design.axes, labels, strict=True))


def _split(groups: list[Group], by: Callable[[Group], Hashable]) -> list[list[Group]]:
    parts: dict[Any, list[Group]] = {}
    for group in groups:
        parts.setdefault(by(group), []).append(group)
    return list(parts.values())


def _remedy(noise: Noise, gap: float, level: float, has_folds: bool) -> str:
    """The cheapest change that would bring the margin below `gap`."""

    def least(margin: Callable[[float], float]) -> float | None:
        if margin(_MOST_MORE) >= gap:
            return None
        return next(times for times in _MORE if margin(times) < gap)

    def repeats(times: float) -> int:
        return math.ceil(noise.repeats * times)

    def with_rows(times: float, repeats: int | None = None) -> float:
        return noise.margin(level, test=times, train=times, repeats=repeats)

    if times := least(lambda k: noise.margin(level, repeats=repeats(k))):
        return f"About {_rounded(repeats(times))} repeats would decide it."
    if not has_folds and noise.margin_with_folds(level) < gap:
        return "About 5 folds of the training and test rows together would decide it."
    if not has_folds and (times := least(lambda k: noise.margin(level, test=k))):
        return f"About {_rounded(times * noise.test_rows)} test rows would decide it."
    more = ""
    if not (times := least(with_rows)):
        if not (times := least(lambda k: with_rows(k, repeats(k)))):
            return "It is too small to decide with any likely number of rows."
        more = f", with {_rounded(repeats(times))} repeats,"
    test, train = (_rounded(times * rows) for rows in (noise.test_rows, noise.train_rows))
    rows = f"{test} rows" if has_folds else f"{train} training and {test} test rows"
    return f"More folds or repeats alone cannot decide it. About {rows}{more} would."


def _rounded(count: float) -> str:
    """Up, to two significant digits."""
    unit = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return f"{math.ceil(count / unit) * unit:,}"
