"""The options of the next `sgmcmc` call, from what the last one's diagnostics found.

They go through the schedule, the chains and the tuning alone, so they hold for any sampler.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from bnnkit.diagnostics.causes import MOST_INFLATION
from bnnkit.diagnostics.mixing import GLOBALS, MIN_DRAWS, Mixing, arviz_statistic
from bnnkit.diagnostics.verdict import Cause, Diagnostics
from bnnkit.posterior.mass import matrix_of
from bnnkit.posterior.prediction import Prediction
from bnnkit.posterior.samples import Samples
from bnnkit.schedules import Cyclical

CYCLES, BURN_IN = 24, 4  # of a run that goes on from another
_AIM = 0.5  # of `Mixing.excess`
_LEAST_FACTOR, _USUAL_FACTOR, _MOST_FACTOR = 2, 4, 16  # by which a run is lengthened
_TUNED = ("lr", "mass", "momentum", "refresh")
_CARRIED = ("chains", "temperature", "sampler", "metropolis", "batch_size", "precision")
_SOUND_HEADROOM = (1.0, 8.0)  # A given lr that is this far below the tuned one stays.
_COOLING = 4  # by which lr falls
_APART = 1.5  # R-hat
_POOR_BY = 10.0  # nats of potential, beyond 3 sds
_SEARCHING_CHAINS = 16
_LITTLE_NOISE = 0.05  # of the spread of the predictions


@dataclass(frozen=True)
class NextStep:
    """Either options, or the reason why none would help.

    Attributes:
        work: The steps of the next run, as a multiple of those of the last.
        need: The same for all the way to a verdict, as far as R-hat shows it.
    """

    options: dict[str, Any] | None = field(default=None, repr=False)
    obstacle: str | None = None
    work: float = 1.0
    need: float = 1.0
    only_adds_draws: bool = False


def next_step(samples: Samples, found: Diagnostics, prediction: Prediction | None) -> NextStep:
    """`prediction` is None if the draws are not finite."""
    causes = found.causes
    if not causes or samples.origin is None or samples.schedule is None:
        return NextStep()
    if Cause.SAMPLER in causes:
        return NextStep(obstacle="The fault is in the sampler's noise, so no option will help.")
    given, settings, mixing = samples.origin.given, samples.settings, found.mixing
    untuned = {name: None for name in _TUNED if name in given}
    settings = {"sampler": "langevin"} | settings
    carried = {name: settings[name] for name in _CARRIED if name in given}
    if mixing is None or prediction is None:
        if not untuned:
            return NextStep(obstacle="No option will help. Scale the data to about 1.")
        return NextStep(carried | untuned)
    inflation = (found.dynamics and found.dynamics.inflation) or 0.0
    if settings["sampler"] == "isokinetic" and inflation > MOST_INFLATION:
        carried["sampler"] = "langevin"  # No option shortens the isokinetic step.
    start: Any = samples
    if mixing.chains < 2:
        carried["chains"], start = 4, "fresh"
    step = longer(samples, mixing.excess if Cause.SLOW in causes else 0.0)
    is_unmixed = Cause.SLOW in causes and not untuned and Cause.HOT not in causes
    length = samples.schedule.epochs / samples.origin.default_epochs
    is_far = is_unmixed and step.need > max(_USUAL_FACTOR, _MOST_FACTOR / length)
    if is_far and (obstacle := _little_noise(samples, prediction)):
        return NextStep(obstacle=obstacle, need=step.need)
    if is_unmixed and length >= 1 and _are_in_modes(mixing):
        good = _best_chains(samples, mixing)
        if len(good) == mixing.chains:
            return NextStep(obstacle=_MODES, need=step.need)
        # Chains that all start from one mode will agree, so it must first be known as the best.
        if 2 * len(good) > mixing.chains or mixing.chains >= _SEARCHING_CHAINS:
            start = _restarted(samples, good)
        else:
            carried["chains"], start = _SEARCHING_CHAINS, "fresh"
    if start is not samples or causes <= {Cause.TOO_FEW}:
        step = _scaled(samples, 1, need=1)
    assert step.options is not None
    is_judged = not causes <= {Cause.TOO_FEW}
    tuning = untuned if is_judged else {name: settings[name] for name in untuned}
    tuning |= _lr(samples, found, step.options["schedule"], Cause.HOT in causes)
    work = step.work * carried.get("chains", mixing.chains) / mixing.chains
    options = carried | tuning | step.options | {"init": start}
    return NextStep(options, None, work, step.need, not is_judged and mixing.obstacle == "draws")


def longer(samples: Samples, excess: float) -> NextStep:
    """R-hat² - 1 falls in proportion to a run's length, once the chains mix at all."""
    need = max(excess / _AIM, _LEAST_FACTOR) if excess else _USUAL_FACTOR
    return _scaled(samples, min(need, _MOST_FACTOR), need)


def _scaled(samples: Samples, factor: float, need: float) -> NextStep:
    """Few long cycles mix better than many short ones, so the length goes into each cycle."""
    schedule, origin = samples.schedule, samples.origin
    assert schedule is not None
    assert origin is not None
    epochs = factor * schedule.total_epochs / CYCLES
    if isinstance(schedule, Cyclical):
        epochs = max(epochs, factor * schedule.epochs)
    if factor > 1:
        epochs = max(_rounded(epochs), origin.default_epochs)
    following = Cyclical(CYCLES, math.ceil(epochs), burn_in=BURN_IN, draws=origin.default_draws)
    options = {"schedule": following} | ({"cycles": None} if "cycles" in origin.given else {})
    return NextStep(options, None, following.total_epochs / schedule.total_epochs, need)


def _rounded(value: float) -> int:
    return math.ceil(float(f"{value:.2g}"))


def _lr(samples: Samples, found: Diagnostics, schedule: Cyclical, is_hot: bool) -> dict[str, Any]:
    """An lr below the tuned one, where that ran hot or had to be lowered before."""
    assert samples.origin is not None
    assert samples.schedule is not None
    settings, is_given = samples.settings, "lr" in samples.origin.given
    headroom = (found.dynamics and found.dynamics.headroom) or 0.0
    is_sound = _SOUND_HEADROOM[0] <= headroom <= _SOUND_HEADROOM[1]
    if settings.get("lr") is None or not (is_sound if is_given else is_hot):
        return {}
    lr = settings["lr"] / (_COOLING if is_hot else 1)
    if settings["batch_size"] < settings["rows"] and isinstance(samples.schedule, Cyclical):
        lr *= min(1, samples.schedule.epochs / schedule.epochs)  # Less friction sheds less heat.
    # An lr alone would mean a mass per tensor.
    matrix = {"mass": settings["mass"]} if matrix_of(settings.get("mass")) else {}
    return {"lr": float(f"{lr:.2g}"), **matrix}


_MODES = (
    "Longer runs will not help: each chain mixes well, but in a mode of its own. Predictions "
    "average over those modes, and more chains make that average steadier. For a verdict, try a "
    "narrower prior or a wider net, whose modes are better connected."
)


def _are_in_modes(mixing: Mixing) -> bool:
    """Whether the chains lie far apart, while each mixes well around its own mean."""
    apart = mixing.summary["r_hat"].nlargest(MIN_DRAWS)
    if mixing.stuck_chains or not (names := list(apart.index[apart > _APART])):
        return False
    values = np.stack([mixing.traces[name] for name in names], axis=-1)
    centred = values - values.mean(1, keepdims=True)
    if not (spread := centred.std(1, keepdims=True)).all():
        return False
    within = arviz_statistic("rhat", centred / spread, method="rank")
    return bool(np.median(within) < 1 + (mixing.limits.typical - 1) / 3)


def _best_chains(samples: Samples, mixing: Mixing) -> np.ndarray:
    """Those whose density is not far below the highest."""
    potential = mixing.traces[GLOBALS[-1]] / samples.settings["temperature"]
    means = potential.mean(1)
    return np.flatnonzero(means <= means.min() + _POOR_BY + 3 * potential[means.argmin()].std())


def _restarted(samples: Samples, good: np.ndarray) -> Samples:
    """A start for each chain, from the `good` ones."""
    chains = torch.arange(samples.chains)
    # Chains that start from the same one take draws that lie far apart in it.
    sources = torch.from_numpy(good)[chains % len(good)]
    draws = samples.draws - 1 - chains // len(good) * samples.draws // samples.chains
    weights = {name: w[sources, draws].unsqueeze(1) for name, w in samples.weights.items()}
    start = Samples.of_run(samples.bnn, weights, "the best chains", {})
    start.origin = samples.origin
    return start


def _little_noise(samples: Samples, prediction: Prediction) -> str | None:
    is_linear = sum(len(site.shape) > 1 for site in samples.bnn.net_sites.values()) < 2
    if prediction.task != "regression" or is_linear or len(prediction) < 2:
        return None
    spread = float(prediction.mean.std(0).mean())
    if not (noise := float(prediction.noise.median())) < _LITTLE_NOISE * spread:
        return None
    return (
        f"Longer runs will not help: the noise is only {noise / spread:.1%} of the spread of the "
        "predictions, which ties each chain to one way of fitting the data. Their average may "
        "still be steady: see the Monte-Carlo error, which more chains lower. For a verdict, fix "
        f"a larger noise, as with bk.likelihoods.Gaussian(std={spread / 4:.2g})."
    )
