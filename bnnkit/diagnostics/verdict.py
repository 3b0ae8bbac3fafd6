"""The rule that turns measurements into a verdict, and the sentences that explain it.

Each check gives findings, and the gravest finding sets the verdict. A method with checks of its
own adds findings; one with other knobs than a sampler's gives its own `Advice`.
"""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from bnnkit.checks import listed
from bnnkit.diagnostics.dynamics import Dynamics
from bnnkit.diagnostics.mixing import GLOBALS, MIN_DRAWS, Mixing
from bnnkit.diagnostics.temperature import OVERALL, Temperatures
from bnnkit.variational.elbo import ElboTrace

LOW_ESS = 100
RAISE_LR, LOWER_LR = "raise lr", "lower lr"
Remedies = tuple[str, ...]  # alternatives, each a clause
_BLIND_MARGIN = 0.5  # A reading that may be off by this share of T and pass shows little.


class Status(enum.IntEnum):
    WARNING = 0  # stays outside the verdict
    PASSED = 1
    UNKNOWN = 2
    FAILED = 3


class Cause(enum.Enum):
    """What kind of fault a finding is, which decides the next step."""

    SLOW = enum.auto()  # Tuning or a longer run cures it.
    HOT = enum.auto()  # The step is too long for the draws to be right.
    TOO_FEW = enum.auto()  # chains or draws
    SHARED_START = enum.auto()
    SAMPLER = enum.auto()  # No option cures it.


_VERDICTS = {
    Status.PASSED: "converged",
    Status.UNKNOWN: "not assessed",
    Status.FAILED: "not converged",
}


class Finding(NamedTuple):
    """The remedies stay apart from the fact, so that one that conflicts can be taken out."""

    status: Status
    fact: str
    remedies: Remedies = ()
    cause: Cause = Cause.SLOW

    @property
    def text(self) -> str:
        if not self.remedies:
            return self.fact
        *first, last = self.remedies
        choice = ", ".join([*first, f"or {last}"]) if first else last
        return f"{self.fact} {choice[0].upper()}{choice[1:]}."


@dataclass(frozen=True)
class Advice:
    """What to change, in the words of the method that made the draws."""

    more_draws: str = "Run the chains for longer."
    low_ess: str | None = None  # where more draws may not cure it
    stuck: str = "Check that the step is neither tiny nor so large that every move is rejected."
    drifting: Remedies = ("discard a longer warm-up",)
    disagreeing: Remedies = ("run the chains for longer", RAISE_LR)
    too_cold: Remedies = (RAISE_LR, "run more epochs")
    too_hot: Remedies = (LOWER_LR, "use a larger batch_size")
    draws: str = "draws"  # what R-hat counts


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics:
    """The findings about one fit, and the measurements behind them where there are any."""

    findings: list[Finding]
    mixing: Mixing | None = None
    temperatures: Temperatures | None = None
    elbo: ElboTrace | None = None
    dynamics: Dynamics | None = None

    @property
    def verdict(self) -> str:
        return _VERDICTS[max(finding.status for finding in self.findings)]

    @property
    def reasons(self) -> list[str]:
        """What stands in the way, gravest first. If nothing does, what passed."""
        against = self._texts(Status.FAILED) + self._texts(Status.UNKNOWN)
        return against or self._texts(Status.PASSED)

    @property
    def causes(self) -> set[Cause]:
        return {finding.cause for finding in self.findings if finding.status > Status.PASSED}

    @property
    def warnings(self) -> list[str]:
        return self._texts(Status.WARNING)

    def _texts(self, status: Status) -> list[str]:
        return [finding.text for finding in self.findings if finding.status == status]

    def __repr__(self) -> str:
        return f"Diagnostics(verdict={self.verdict!r})"


def judge(
    mixing: Mixing,
    temperatures: Temperatures | None,
    advice: Advice,
    further: Iterable[Finding] = (),
) -> Diagnostics:
    """Apply the rule to chains of finite draws. `further` holds a method's own findings."""
    findings = list(_check_mixing(mixing, advice))
    if temperatures is not None:
        # In a very short run the error of a reading is itself a guess, so it only warns.
        gravity = Status.FAILED if mixing.draws >= MIN_DRAWS else Status.WARNING
        findings += _check_temperatures(temperatures, advice, gravity)
    return Diagnostics([*findings, *further], mixing, temperatures)


def _check_mixing(mixing: Mixing, advice: Advice) -> Iterator[Finding]:
    if mixing.obstacle is not None:
        yield Finding(Status.UNKNOWN, _explain_obstacle(mixing, advice), cause=Cause.TOO_FEW)
        return
    if mixing.stuck_chains:
        subject = (
            "Chain {} never moves" if len(mixing.stuck_chains) == 1 else "Chains {} never move"
        )
        yield Finding(
            Status.FAILED,
            f"{subject.format(listed(mixing.stuck_chains))} (counting from 0). {advice.stuck}",
        )
    yield (agreement := _check_rhat(mixing, advice))
    ess = mixing.summary["ess_bulk"].median()
    if ess < LOW_ESS:
        # Chains that disagree need longer cycles, which that finding asks for.
        fix = advice.low_ess or (advice.more_draws if agreement.status == Status.PASSED else "")
        yield Finding(
            Status.WARNING,
            f"The median effective sample size is {ess:.0f}, below {LOW_ESS}, so averages over "
            f"these draws are rough, and tail probabilities more so. {fix}".strip(),
        )


def _explain_obstacle(mixing: Mixing, advice: Advice) -> str:
    if mixing.obstacle == "chains":
        return "R-hat compares chains, and there is only one. Run several, such as chains=4."
    if mixing.obstacle == "draws":
        return (
            f"R-hat needs at least {MIN_DRAWS} {advice.draws} per chain, and this run has "
            f"{mixing.draws}. {advice.more_draws}"
        )
    return (
        "Every quantity is the same in every draw, so R-hat has nothing to compare. "
        "Check that the draws differ and that the chains start apart."
    )


def _check_rhat(mixing: Mixing, advice: Advice) -> Finding:
    rhat, limits, worst = mixing.summary["r_hat"], mixing.limits, mixing.worst
    high_globals = [name for name in GLOBALS if rhat.get(name, 1.0) > limits.typical]
    many_high, one_far = mixing.typical_rhat > limits.typical, rhat[worst] > limits.worst
    if not (many_high or high_globals or one_far):
        return Finding(
            Status.PASSED,
            f"The {mixing.chains} chains agree on {len(rhat):,} quantities: the 95th percentile of "
            f"R-hat is {mixing.typical_rhat:.3f} (limit {limits.typical:.3f}) and the largest is "
            f"{rhat[worst]:.3f} (limit {limits.worst:.3f}).",
        )
    drifting = any(mixing.drifts(name) for name in [*high_globals, worst])
    sentences = ["The chains are still drifting." if drifting else "The chains disagree."]
    if many_high:
        among = f", among them {', '.join(high_globals)}" if high_globals else ""
        sentences.append(
            f"R-hat is above its limit of {limits.typical:.3f} for "
            f"{(rhat > limits.typical).sum():,} of {len(rhat):,} quantities{among}."
        )
    elif high_globals:
        sentences.append(
            f"R-hat is above its limit of {limits.typical:.3f} for {' and '.join(high_globals)}."
        )
    ceiling = f", and none may exceed {limits.worst:.3f}" if one_far else ""
    largest = f"{rhat[worst]:.3f}" if rhat[worst] < 1000 else f"{rhat[worst]:.3g}"
    sentences.append(f"The largest R-hat is {largest}, for {worst}{ceiling}.")
    remedies = advice.drifting if drifting else advice.disagreeing
    return Finding(Status.FAILED, " ".join(sentences), remedies)


def _check_temperatures(
    temperatures: Temperatures, advice: Advice, gravity: Status
) -> Iterator[Finding]:
    table = temperatures.table
    overall = table.xs(OVERALL, level="tensor")
    for side, wrong, fix, cause in [
        ("cold", table["ratio"] < 1, advice.too_cold, Cause.SLOW),
        ("hot", table["ratio"] > 1, advice.too_hot, Cause.HOT),
    ]:
        failures = table[wrong & ~table["ok"]]
        if len(failures):
            readings = [
                _describe_failures(kind, rows.droplevel("kind"))
                for kind, rows in failures.groupby("kind", sort=False)
            ]
            yield Finding(gravity, f"The run is too {side}: {', and '.join(readings)}.", fix, cause)
    if table["ok"].all():
        readings = [f"{kind} {_reading(row)}" for kind, row in overall.iterrows()]
        yield Finding(
            Status.PASSED,
            f"The sampler's temperature is consistent with the target T = {temperatures.target:g}, "
            f"in each tensor and over all weights ({', '.join(readings)}).",
        )
    excused = (overall["ratio"] - 1).abs() > overall["tolerance"]
    doubtful = overall["ok"] & (excused | (overall["error"] > _BLIND_MARGIN))
    for kind, row in overall[doubtful].iterrows():
        yield Finding(
            Status.WARNING,
            f"The {kind} temperature, {_reading(row)}, is too noisy to show whether it lies "
            f"within {row['tolerance']:.0%} of T. {advice.more_draws}",
        )


def _describe_failures(kind: str, rows: Any) -> str:
    if OVERALL in rows.index:
        return f"the {kind} temperature is {_reading(rows.loc[OVERALL])} over all weights"
    worst = ((rows["ratio"] - 1).abs() - rows["error"]).idxmax()
    others = f" (also off: {listed(rows.index.drop(worst), most=3)})" if len(rows) > 1 else ""
    return f"the {kind} temperature is {_reading(rows.loc[worst])} in {worst!r}{others}"


def _reading(row: Any) -> str:
    return f"{row['ratio']:.2f} ± {row['error']:.2f} T"
