"""From a posterior to its findings. What differs between methods is decided here."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from bnnkit.diagnostics.causes import with_causes
from bnnkit.diagnostics.dynamics import RECORDS, measure_dynamics
from bnnkit.diagnostics.mixing import GLOBALS, measure_mixing
from bnnkit.diagnostics.probes import probe_quantities
from bnnkit.diagnostics.temperature import TOLERANCES, Temperatures, measure_temperatures
from bnnkit.diagnostics.variational import assess_variational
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
from bnnkit.variational.posterior import VariationalFit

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


def check_finite_draws(posterior: Posterior) -> Diagnostics | None:
    """The failure of a run whose weights are not all finite, and which cannot predict."""
    if isinstance(posterior, VariationalFit):
        return None  # `svi` has checked, and its weights may not all fit in memory at once.
    return _non_finite(posterior.weights) if isinstance(posterior, Samples) else None


def assess(posterior: Posterior, prediction: Prediction, data: object) -> Diagnostics:
    """Judge a posterior by its prediction for `data`."""
    if isinstance(posterior, VariationalFit):
        return assess_variational(posterior, prediction, data)
    if posterior.single_fit is not None:
        return Diagnostics([Finding(Status.UNKNOWN, posterior.single_fit)])
    if not isinstance(posterior, Samples):
        raise TypeError(f"{type(posterior).__name__} has no chains, so it must set single_fit.")
    global_values = _globals(posterior, data)
    readings = {
        kind: posterior.stats[f"{kind}_temperature"]
        for kind in TOLERANCES
        if f"{kind}_temperature" in posterior.stats
    }
    records = {f"{kind}_temperature": values for kind, values in readings.items()}
    records |= {name: posterior.stats[name] for name in RECORDS if name in posterior.stats}
    failure = _non_finite(global_values | records)
    if failure is not None:
        return failure
    mixing = measure_mixing(probe_quantities(posterior, prediction, global_values))
    temperatures = _temperatures(posterior, readings)
    found = judge(mixing, temperatures, _advice(posterior), _caveats(posterior, temperatures))
    return with_causes(found, measure_dynamics(posterior))


def _globals(samples: Samples, data: object) -> dict[str, Tensor]:
    if all(name in samples.stats for name in GLOBALS):
        return {name: samples.stats[name] for name in GLOBALS}
    log_likelihood, log_prior = samples.log_likelihood(data), samples.log_prior()
    return dict(zip(GLOBALS, (log_likelihood, log_prior, -log_likelihood - log_prior), strict=True))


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
