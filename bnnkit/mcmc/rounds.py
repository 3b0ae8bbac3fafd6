"""A call of `sgmcmc` as rounds: one if it is plain, and more under `until` or `max_time`.

A round runs one schedule, from where the last one ended. Earlier rounds count as burn-in, so each
verdict rests on new draws, and rounds grow geometrically, so there are few of them.
"""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bnnkit.checks import check_choice, check_positive
from bnnkit.mcmc.chains import Chains
from bnnkit.posterior.samples import Origin, Samples
from bnnkit.posterior.starts import starting_points
from bnnkit.run.draws import DrawStore
from bnnkit.run.driver import Driver
from bnnkit.run.progress import Paused, Progress, duration
from bnnkit.schedules import Constant, Cyclical, Schedule, from_record, to_record

if TYPE_CHECKING:
    from bnnkit.diagnostics.advice import NextStep

TUNED = ("lr", "momentum", "mass", "refresh")
_CYCLES, _KEPT_CYCLES = 24, 20  # which a verdict needs
_MOST_GROWTH = 256  # of a round over the first, if there is no max_time
# Shares of the time that is left.
_TRIAL, _PLANNED, _USED = 0.1, 0.85, 0.98
_WORTH_A_NEW_ROUND = 3  # times the length of the last one
_EPOCHS_PER_DRAW = 1.5  # what its records cost
_FEWEST_STEPS = 50  # of a cycle
_MOST_CYCLES, _MOST_BYTES = 120, 2**30


class Goal(NamedTuple):
    until: str | None
    max_time: float | None

    @classmethod
    def checked(cls, until: str | None, max_time: float | None, chains: int) -> "Goal":
        check_choice("until", until, ("converged", None))
        if until and chains < 2:
            raise ValueError('until="converged" needs at least 2 chains to compare, got chains=1.')
        return cls(until, None if max_time is None else check_positive("max_time", max_time))


@dataclass
class RoundState:
    schedule: dict[str, Any] | None
    retuned: dict[str, Any] = field(default_factory=dict)  # where TUNED differs from the call
    number: int = 0
    had_trial: bool = False
    stopped: str | None = None
    goal: list[Any] = field(default_factory=list)  # under which it stopped


class Rounds:
    """`build(schedule, tuning, number)` gives new chains at the present position."""

    def __init__(
        self,
        driver: Driver,
        build: Callable[[Schedule, dict[str, Any], int], Chains],
        schedule: Schedule,
        tuning: dict[str, Any],
        goal: Goal,
        origin: Origin,
    ) -> None:
        self._driver, self._build, self._goal, self._origin = driver, build, goal, origin
        self._per_epoch, self._first = driver.run.batches.per_epoch, schedule
        self._is_free = bool(goal.until) or not {"schedule", "cycles"} & set(origin.given)
        self._looks = None
        if goal.until:
            from bnnkit.mcmc.looks import Looks  # Its imports take seconds.

            self._looks = Looks(driver.whole)
        self._earlier: Samples | None = None
        self.state = RoundState(to_record(schedule))
        self._tuning = tuning
        if (stored := driver.checkpoint.peek("round")) is not None:
            self.state = RoundState(**stored)
        current = from_record(self.state.schedule)
        assert current is not None
        may_extend = not self.state.number or "cycles" in origin.given
        if may_extend and isinstance(current, Cyclical) and isinstance(schedule, Cyclical):
            current = replace(current, cycles=max(current.cycles, schedule.cycles))
        self._start(current)

    def work(self, progress: Progress) -> None:
        state, self._progress = self.state, progress
        progress.resume(round=state, chains=self.chains)
        state.schedule = to_record(self.chains.schedule)
        if not any(self._goal):
            state.stopped = None
            return self.chains.advance(progress)
        if state.goal != list(self._goal):
            state.stopped = None
        while not state.stopped:
            left = self._left()
            try:
                is_trial = self._is_free and not state.had_trial
                progress.pause_after(_TRIAL * left if is_trial else left)
                self.chains.advance(progress)
            except Paused:
                if self._left() <= 0:
                    state.stopped = "max_time"
                else:
                    self._after_trial()
            else:
                state.stopped = self._judge() if self._looks else self._fill_time()
        self.chains.measure()
        state.goal = list(self._goal)
        if self._goal.until and state.stopped != "converged":
            logging.getLogger("bnnkit").warning("Not converged, and stopped: %s.", state.stopped)
        return None

    def result(self, settings: dict[str, Any]) -> Samples | None:
        """The round with the most steps behind its draws or, at worst, where the chains are."""
        marks = {name: value for name, value in self._goal._asdict().items() if value}
        if marks:
            marks |= {"rounds": self.state.number + 1, "stopped": self.state.stopped or "Ctrl-C"}
        rounds = [each for each in (self._samples(), self._earlier) if each is not None]
        if not rounds and self.state.stopped:
            logging.getLogger("bnnkit").warning(
                "max_time ended the run before its first draw, so the result is where each chain "
                "had got to. Raise max_time."
            )
            rounds = [self._last_positions(settings)]
        if not rounds:
            return None
        best = max(rounds, key=_kept_epochs)
        best.settings |= marks | ({"interrupted": True} if "interrupted" in settings else {})
        return best

    def _samples(self) -> Samples | None:
        schedule, plan = self.chains.schedule, self.chains.state.sampler.plan
        own = {name: getattr(plan, name) for name in TUNED}
        samples = self.chains.samples(self._driver.whole.bnn, self._driver.settings() | own)
        if samples is None:
            return None
        if any(self._goal) and isinstance(schedule, Cyclical):
            kept = samples.draws // schedule.draws
            schedule = replace(schedule, cycles=(schedule.burn_in or 0) + kept)
        samples.schedule, samples.settings["schedule"] = schedule, repr(schedule)
        tuning = self._tuning | self.state.retuned
        given = self._origin.given + [name for name in TUNED if tuning[name] is not None]
        seconds = schedule.total_epochs * self._seconds_per_epoch() or None
        samples.origin = replace(self._origin, given=given, seconds=seconds)
        return samples

    def _last_positions(self, settings: dict[str, Any]) -> Samples:
        store = DrawStore(run := self._driver.run, len(position := self.chains.state.position), 1)
        store.add(run.weights_at(position))
        bnn, statistics = self._driver.whole.bnn, store.statistics()
        settings = settings | self.chains.state.sampler.settings()
        samples = Samples.of_run(bnn, store.weights(), "SG-MCMC", settings, statistics=statistics)
        samples.schedule = Constant(1, draws=1)
        return samples

    def _after_trial(self) -> None:
        """Now that the speed is known, start again if the schedule is far from fitting the time."""
        self.state.had_trial, schedule = True, self.chains.schedule
        affordable, total = self._affordable(), _cost(schedule)
        is_too_long = affordable < _PLANNED * (total - self.chains.state.steps / self._per_epoch)
        is_too_short = not self._looks and affordable > _WORTH_A_NEW_ROUND * total
        if (is_too_long and self.chains.state.draws < _KEPT_CYCLES) or is_too_short:
            self._next(self._fitted(_PLANNED * affordable))
            self.state.had_trial = True

    def _fill_time(self) -> str | None:
        schedule, affordable = self.chains.schedule, self._affordable()
        if not (self._is_free and isinstance(schedule, Cyclical)):
            return "the schedule ended"
        if affordable > _WORTH_A_NEW_ROUND * _cost(schedule):
            self._next(self._fitted(_PLANNED * affordable))
        elif (more := int(schedule.cycles * affordable / _cost(schedule))) > 0:
            self._extend(schedule.cycles + more)
        else:
            return "max_time"
        return None

    def _judge(self) -> str | None:
        samples, schedule = self._samples(), self.chains.schedule
        assert samples is not None
        assert self._looks is not None
        if self._progress.seconds + self._looks.seconds > (self._goal.max_time or math.inf) + 1:
            return "max_time"
        step, has_passed = self._looks.at(samples, is_first=not self.state.number)
        if step.options is None:
            return "converged" if has_passed else "longer runs will not help"
        if step.only_adds_draws and isinstance(schedule, Cyclical):
            self._extend((schedule.burn_in or 0) + _KEPT_CYCLES)
            return None
        return self._follow(step, samples, has_passed)

    def _follow(self, step: "NextStep", samples: Samples, has_passed: bool) -> str | None:
        assert step.options is not None
        if (chains := step.options.get("chains", samples.chains)) != samples.chains:
            return f"the chains are in separate modes, and chains={chains} may find the best"
        following, length = step.options["schedule"], _cost(self.chains.schedule)
        affordable = _PLANNED * self._affordable()
        usual = max(self._first.total_epochs, _CYCLES * self._origin.default_epochs)
        if self._goal.max_time is None and following.total_epochs > _MOST_GROWTH * usual:
            return f"a run {length / usual:.0f} times as long as the first did not suffice"
        if affordable < _cost(following) and affordable < max(1.5, step.need / 4) * length:
            if has_passed:
                return "max_time, with R-hat only just within its limits"
            seconds = duration(step.need * length * self._seconds_per_epoch())
            return f"max_time cannot suffice, as a verdict needs at least {seconds} more"
        if (share := affordable / _cost(following)) < 2:  # There is no time for a later round.
            # Spare time is shared out, since a round that a busy machine cuts short has no verdict.
            epochs = int(following.epochs * min(share, math.sqrt(share)))
            following = replace(following, epochs=max(1, epochs))
        if (start := step.options.get("init", samples)) is not samples:
            run = self._driver.run
            starts = starting_points(run, start, samples.chains)
            self.chains.state.position.copy_(run.position_of(starts))
        self._next(following, {name: step.options[name] for name in TUNED if name in step.options})
        self.state.had_trial = True
        return None

    def _fitted(self, epochs: float) -> Cyclical:
        """A schedule of that cost. More time goes into longer cycles and more of them alike."""
        usual, draws = self._origin.default_epochs, self._origin.default_draws
        per_cycle = draws * self.chains.state.position.nbytes
        most = min(_MOST_CYCLES, _MOST_BYTES // per_cycle)
        cycles = max(_CYCLES, min(most, round(math.sqrt(_CYCLES * epochs / usual))))
        overhead, shortest = _EPOCHS_PER_DRAW * draws, -(-_FEWEST_STEPS // self._per_epoch)
        if (length := int(epochs / cycles - overhead)) < shortest:
            length, draws = shortest, 1
            cycles = max(1, int(epochs / (length + _EPOCHS_PER_DRAW)))
        return Cyclical(cycles, length, draws=draws, burn_in=max(cycles // 6, min(1, cycles - 1)))

    def _next(self, schedule: Cyclical, retuned: dict[str, Any] | None = None) -> None:
        state, candidates = self.state, (self._samples(), self._earlier)
        self._earlier = max(filter(None, candidates), key=_kept_epochs, default=None)
        state.number, state.had_trial = state.number + 1, False
        state.schedule, state.retuned = to_record(schedule), state.retuned | (retuned or {})
        self._start(schedule)
        self._progress.resume(chains=self.chains)
        self._driver.checkpoint.drop_results()

    def _start(self, schedule: Schedule) -> None:
        self.chains = self._build(schedule, self._tuning | self.state.retuned, self.state.number)

    def _extend(self, cycles: int) -> None:
        self.chains.extend(cycles)
        self.state.schedule = to_record(self.chains.schedule)

    def _left(self) -> float:
        """Seconds for steps, which leaves time for a last look at the draws."""
        budget = _USED * (self._goal.max_time or math.inf)
        reserve = min(self._looks.seconds, budget / 4) if self._looks else 0.0
        return budget - self._progress.seconds - reserve

    def _affordable(self) -> float:
        """In epochs."""
        if not self._seconds_per_epoch():  # A finished checkpoint of version 1 has no timing.
            return _cost(self.chains.schedule) if self._goal.max_time else math.inf
        return max(0.0, self._left()) / self._seconds_per_epoch()

    def _seconds_per_epoch(self) -> float:
        return self._progress.seconds_per_step * self._per_epoch


def follow_up(checkpoint: Any, init: object) -> tuple[Any, tuple[str | None, int]]:
    """The file for this call, and the last two fields of its `Origin`.

    A call that goes on from the result of its own checkpoint is another run. It takes a file
    beside that one, so that neither is lost and a script can be run again from its top.
    """
    if not isinstance(checkpoint, str | os.PathLike):
        return checkpoint, (None, 0)
    path, origin = Path(checkpoint).expanduser().resolve(), getattr(init, "origin", None)
    if origin is None or origin.checkpoint != str(path):
        return checkpoint, (str(path), 0)
    return path.with_stem(f"{path.stem}.{origin.follows + 2}"), (str(path), origin.follows + 1)


def _cost(schedule: Schedule) -> float:
    """In epochs."""
    return schedule.total_epochs + _EPOCHS_PER_DRAW * schedule.total_draws


def _kept_epochs(samples: Samples) -> float:
    schedule = samples.schedule
    assert schedule is not None
    return schedule.total_epochs * samples.draws / schedule.total_draws
