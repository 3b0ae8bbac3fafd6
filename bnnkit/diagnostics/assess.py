"""From a posterior to its findings. What differs between methods is decided here."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bnnkit.checks import listed
from bnnkit.diagnostics.causes import with_causes
from bnnkit.diagnostics.dynamics import RECORDS, measure_dynamics
from bnnkit.diagnostics.mixing import GLOBALS, measure_mixing, probe_quantities
from bnnkit.diagnostics.prior import check_prior
from bnnkit.diagnostics.starts import check_starts
from bnnkit.diagnostics.temperature import TOLERANCES, Temperatures, measure_temperatures
from bnnkit.diagnostics.verdict import (
    LOWER_LR,
    RAISE_LR,
    Advice,
    Diagnostics,
    Finding,
    Status,
    judge,
)
from bnnkit.posterior.base import Posterior
from bnnkit.posterior.prediction import Prediction
from bnnkit.posterior.samples import Samples
from bnnkit.schedules import Cyclical
from bnnkit.variational.posterior import StoredDraws, VariationalFit

_CYCLICAL = Advice(
    more_draws="Run more cycles.",
    drifting=("run more epochs per cycle", RAISE_LR, "discard more cycles with burn_in"),
    disagreeing=("run more epochs per cycle", RAISE_LR),
    too_cold=(RAISE_LR, "run more epochs per cycle", "lower explore"),
    draws="kept cycles",
)
_CONSTANT = Advice(
    more_draws="Run more epochs and keep more draws.",
    drifting=("raise burn_in and epochs", RAISE_LR),
    disagreeing=("run more epochs", RAISE_LR),
)
_VARIATIONAL = Advice(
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


def check_finite_draws(posterior: Posterior) -> Diagnostics | None:
    """The failure of a run whose weights are not all finite, and which cannot predict."""
    if isinstance(posterior, VariationalFit):
        return None  # `svi` has checked, and its weights may not all fit in memory at once.
    return _non_finite(posterior.weights) if isinstance(posterior, Samples) else None


def assess(
    posterior: Posterior, prediction: Prediction, data: object, with_ess: bool = True
) -> Diagnostics:
    """Judge a posterior by its prediction for `data`. ESS is slow, and no part of the verdict."""
    if isinstance(posterior, VariationalFit):
        return _assess_variational(posterior, prediction, data)
    if posterior.single_fit is not None:
        return Diagnostics([Finding(Status.UNKNOWN, posterior.single_fit)])
    if not isinstance(posterior, Samples):
        raise TypeError(f"{type(posterior).__name__} has no chains, so it must set single_fit.")
    scalars = _globals(posterior, data) | _lengthscales(posterior)
    return _assess_chains(posterior, scalars, prediction, with_ess)


def recorded_fault(samples: Samples) -> str | None:
    """The first reason for "not converged" that the sampler's records show without any data."""
    if not all(name in samples.stats for name in GLOBALS):
        return None
    found = _assess_chains(samples, _globals(samples, None), None, with_ess=False)
    return next((each.text for each in found.findings if each.status == Status.FAILED), None)


def _assess_chains(
    posterior: Samples, scalars: dict[str, Tensor], prediction: Prediction | None, with_ess: bool
) -> Diagnostics:
    readings = {
        kind: posterior.stats[f"{kind}_temperature"]
        for kind in TOLERANCES
        if f"{kind}_temperature" in posterior.stats
    }
    records = {f"{kind}_temperature": values for kind, values in readings.items()}
    records |= {name: posterior.stats[name] for name in RECORDS if name in posterior.stats}
    failure = _non_finite(scalars | records)
    if failure is not None:
        return failure
    mixing = measure_mixing(probe_quantities(posterior, prediction, scalars), with_ess)
    temperatures = _temperatures(posterior, readings)
    further = [
        *_caveats(posterior, temperatures),
        *check_starts(posterior),
        *check_prior(posterior),
    ]
    found = judge(mixing, temperatures, _advice(posterior), further)
    has_lr = posterior.schedule is None or posterior.settings.get("lr") is not None
    return with_causes(found, measure_dynamics(posterior), has_lr)


def _globals(samples: Samples, data: object) -> dict[str, Tensor]:
    if all(name in samples.stats for name in GLOBALS):
        return {name: samples.stats[name] for name in GLOBALS}
    log_likelihood, log_prior = samples.log_likelihood(data), samples.log_prior()
    return dict(zip(GLOBALS, (log_likelihood, log_prior, -log_likelihood - log_prior), strict=True))


def _lengthscales(samples: Samples) -> dict[str, Tensor]:
    """The report gives their intervals, and the outputs can mix long before they do."""
    sites = (site.lengthscale for site in samples.bnn.net_sites.values())
    return {site.name: samples.weights[site.name] for site in sites if site is not None}


def _temperatures(samples: Samples, readings: Mapping[str, Tensor]) -> Temperatures | None:
    target = samples.settings.get("temperature")
    if not readings or not target:
        return None
    per_cycle = {
        kind: values.double().unflatten(1, (-1, samples.draws_per_cycle)).mean(2).cpu().numpy()
        for kind, values in readings.items()
    }
    sizes = {name: site.size for name, site in samples.bnn.sites.items()}
    return measure_temperatures(per_cycle, sizes, target)


def _advice(samples: Samples) -> Advice:
    if samples.schedule is None:
        return Advice()
    advice = _CYCLICAL if isinstance(samples.schedule, Cyclical) else _CONSTANT
    if "minibatch_temperature" in samples.stats:
        return advice
    return replace(advice, too_hot=(LOWER_LR, "lower momentum"))


def _caveats(samples: Samples, temperatures: Temperatures | None) -> list[Finding]:
    if temperatures is not None:
        return []
    text = "These draws carry no temperatures, so a bias that all chains share would go unseen."
    return [Finding(Status.WARNING, text)]


def _non_finite(arrays: Mapping[str, Tensor]) -> Diagnostics | None:
    for name, values in arrays.items():
        flat = values.reshape(*values.shape[:2], -1)
        bad = ~(flat.amin(-1).isfinite() & flat.amax(-1).isfinite())  # with no copy of the draws
        if bad.any():
            chain, draw = torch.nonzero(bad)[0].tolist()
            text = (
                f"{int(bad.sum()):,} of {bad.numel():,} draws of {name!r} are not finite, "
                f"starting with draw {draw} of chain {chain} (counting from 0). "
                "Lower the step size and sample again."
            )
            return Diagnostics([Finding(Status.FAILED, text)])
    return None


def _assess_variational(fit: VariationalFit, prediction: Prediction, data: Any) -> Diagnostics:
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
    return replace(judge(measure_mixing(quantities), None, _VARIATIONAL, further), elbo=fit.trace)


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
            "The ELBO may still be improving: one cycle levels off merely because its step "
            "size shrinks to zero. Pass cycles=2 or more.",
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
