"""The top of a report: the verdict in plain words, the next step, and what a rerun would change."""

from typing import Any

from bnnkit.diagnostics.advice import NextStep
from bnnkit.posterior.base import Posterior
from bnnkit.posterior.samples import Samples
from bnnkit.run.progress import duration
from bnnkit.schedules import Cyclical, Schedule, to_record

_MEANINGS = {
    "converged": "The chains agree, and no check found a fault.",
    "not converged": "These draws may not be the posterior, so their uncertainty may be wrong.",
    "not assessed": "The checks cannot tell whether this fit is the posterior.",
}


def overview(
    posterior: Posterior, verdict: str, step: NextStep, errors: dict[str, float]
) -> dict[str, Any]:
    """Plain values, as `collect` gives."""
    found: dict[str, Any] = {"meaning": _MEANINGS[verdict], "advice": step.obstacle}
    found |= {"next_step": None, "next_call": None, "monte_carlo_error": errors, "rerun": None}
    if not isinstance(posterior, Samples):
        return found
    if errors:
        found["rerun"] = (
            f"A rerun would move the predictions by {errors['prediction']:.1%} of the predictive "
            f"sd. {4 * posterior.chains} chains would halve that."
        )
    if step.options is not None and posterior.origin is not None:
        seconds = posterior.origin.seconds and step.work * posterior.origin.seconds
        time = duration(seconds) if seconds else f"{step.work:.0f} times as long as the last run"
        written = {name: _as_code(value, posterior) for name, value in step.options.items()}
        arguments = [f"{name}={code}" for name, code in written.items()]
        if posterior.settings.get("augment"):
            arguments.append("augment=augment")
        found["next_call"] = f"bk.sgmcmc(bnn, data, {', '.join(arguments)})"
        found["advice"] = f"Run this, which takes about {time}. report.next_step has its options."
        plain = {name: _plain(value) for name, value in step.options.items()}
        found["next_step"] = {"options": plain, "seconds": seconds}
    return found


def _as_code(value: object, posterior: Posterior) -> str:
    if isinstance(value, Posterior):
        return "samples" if value is posterior else 'report.next_step["init"]'
    if isinstance(value, Cyclical):
        draws = f", draws={value.draws}" if value.draws > 1 else ""
        return f"bk.schedules.Cyclical({value.cycles}, {value.epochs}{draws})"
    return 'samples.settings["mass"]' if isinstance(value, dict) else repr(value)


def _plain(value: object) -> object:
    if isinstance(value, Posterior):
        return f"draws by {value.method}"
    return to_record(value) if isinstance(value, Schedule) else value
