"""What the sampler's own records say about its step, its cycles and its acceptance rate."""

import math
from dataclasses import dataclass

import numpy as np

from bnnkit.diagnostics.settling import Settling, measure_settling
from bnnkit.diagnostics.temperature import margin_of_mean
from bnnkit.posterior.samples import Samples
from bnnkit.schedules import Cyclical

RECORDS = ("cycle_log_likelihood", "minibatch_temperature", "acceptance")
_FALSE_ALARM_RATE = 0.01


@dataclass(frozen=True, eq=False)
class Dynamics:
    """Each measurement is None where the run did not record it.

    Attributes:
        minibatch_temperature: The kinetic temperature along the errors of minibatch gradients, as
            a multiple of T, with its Monte-Carlo margin in `minibatch_error`.
        inflation: The share by which the finite step widens the stiffest variance at the draws.
        headroom: The lr that tuning would choose at the end of the run, over the lr given.
        renewals: How often friction renews the momentum between two draws.
    """

    settling: Settling | None
    minibatch_temperature: float | None
    minibatch_error: float | None
    inflation: float | None
    headroom: float | None
    acceptance: float | None
    renewals: float = math.inf


def measure_dynamics(samples: Samples) -> Dynamics | None:
    """None for draws that carry no such records. Those in RECORDS must be finite."""
    wanted = (*RECORDS, "step_inflation", "lr_headroom")
    stats = {n: samples.stats[n].double().numpy(force=True) for n in wanted if n in samples.stats}
    if not stats:
        return None
    means = {name: float(values.mean()) for name, values in stats.items()}
    heat = error = settling = None
    if "minibatch_temperature" in stats:
        ratios = _by_cycle(samples, "minibatch_temperature") / samples.settings["temperature"]
        heat = float(ratios.mean())
        error = float(margin_of_mean(ratios.mean(2)[..., None], _FALSE_ALARM_RATE)[0])
    if "cycle_log_likelihood" in stats and isinstance(schedule := samples.schedule, Cyclical):
        settling = measure_settling(
            _by_cycle(samples, "cycle_log_likelihood")[:, :, -1],
            _by_cycle(samples, "log_likelihood"),
            epochs=schedule.epochs,
            explore=schedule.explore,
            is_minibatch=heat is not None,
            noisy_targets=_noisy_targets(samples),
        )
    others = (means.get(name) for name in ("step_inflation", "lr_headroom", "acceptance"))
    return Dynamics(settling, heat, error, *others, _renewals(samples))


def _renewals(samples: Samples) -> float:
    settings, schedule = samples.settings, samples.schedule
    if schedule is None or settings.get("momentum") is None:
        return math.inf
    share = 1 - schedule.explore if isinstance(schedule, Cyclical) else 1 / schedule.total_draws
    steps = share * schedule.epochs * math.ceil(settings["rows"] / settings["batch_size"])
    return (1 - settings["momentum"]) * steps


def _noisy_targets(samples: Samples) -> int:
    sites = samples.bnn.sites
    has_hidden_layer = sum(len(site.shape) > 1 for site in sites.values()) > 1
    columns = max((site.size for site in samples.bnn.likelihood_sites.values()), default=0)
    return samples.settings["rows"] * columns if has_hidden_layer else 0


def _by_cycle(samples: Samples, name: str) -> np.ndarray:
    values = samples.stats[name].double().unflatten(1, (-1, samples.draws_per_cycle))
    return values.numpy(force=True)
