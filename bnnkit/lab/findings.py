"""Which differences in test NLL exceed the noise between repeats, in numbers and in words.

Repeat r of every cell has the same seed, so each comparison is a one-sided paired t-test. That
allows for few repeats and for unequal noise. Bonferroni's correction allows for choosing the best
of several: it counts every claim that could have been made.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from bnnkit.lab.job import DIVERGED
from bnnkit.lab.tables import TEMPERATURES, Design, label_text, point_name

FALSE_CLAIM_RATE = 0.05  # for all claims about priors together, and again for cold posteriors
_NO_NOISE = 1e-12  # as a share of the NLL
_ONE_REPEAT = "With one repeat the noise is unknown. Pass repeats=3 or more."


@dataclass(frozen=True, eq=False)
class Group:
    prior: str
    point: dict[str, Any]
    nll: np.ndarray  # by repeat, and not finite where there is none

    @cached_property
    def finished(self) -> int:
        return int(np.isfinite(self.nll).sum())

    @cached_property
    def mean(self) -> float:
        return float(self.nll[np.isfinite(self.nll)].mean())


@dataclass(frozen=True)
class Comparison:
    better: Group
    worse: Group
    gap: float  # in mean NLL
    needed: float  # the gap that a claim needs, or infinity if the noise is unknown

    @property
    def is_clear(self) -> bool:
        return self.gap > self.needed


class Comparisons(NamedTuple):
    """Each entry is the comparison that decides a question."""

    overall: Comparison | None  # the best group against all groups of the other priors
    by_point: list[Comparison]  # the best prior at each point of the grid against the others
    cold: list[Comparison]  # for each curve, a temperature below 1 against 1


def compare(table: pd.DataFrame, design: Design) -> Comparisons:
    groups = _groups(table, design)
    # A false overall claim for a group needs a claim at its own point, so one count covers both.
    level = FALSE_CLAIM_RATE / len(groups)
    points = _split(groups, lambda group: tuple(group.point.values()))
    by_point = [found for rivals in points if (found := _best_prior(rivals, level))]
    return Comparisons(_best_prior(groups, level), by_point, _cold(groups, design.temperature))


def _groups(table: pd.DataFrame, design: Design) -> list[Group]:
    scores: dict[tuple[Any, ...], np.ndarray] = defaultdict(lambda: np.full(design.repeats, np.nan))
    columns = [table[name].tolist() for name in ("repeat", "nll", "prior", *design.axes)]
    for repeat, nll, prior, *labels in zip(*columns, strict=True):
        if prior in design.priors:  # not the baseline
            scores[prior, *labels][repeat] = nll
    return [
        Group(prior, dict(zip(design.axes, labels, strict=True)), nll)
        for (prior, *labels), nll in scores.items()
    ]


def _split(groups: list[Group], by: Callable[[Group], Hashable]) -> list[list[Group]]:
    parts: dict[Any, list[Group]] = {}
    for group in groups:
        parts.setdefault(by(group), []).append(group)
    return list(parts.values())


def _best_prior(groups: list[Group], level: float) -> Comparison | None:
    scored = [group for group in groups if group.finished]
    if not scored:
        return None
    best = min(scored, key=lambda group: group.mean)
    tests = [_test(best, rival, level) for rival in scored if rival.prior != best.prior]
    return min(tests, key=lambda test: (test.is_clear, test.gap), default=None)


def _cold(groups: list[Group], axis: str | None) -> list[Comparison]:
    if axis is None:
        return []
    level = FALSE_CLAIM_RATE / max(1, sum(group.point[axis] < 1 for group in groups))
    found = []
    for curve in _split(groups, lambda g: (g.prior, *(g.point | {axis: None}).values())):
        scored = [group for group in curve if group.finished]
        for bayes in (group for group in scored if group.point[axis] == 1):
            tests = [_test(cold, bayes, level) for cold in scored if cold.point[axis] < 1]
            found += [max(tests, key=lambda test: (test.is_clear, test.gap))] if tests else []
    return found


def _test(better: Group, worse: Group, level: float) -> Comparison:
    paired = np.isfinite(worse.nll) & np.isfinite(better.nll)
    gaps = worse.nll[paired] - better.nll[paired]
    # The repeats that survive a divergence are no fair sample. Equal ones have ignored the seed.
    is_whole = better.finished == len(better.nll)
    if len(gaps) < 2 or not is_whole or np.ptp(gaps) <= _NO_NOISE * abs(worse.mean):
        return Comparison(better, worse, worse.mean - better.mean, np.inf)
    error = gaps.std(ddof=1) / np.sqrt(len(gaps))
    needed = -special.stdtrit(len(gaps) - 1, level) * error
    return Comparison(better, worse, float(gaps.mean()), float(needed))


class Finding(NamedTuple):
    title: str
    detail: str
    is_claim: bool = False

    def __str__(self) -> str:
        return f"{self.title}. {self.detail}".strip()


def about_priors(found: Comparisons, design: Design) -> Finding | None:
    best = found.overall
    if len(design.priors) < 2:
        return None
    if design.repeats < 2:
        return Finding("No claim about the priors", _ONE_REPEAT)
    if best is None:
        return Finding("No claim about the priors", "Fewer than two of them have a result.")
    lead = (
        f"{_name(best.better)} has the lowest test NLL, {best.better.mean:.4g}. Its lead over "
        f"{_name(best.worse)} is {_margin(best)}."
    )
    if best.is_clear:
        return Finding(f"Best prior: {best.better.prior}", lead, True)
    wins = [f"{_name(test.better)}" for test in found.by_point if test.is_clear]
    if wins:
        lead += f" At the same settings, these beat every other prior: {'; '.join(wins)}."
    return Finding(f"No prior wins{' overall' if wins else ''} by more than the noise", lead)


def about_cooling(found: Comparisons, design: Design) -> Finding | None:
    axis, title = design.temperature, "No claim about a cold-posterior effect"
    if axis is None:
        named = next((name for name in TEMPERATURES if name in design.axes), None)
        detail = f"The values of {named} have labels, which hide their order. Give plain numbers."
        return None if named is None else Finding(title, detail)
    if design.repeats < 2:
        return Finding(title, _ONE_REPEAT)
    if not found.cold:
        return Finding(title, f"That needs results at {axis} = 1 and below it.")
    clear = [test for test in found.cold if test.is_clear]
    if not clear:
        detail = (
            f"No {axis} below 1 has a clearly lower test NLL than {axis} = 1. That does not rule "
            "out an effect below the noise."
        )
        return Finding("No cold-posterior effect beyond the noise", detail)
    detail = " ".join(
        f"For {curve_name(test.better, axis)}, {axis} = {label_text(test.better.point[axis])} "
        f"lowers the test NLL by {_margin(test)}."
        for test in clear
    )
    priors = ", ".join(dict.fromkeys(test.better.prior for test in clear))
    return Finding(f"Cold-posterior effect: {priors}", detail, True)


def about_convergence(table: pd.DataFrame, design: Design) -> Finding:
    is_baseline = design.is_baseline(table)
    verdicts = table["verdict"][~is_baseline]
    failed, diverged, unknown = (
        int((verdicts == verdict).sum()) for verdict in ("not converged", DIVERGED, "not assessed")
    )
    details = []
    if failed:
        details.append("Their scores describe those runs, which may not be the posterior.")
    if diverged:
        details.append(f"Of these, {diverged:,} diverged, and are left out of the means.")
    if unknown == len(verdicts):
        details.append(table["reason"][~is_baseline].iloc[0])
    elif unknown:
        details.append(f"Convergence could not be assessed in {unknown:,}.")
    if lost := int((table["verdict"][is_baseline] == DIVERGED).sum()):
        details.append(f"The baseline diverged in {lost:,} of its fits: give it a lower lr.")
    if unknown == len(verdicts):
        return Finding("Convergence was not assessed", " ".join(details))
    if not (failed or diverged):
        passed = len(verdicts) - unknown
        return Finding(f"{passed:,} of {len(verdicts):,} cells converged", " ".join(details))
    title = f"{failed + diverged:,} of {len(verdicts):,} cells did not converge"
    return Finding(title, " ".join(details), True)


def curve_name(group: Group, axis: str) -> str:
    others = point_name({name: label for name, label in group.point.items() if name != axis})
    return f"{group.prior} with {others}" if others else group.prior


def _name(group: Group) -> str:
    return f"{group.prior} at {point_name(group.point)}" if group.point else group.prior


def _margin(test: Comparison) -> str:
    if math.isfinite(test.needed):
        return f"{test.gap:.3g}, where a claim needs {test.needed:.3g}"
    if min(test.better.finished, test.worse.finished) < len(test.better.nll):
        return f"{test.gap:.3g}, which cannot be tested since some repeats have no result"
    return f"{test.gap:.3g}, which cannot be tested since the seed makes no difference"
