"""What the sampler's own records say about its step, its cycles and its acceptance rate."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bnnkit.diagnostics.temperature import margin_of_mean
from bnnkit.posterior.samples import Samples
from bnnkit.schedules import Cyclical

RECORDS = ("cycle_log_likelihood", "minibatch_temperature", "acceptance")
_FALSE_ALARM_RATE = 0.01
TOLERANCE = 0.25  # in sds of the log-likelihood: a mean gap that counts as none
DRAWS_TOLERANCE = 1.0  # the same, between all the draws of a cycle and its last
# Early over late sag, in multiples of the ratio of their lr. Heat that follows the step gives 1,
# and a chain that cools all through the cycle gives 2 or more.
_STEEPEST = 1.7
# The sag in the first part over that in the next three. Following the step gives 1.2, and a chain
# that needs the whole cycle to respond gives 0.3.
_SLOWEST = 0.5
_REHEATING = 0.05  # nats per target, so a share of the inferred noise
_ARRIVAL_PARTS = 3
_FEWEST_PARTS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Settling:
    """The log-likelihood along a cycle, minus that of its last draw, in units of `sd`.

    Long steps heat a chain by design, so it sags in mid-cycle. That is harmless if the sag follows
    the step size. A chain that lags behind its step is frozen wherever it happens to be, and all
    chains alike, which R-hat cannot see.

    Attributes:
        table: A row per part of the cycle: its middle (`position`, from 0 to 1), its share of the
            largest `lr`, the mean `gap` over cycles and chains, and that mean's `error`.
        late: The mean gap over the late parts, which begin at `late_from`.
        draws: The mean gap of the draws themselves, which is 0 with one draw per cycle.
        fault: "recovering", "cooling", "lagging", "reheated", "early draws" or None.
    """

    table: pd.DataFrame
    sd: float
    late_from: float
    late: float
    late_error: float
    draws: float
    fault: str | None

    def __repr__(self) -> str:
        return f"Settling(late={self.late:.2f} ± {self.late_error:.2f} sd, fault={self.fault!r})"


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
    inflation, headroom, acceptance = map(
        means.get, ("step_inflation", "lr_headroom", "acceptance")
    )
    return Dynamics(settling, heat, error, inflation, headroom, acceptance, _renewals(samples))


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


def measure_settling(
    profile: np.ndarray,
    at_draws: np.ndarray,
    *,
    epochs: int,
    explore: float,
    is_minibatch: bool,
    noisy_targets: int = 0,
) -> Settling | None:
    """Compare early with late in the same cycle. None if there is too little to compare.

    Args:
        profile: The mean log-likelihood in each part of each cycle, as [chains, cycles, parts].
        at_draws: That of the draws, as [chains, cycles, draws per cycle].
        noisy_targets: The number of targets, if the noise is inferred and the net is not linear.
    """
    _, cycles, parts = profile.shape
    last = at_draws[..., -1]
    if parts < _FEWEST_PARTS or cycles < 2:
        return None
    # From successive cycles, so that neither drift nor chains that lie apart widen the unit.
    sd = float(np.sqrt(np.mean(np.diff(last) ** 2) / 2))
    if not sd > 0:
        return None
    gaps = (profile - last[..., None]) / sd
    edges = np.cumsum([0, *map(len, np.array_split(np.arange(epochs), parts))]) / epochs
    lr = (1 + np.diff(np.sin(np.pi * edges)) / np.diff(np.pi * edges)) / 2
    first = int((edges[:-1] < explore - 1e-9).sum())  # the first part that is noisy throughout
    middle = min((first + parts) // 2, parts - 2)
    late, draws = gaps[..., middle:].mean(-1), (at_draws.mean(-1) - last) / sd

    fault = None
    if _exceeds(late, TOLERANCE):  # Heat only ever lowers the log-likelihood.
        fault = "recovering"
    elif _exceeds(-gaps[..., middle], TOLERANCE) and first < middle:
        early, following = gaps[..., first:middle].mean(-1), lr[first:middle].mean()
        arrived = gaps[..., 1 : 1 + _ARRIVAL_PARTS].mean(-1)
        if _exceeds(_STEEPEST * following / lr[middle:].mean() * late - early):
            fault = "cooling"
        elif is_minibatch and not explore and _exceeds(gaps[..., 0] - _SLOWEST * arrived):
            fault = "lagging"
    # Such a net fits less when the noise is large, and wins that back only over many cycles.
    deep = max(DRAWS_TOLERANCE, _REHEATING * noisy_targets / sd)
    if fault is None and noisy_targets and _exceeds(-gaps[..., : parts // 2].mean(-1), deep):
        fault = "reheated"
    if fault is None and _exceeds(np.sign(draws.mean()) * draws, DRAWS_TOLERANCE):
        fault = "early draws"

    table = pd.DataFrame(
        {
            "position": (edges[:-1] + edges[1:]) / 2,
            "lr": lr,
            "gap": gaps.mean((0, 1)),
            "error": margin_of_mean(gaps, _FALSE_ALARM_RATE),
        }
    )
    measured = edges[middle], late.mean(), _margin(late), draws.mean()
    late_from, late_gap, late_error, draws_gap = map(float, measured)
    return Settling(table, sd, late_from, late_gap, late_error, draws_gap, fault)


def _exceeds(values: np.ndarray, limit: float = 0.0) -> bool:
    """Whether the mean of [chains, cycles] is above `limit` by more than its error."""
    return bool(values.mean() > limit and values.mean() > limit + _margin(values))


def _margin(values: np.ndarray) -> float:
    return float(margin_of_mean(values[..., None], _FALSE_ALARM_RATE)[0])
