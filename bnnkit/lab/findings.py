"""The comparisons in words."""

import math
from typing import NamedTuple

import pandas as pd

from bnnkit.lab.comparisons import Comparison, Comparisons, Group
from bnnkit.lab.job import DIVERGED
from bnnkit.lab.tables import TEMPERATURES, Design, label_text, point_name

_ONE_REPEAT = "With one repeat the noise is unknown. Pass repeats=3 or more."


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
