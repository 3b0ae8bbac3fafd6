"""Faults that can be named, each with the setting to change. They lead a report's reasons."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bnnkit.diagnostics.dynamics import Dynamics, Settling
from bnnkit.diagnostics.mixing import MIN_DRAWS, Mixing
from bnnkit.diagnostics.temperature import OVERALL, Temperatures
from bnnkit.diagnostics.verdict import LOWER_LR, RAISE_LR, Cause, Diagnostics, Finding, Status

MINIBATCH_TOLERANCE = 0.2  # as a share of T
MOST_INFLATION = 0.2
LOW_ACCEPTANCE = 0.4
_STUCK_ACCEPTANCE = 0.01
_FAR_TOO_SHORT = 30  # times below the tuned lr
_FEWEST_RENEWALS = 2.0  # of the momentum between two draws, for a fault in it to fade
_POOR_BY = 3.0  # sds of the other chains' log-likelihood
_LEAST_GAP = 1.0  # nats
_TUNE_LR = "leave lr out to have it tuned"
_OTHER_SAMPLER = 'pass sampler="langevin"'
_LONGER_CYCLES, _LARGER_BATCHES = "run more epochs per cycle", "use a larger batch_size"


def with_causes(found: Diagnostics, dynamics: Dynamics | None, has_lr: bool = True) -> Diagnostics:
    """Add the checks of a sampler's `dynamics` to what R-hat and the temperatures have `found`."""
    assert found.mixing is not None
    own: list[Finding] = []
    if dynamics is not None:
        # As for the temperatures: in a very short run an error is a guess, so a fault only warns.
        gravity = Status.FAILED if found.mixing.draws >= MIN_DRAWS else Status.WARNING
        own += _check_step(dynamics, has_lr)
        own += _check_minibatches(dynamics, found.temperatures, gravity)
        if dynamics.settling is not None:
            own.append(_check_settling(dynamics.settling, gravity))
    short_step: list[Finding] = []
    wrong_noise: list[Finding] = []
    # These only explain a failure: a short step, for one, is slow but not wrong.
    if any(finding.status == Status.FAILED for finding in found.findings):
        short_step += _short_step(dynamics)
        own += short_step
        poor_chain = list(_poor_chain(found.mixing))
        is_open = all(finding.status != Status.FAILED for finding in own)
        # Chains that seldom renew their momenta each keep their energy, and so look like modes.
        if dynamics and is_open and (not poor_chain or dynamics.renewals < _FEWEST_RENEWALS):
            wrong_noise += _wrong_noise(dynamics, found.temperatures, gravity)
        own += wrong_noise + poor_chain
    causes = [finding for finding in own if finding.status != Status.PASSED]
    passed = [finding for finding in own if finding.status == Status.PASSED]
    findings = [*causes, *found.findings, *passed]
    # A report sends lr one way only. A named cause decides, and otherwise bias outranks slowness.
    if wrong_noise or not has_lr:
        findings = _without(findings, RAISE_LR, LOWER_LR)
    elif short_step:
        findings = _without(findings, LOWER_LR)
    elif any(LOWER_LR in finding.remedies for finding in findings):
        findings = _without(findings, RAISE_LR)
    return replace(found, findings=findings, dynamics=dynamics)


def _without(findings: list[Finding], *remedies: str) -> list[Finding]:
    return [
        finding._replace(remedies=tuple(r for r in finding.remedies if r not in remedies))
        for finding in findings
    ]


def _check_step(dynamics: Dynamics, has_lr: bool) -> Iterator[Finding]:
    if dynamics.inflation is not None and dynamics.inflation > MOST_INFLATION:
        yield Finding(
            Status.FAILED,
            "The step size is too large: it inflates the variance in the direction of highest "
            f"curvature by about {dynamics.inflation:.0%} (limit {MOST_INFLATION:.0%}).",
            (LOWER_LR, _TUNE_LR, "pass metropolis=True") if has_lr else (_OTHER_SAMPLER,),
            Cause.HOT,
        )
    if dynamics.acceptance is not None:
        rate = f"{dynamics.acceptance:.0%} of the Metropolis proposals were accepted"
        if dynamics.acceptance >= LOW_ACCEPTANCE:
            yield Finding(Status.PASSED, f"{rate}.")
        else:
            yield Finding(
                Status.FAILED if dynamics.acceptance < _STUCK_ACCEPTANCE else Status.WARNING,
                f"Only {rate}, so most of the work was lost.",
                (LOWER_LR, _TUNE_LR, "use full batches"),
                Cause.HOT,
            )


def _short_step(dynamics: Dynamics | None) -> Iterator[Finding]:
    if dynamics is not None and (dynamics.headroom or 1.0) > _FAR_TOO_SHORT:
        yield Finding(
            Status.FAILED,
            "The step size is too small: tuning would choose an lr about "
            f"{dynamics.headroom:,.0f} times as large.",
            (RAISE_LR, _TUNE_LR),
        )


def _poor_chain(mixing: Mixing) -> Iterator[Finding]:
    """The chain that fits far worse than the rest, of which there must be two to compare with."""
    values = mixing.traces.get("log_likelihood")
    if values is None or mixing.chains < 3 or mixing.obstacle is not None:
        return
    worst = int(values.mean(1).argmin())
    others = np.delete(values, worst, axis=0)
    gap, sd = others.mean() - values[worst].mean(), others.std()
    if gap > _POOR_BY * sd > 0 and gap > _LEAST_GAP:
        yield Finding(
            Status.FAILED,
            f"Chain {worst} (counting from 0) is in a poor mode: its log-likelihood lies "
            f"{gap:,.1f} below that of the other chains, whose sd is {sd:,.1f}. Run longer cycles "
            "so that it can escape, or start from a trained net with init=.",
        )


def _check_minibatches(
    dynamics: Dynamics, temperatures: Temperatures | None, gravity: Status
) -> Iterator[Finding]:
    heat, error = dynamics.minibatch_temperature, dynamics.minibatch_error
    if heat is None or error is None:
        return
    reading = f"the temperature in the directions of that noise is {heat:.2f} ± {error:.2f} T"
    limit, fix = 1 + MINIBATCH_TOLERANCE, (LOWER_LR, "lower momentum", _LARGER_BATCHES)
    if heat <= max(limit, 1 + error):
        yield Finding(Status.PASSED, f"Minibatch noise causes no measurable bias: {reading}.")
    elif heat - error <= limit:
        text = f"Minibatch noise may bias the draws: {reading} (limit {limit:.2f})."
        yield Finding(Status.WARNING, text, fix)
    elif not _is_hot_for_another_reason(dynamics, temperatures):
        text = f"Minibatch noise biases the draws: {reading} (limit {limit:.2f})."
        yield Finding(gravity, text, fix, Cause.HOT)


def _wrong_noise(
    dynamics: Dynamics, temperatures: Temperatures | None, gravity: Status
) -> Iterator[Finding]:
    """What is left where the momenta are off, and neither the step nor the cycles are at fault."""
    if (kinetic := _kinetic(temperatures)) is None or kinetic["ok"]:
        return
    fault = f"The sampler's noise is wrong: the kinetic temperature is {kinetic['ratio']:.2f} T"
    if dynamics.renewals < _FEWEST_RENEWALS:
        times = f"{dynamics.renewals:.2g} times"
        text = f"{fault}, and the momentum decorrelates only {times} between two draws."
        yield Finding(gravity, text, ("lower momentum",))
    elif kinetic["ratio"] < 1 or _is_hot_for_another_reason(dynamics, temperatures):
        text = f"{fault}, which the step size, minibatches and momentum do not explain: "
        if kinetic["ratio"] > 1:
            text += 'unless precision="bf16" or a layer that is random in eval mode adds noise, '
        text += "the sampler itself is at fault, and no option will help."
        yield Finding(gravity, text, cause=Cause.SAMPLER)


def _is_hot_for_another_reason(dynamics: Dynamics, temperatures: Temperatures | None) -> bool:
    """All momenta are about as hot, which is reported already, and lr is no more than tuned."""
    if (kinetic := _kinetic(temperatures)) is None or (dynamics.headroom or 1.0) < 0.5:
        return False
    least_heat = (dynamics.minibatch_temperature or 0.0) - (dynamics.minibatch_error or 0.0)
    return not kinetic["ok"] and least_heat <= kinetic["ratio"] * (1 + MINIBATCH_TOLERANCE)


def _kinetic(temperatures: Temperatures | None) -> Any:
    """The reading over all weights. None for a sampler without momenta."""
    if temperatures is None or "kinetic" not in temperatures.kinds:
        return None
    return temperatures.table.loc["kinetic", OVERALL]


def _check_settling(settling: Settling, gravity: Status) -> Finding:
    if settling.fault is None:
        return Finding(Status.PASSED, "The chains reach equilibrium before each draw is taken.")
    if settling.fault == "early draws":
        return Finding(
            gravity,
            "The early draws of a cycle are taken before the chains reach equilibrium: the mean "
            f"log-likelihood of the draws is {abs(settling.draws):.1f} sd from that of the last.",
            ("lower the schedule's draws", LOWER_LR),
        )
    explanation, remedies = {
        "recovering": (
            "the log-likelihood is still falling when the draw is taken",
            ("lower explore", _LONGER_CYCLES),
        ),
        "cooling": (
            "the log-likelihood keeps rising until the step size is too small for it to go on",
            (_LONGER_CYCLES,),
        ),
        "lagging": (
            "the log-likelihood lags behind the falling step size",
            (_LONGER_CYCLES, _LARGER_BATCHES),
        ),
        "reheated": (
            "the large steps of each cycle raise the inferred noise, and the fit does not recover",
            (LOWER_LR, _LARGER_BATCHES),
        ),
    }[settling.fault]
    text = f"The chains do not reach equilibrium within a cycle: {explanation}."
    return Finding(gravity, text, remedies, Cause.HOT if LOWER_LR in remedies else Cause.SLOW)
