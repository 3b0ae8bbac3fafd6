"""The findings about a variational fit: do its restarts agree, and did each of them finish?"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from bnnkit.checks import listed
from bnnkit.diagnostics.mixing import measure_mixing
from bnnkit.diagnostics.probes import probe_quantities
from bnnkit.diagnostics.verdict import Advice, Diagnostics, Finding, Status, judge
from bnnkit.posterior.prediction import Prediction
from bnnkit.schedules import Cyclical
from bnnkit.variational.posterior import StoredDraws, VariationalFit

_ADVICE = Advice(
    more_draws="Raise draws in the schedule.",
    low_ess="If the restarts agree, raise draws in the schedule, and otherwise raise chains.",
    stuck="The guide's draws all predict alike. Scale the data to about 1, or lower kl_weight.",
    drifting=("run more epochs per cycle", "discard more cycles with burn_in"),
    disagreeing=(
        "Restarts often settle in different optima of a net. Their mixture, which this fit "
        "predicts with, is then better than any one of them, but it is not the posterior",
    ),
)
_NOT_EXACT = (
    "Agreeing restarts do not make the approximation exact. They show that the optimisation is "
    "repeatable, while all of them share the guide's bias, which is often too little uncertainty."
)
# A gain in the ELBO matters if it exceeds each of these.
_LEAST_GAIN_PER_ROW = 0.01
_LEAST_GAIN = 1.0
_STANDARD_ERRORS = 3


def assess_variational(fit: VariationalFit, prediction: Prediction, data: Any) -> Diagnostics:
    """Compare restarts and cycles in function space, and look at how each restart ended."""
    doubts = [*_check_progress(fit), *_check_collapse(fit)]
    if fit.single_fit is not None:
        return Diagnostics([Finding(Status.UNKNOWN, fit.single_fit), *doubts], elbo=fit.trace)
    if len(prediction.draws) != fit.default_draws:  # too few are stored, so it drew afresh
        prediction = StoredDraws(fit).predict(data[0], seed=0)
    # Not the log-prior: point estimates, and means of tiny spread, differ between any two fits.
    # For the same reason, not a noise that is a point estimate, as under rank-1.
    quantities = probe_quantities(
        fit,
        prediction,
        {"log_likelihood": fit.log_likelihood(data)},
        with_noise=all(fit.guide().std[name].any() for name in fit.bnn.likelihood_sites),
    )
    further = [Finding(Status.PASSED, _NOT_EXACT), *doubts]
    return replace(judge(measure_mixing(quantities), None, _ADVICE, further), elbo=fit.trace)


def _check_progress(fit: VariationalFit) -> Iterator[Finding]:
    earlier, later, span = _two_stretches(fit)
    if earlier.shape[1] < 2 or later.shape[1] < 2:
        text = f"The run is too short to show whether the ELBO has levelled off. {_longer(fit)}"
        yield Finding(Status.WARNING, text)
        return
    gain = later.mean(1) - earlier.mean(1)
    error = (_error_of_mean(earlier).square() + _error_of_mean(later).square()).sqrt()
    rows = fit.settings["rows"]
    least = max(_LEAST_GAIN, _LEAST_GAIN_PER_ROW * rows)
    rising = (gain > least) & (gain > _STANDARD_ERRORS * error)
    if rising.any():
        yield Finding(
            Status.WARNING,
            f"The ELBO is still improving in {int(rising.sum())} of {fit.chains} restarts, by up "
            f"to {gain[rising].max() / rows:.3g} nats a row over {span}. {_longer(fit)}",
        )
    elif _is_one_stretch(fit) and isinstance(fit.schedule, Cyclical):
        yield Finding(
            Status.WARNING,
            "The ELBO may be still improving: one cycle levels off merely because its step "
            "shrinks to zero. Pass cycles=2 or more.",
        )


def _longer(fit: VariationalFit) -> str:
    if not isinstance(fit.schedule, Cyclical):
        return "Raise epochs in the schedule."
    cycles = int(fit.trace.steps[-1]) // fit.settings["cycle_steps"]
    return f"Pass cycles={2 * cycles}, or a schedule with more epochs."


def _is_one_stretch(fit: VariationalFit) -> bool:
    return bool(fit.trace.steps[-1] == fit.settings["cycle_steps"])


def _two_stretches(fit: VariationalFit) -> tuple[Tensor, Tensor, str]:
    """The end of the trace and an earlier part of it, at the same step size if there is one."""
    steps, elbo, _ = fit.trace
    total, cycle = int(steps[-1]), fit.settings["cycle_steps"]
    length = cycle / 5
    lag, span = (length, "its last fifth") if _is_one_stretch(fit) else (cycle, "the last cycle")

    def ending_at(end: float) -> Tensor:
        return elbo[:, (steps > end - length) & (steps <= end)]

    return ending_at(total - lag), ending_at(total), span


def _error_of_mean(values: Tensor) -> Tensor:
    """From the differences between neighbours, so that a trend does not count as noise."""
    return (values.diff().square().mean(1) / (2 * values.shape[1])).sqrt()


def _check_collapse(fit: VariationalFit) -> Iterator[Finding]:
    if names := fit.collapsed():
        yield Finding(
            Status.WARNING,
            f"The guide has collapsed onto the prior in {listed(names)}: no weight there has "
            "learnt from the data, so predictions may ignore the inputs. Scale the inputs to "
            "about 1, and real targets with the likelihood's standardize=y_train. Or widen the "
            "prior, use a smaller net, or lower kl_weight.",
        )
