"""Plans of a run: how long it is, how the step size moves, and which steps give a draw."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from bnnkit.checks import check_count, check_fraction

__all__ = ["Constant", "Cyclical"]


class Step(NamedTuple):
    lr_factor: float
    noisy: bool
    keep: bool  # whether the position after this step is a draw
    ends_cycle: bool
    burning_in: bool


@dataclass(frozen=True)
class Cyclical:
    """Cosine cycles (Zhang et al., 2020): large steps explore, and small ones give the draws.

    Attributes:
        cycles: All cycles, burn-in included. A verdict needs 20 after burn-in.
        epochs: Epochs per cycle.
        explore: The share of a cycle, at its start, that runs without noise. That helps to find
            modes, but shrinks the weights, and the rest of the cycle must undo that.
        draws: Draws per cycle, spread over the last third of its noisy phase up to its last step.
        burn_in: Cycles that give no draws. None is a sixth of them.

    Examples:
        >>> schedule = bk.schedules.Cyclical(cycles=30, epochs=100)
    """

    cycles: int
    epochs: int
    explore: float = field(default=0.0, kw_only=True)
    draws: int = field(default=1, kw_only=True)
    burn_in: int | None = field(default=None, kw_only=True)
    has_default_burn_in: bool = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "has_default_burn_in", self.burn_in is None)
        for name in ("cycles", "epochs", "draws"):
            object.__setattr__(self, name, check_count(name, getattr(self, name)))
        check_count("cycles * epochs", self.total_epochs)
        object.__setattr__(self, "explore", check_fraction("explore", self.explore))
        object.__setattr__(self, "burn_in", _burn_in(self.burn_in, self.cycles, "cycles"))

    @property
    def total_epochs(self) -> int:
        return self.cycles * self.epochs

    @property
    def total_draws(self) -> int:
        return (self.cycles - (self.burn_in or 0)) * self.draws

    @property
    def draws_per_cycle(self) -> int:
        return self.draws

    def steps(self, per_epoch: int) -> Iterator[Step]:
        length = self.epochs * per_epoch
        quiet = int(self.explore * length)
        _check_room(self.draws, length - quiet, "noisy steps in a cycle")
        kept = _ending_at(length, max(self.draws, (length - quiet) // 3), self.draws)
        return (
            Step(
                lr_factor=(1 + math.cos(math.pi * t / length)) / 2,
                noisy=t >= quiet,
                keep=t in kept and cycle >= (self.burn_in or 0),
                ends_cycle=t == length - 1,
                burning_in=cycle < (self.burn_in or 0),
            )
            for cycle in range(self.cycles)
            for t in range(length)
        )


@dataclass(frozen=True)
class Constant:
    """One step size throughout, with evenly spaced draws after the burn-in.

    Attributes:
        epochs: All epochs, burn-in included.
        draws: Draws per chain. None is 100, or one per epoch if there are fewer.
        burn_in: Epochs that give no draws. None is a sixth of them.

    Examples:
        >>> schedule = bk.schedules.Constant(epochs=2000, draws=200)
    """

    epochs: int
    draws: int | None = field(default=None, kw_only=True)
    burn_in: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "epochs", check_count("epochs", self.epochs))
        burn_in = _burn_in(self.burn_in, self.epochs, "epochs")
        draws = min(100, self.epochs - burn_in) if self.draws is None else self.draws
        object.__setattr__(self, "burn_in", burn_in)
        object.__setattr__(self, "draws", check_count("draws", draws))

    @property
    def total_epochs(self) -> int:
        return self.epochs

    @property
    def total_draws(self) -> int:
        return self.draws or 0

    @property
    def draws_per_cycle(self) -> int:
        return 1

    def steps(self, per_epoch: int) -> Iterator[Step]:
        length, dropped = self.epochs * per_epoch, (self.burn_in or 0) * per_epoch
        _check_room(self.total_draws, length - dropped, "steps after the burn-in")
        kept = _ending_at(length, length - dropped, self.total_draws)
        return (
            Step(1.0, True, t in kept, t in (dropped - 1, length - 1), t < dropped)
            for t in range(length)
        )


Schedule = Cyclical | Constant


def check_schedule(schedule: object) -> None:
    if schedule is not None and not isinstance(schedule, Schedule):
        raise TypeError(
            "schedule must be bk.schedules.Cyclical(cycles, epochs), "
            f"bk.schedules.Constant(epochs) or None, got {schedule!r}."
        )


def with_cycles(schedule: Schedule, cycles: int | None) -> Schedule:
    """The `cycles` option: another length, with the same burn-in."""
    if cycles is None:
        return schedule
    if not isinstance(schedule, Cyclical):
        raise ValueError(f"cycles={cycles} needs a Cyclical schedule, got {schedule}. Drop one.")
    return replace(schedule, cycles=cycles)


def to_record(schedule: Schedule | None) -> dict[str, Any] | None:
    """As a file holds it."""
    if schedule is None:
        return None
    values = {each.name: getattr(schedule, each.name) for each in fields(schedule) if each.init}
    return {"type": type(schedule).__name__, **values}


def from_record(record: dict[str, Any] | None) -> Schedule | None:
    if record is None:
        return None
    values = dict(record)
    return {"Cyclical": Cyclical, "Constant": Constant}[values.pop("type")](**values)


def _burn_in(given: int | None, total: int, unit: str) -> int:
    burn_in = total // 6 if given is None else check_count("burn_in", given, minimum=0)
    if burn_in >= total:
        raise ValueError(f"burn_in={burn_in} discards all {total} {unit}. Lower it, or add {unit}.")
    return burn_in


def _check_room(draws: int, steps: int, which: str) -> None:
    if draws > steps:
        raise ValueError(
            f"draws={draws} is more than the {steps} {which}. Lower draws, or raise epochs."
        )


def _ending_at(end: int, span: int, count: int) -> set[int]:
    """`count` evenly spaced steps among the `span` before `end`, the last one included."""
    return {end - 1 - i * span // count for i in range(count)}
