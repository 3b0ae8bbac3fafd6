"""Settings that follow from the size of the problem, before anything is measured."""

import dataclasses

from bnnkit.schedules import Constant, Cyclical, Schedule

_STEPS_PER_CYCLE = 1000
_FEWEST_EPOCHS = 5
_WEIGHTS_FOR_SPARSE_REFRESH = 20_000  # over all chains: from here, noise is a real share of a step
_WINDOWS = (5, 5, 10, 10, 20, 20, 40, 40, 80, 80, 160, 160)


def default_schedule(per_epoch: int) -> Cyclical:
    """Enough cycles for a verdict: 25 after the burn-in, or the least, 20, if epochs are long."""
    epochs = -(-_STEPS_PER_CYCLE // per_epoch)
    return Cyclical(30, epochs) if epochs >= _FEWEST_EPOCHS else Cyclical(24, _FEWEST_EPOCHS)


def default_momentum(schedule: Schedule, per_epoch: int) -> float:
    """Low enough that the chains forget their speed many times over between two draws."""
    steps = schedule.epochs * per_epoch
    if isinstance(schedule, Constant):
        return 1 - min(0.1, max(0.02, 5 * schedule.total_draws / steps))
    return 1 - min(0.2, max(0.002, 20 / steps))


def default_refresh(weights: int, momentum: float) -> int:
    if weights < _WEIGHTS_FOR_SPARSE_REFRESH:
        return 1
    return max(1, min(16, int(0.2 / (1 - momentum))))


def warm_up_windows(total_steps: int) -> list[int]:
    """Lengths of the stretches between tunings: short at first, while the chains fall fastest."""
    windows = list(_WINDOWS)
    while len(windows) > 4 and sum(windows) > total_steps / 2:
        windows.pop()
    return windows


def exposure(schedule: Schedule, per_epoch: int, momentum: float) -> float:
    """The share of the largest lr that still acts on a draw, as heat fades by momentum² a step."""
    if isinstance(schedule, Constant):
        return 1.0
    lingering, at_draws = 1.0, 0.0
    for step in dataclasses.replace(schedule, cycles=1, burn_in=0).steps(per_epoch):
        lingering += (1 - momentum**2) * (step.lr_factor - lingering)
        at_draws += lingering * step.keep
    return at_draws / schedule.draws
