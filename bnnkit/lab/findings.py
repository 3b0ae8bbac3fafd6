"""What a study's comparisons show, and what they leave open, in words."""

import math
from typing import NamedTuple

import pandas as pd

from bnnkit.lab.comparisons import FALSE_CLAIM_RATE, Comparison, Comparisons, Group
from bnnkit.lab.job import DIVERGED
from bnnkit.lab.tables import TEMPERATURES, Design, label_text, point_name

_MOST_CURVES = 6  # that a finding spells out


class Finding(NamedTuple):
    title: str
    detail: str
    is_claim: bool = False

    def __str__(self) -> str:
        return f"{self.title}. {self.detail}".strip()


def about_priors(found: Comparisons, design: Design, baseline: float) -> Finding | None:
    """`baseline` is the lowest NLL of plain SGD, or NaN."""
    if len(design.priors) < 2:
        return None
    if (best := found.overall) is None:
        return Finding("No claim about the priors", "Fewer than two of them have a result.")
    lead = (
        f"{_name(best.group)} has the lowest test NLL, {best.group.mean:.4g}. Its lead over "
        f"{_name(best.reference)} is {_lead(best)}"
    )
    if baseline < best.group.mean:
        lead += f" The SGD baseline scored lower than every prior, at {baseline:.4g}."
    if best.wins:
        return Finding(f"Best prior: {best.group.prior}", lead, True)
    if wins := [_name(test.group) for test in found.by_point if test.wins]:
        lead += f" At the same settings, these beat every other prior: {'; '.join(wins)}."
    elif best.obstacle:
        return Finding("No claim about the priors", lead)
    return Finding(f"No prior wins{' overall' if wins else ''} by more than the noise", lead)


def about_cooling(found: Comparisons, design: Design) -> Finding | None:
    axis, title = design.temperature, "No claim about a cold-posterior effect"
    if axis is None:
        named = next((name for name in TEMPERATURES if name in design.axes), None)
        detail = f"The values of {named} have labels, which hide their order. Give plain numbers."
        return None if named is None else Finding(title, detail)
    if not found.cooling:
        return Finding(title, f"That needs results at {axis} = 1 and below it.")
    curves = [[test for test in curve if not test.obstacle] for curve in found.cooling]
    if not any(curves):
        return Finding(title, found.cooling[0][0].obstacle)

    def rank(test: Comparison) -> tuple[bool, float]:
        return not test.wins, test.difference

    def sentence(test: Comparison) -> str:
        cold = f"For {curve_name(test.group, axis)}, {axis} = {label_text(test.group.point[axis])}"
        if test.difference > 0:
            return f"{cold} raises the test NLL by {_lead(test, sign=1)}"
        return f"{cold} lowers the test NLL by {_lead(test)}"

    best = sorted((min(curve, key=rank) for curve in curves if curve), key=rank)
    if clear := [test for test in best if test.wins]:
        priors = ", ".join(dict.fromkeys(test.group.prior for test in clear))
        detail = " ".join(map(sentence, clear[:_MOST_CURVES]))
        if len(clear) > _MOST_CURVES:
            detail += f" study.cooling has {len(clear) - _MOST_CURVES} more such curves."
        return Finding(f"Cold-posterior effect: {priors}", detail, True)
    detail = f"No {axis} below 1 has a clearly lower test NLL than {axis} = 1. The closest:"
    return Finding("No cold-posterior effect beyond the noise", f"{detail} {sentence(best[0])}")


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


def about_intervals(found: Comparisons, design: Design) -> str | None:
    """What the intervals allow for, if there are any."""
    tests = [*found.by_point, *(test for curve in found.cooling for test in curve)]
    if all(test.obstacle for test in tests):
        return None
    text = (
        f"The intervals between priors hold jointly with a chance of {1 - FALSE_CLAIM_RATE:.0%}"
        f"{', and so do those between temperatures' if found.cooling else ''}. They allow for "
        "other test rows, other training rows and other seeds, if the rows are independent draws "
        "from one source, but not for rare cases that the held-out rows lack. With more training "
        "rows, the differences themselves may change."
    )
    if any(test.note and not test.obstacle for test in tests):
        text += " An estimate of what would decide a difference assumes that it keeps its size."
    if design.repeats == 1:
        text += (
            " With one repeat, the seed's share comes from leaving out each chain in turn, which "
            "misses any noise that the chains share, such as a trained start."
        )
    return text


def _lead(test: Comparison, sign: int = -1) -> str:
    """The end of a sentence: the difference with its interval, and then its caveats."""
    lead = sign * test.difference + 0.0
    if test.obstacle:
        return f"{'unknown' if math.isnan(lead) else format(lead, '.3g')}. {test.obstacle}"

    def interval(margin: float) -> str:
        return f"{lead - margin:.3g} to {lead + margin:.3g}"

    parts = [f"{lead:.3g} (interval {interval(test.margin)}).", test.note]
    if not test.is_decided and abs(lead) > test.margin_given_train:
        parts.append(f"For these training rows alone, it is {interval(test.margin_given_train)}.")
    if failed := test.count("not converged") + test.count(DIVERGED):
        parts.append(f"Of the {test.cells} cells behind it, {failed} did not converge.")
    return " ".join(filter(None, parts))
