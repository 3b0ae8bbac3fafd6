"""The sampler's loop: warm up, follow the schedule, tune while burning in, keep the draws."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bnnkit.errors import DivergenceError
from bnnkit.gradients.joint import JointGradient
from bnnkit.mcmc import defaults
from bnnkit.mcmc.integrator import NativeLangevin, langevin_for
from bnnkit.mcmc.metropolis import Metropolis
from bnnkit.mcmc.recording import Recorder, log_prior_at
from bnnkit.mcmc.tuning import Tuner
from bnnkit.model.bnn import NOISE
from bnnkit.run.checkpoint import Checkpoint
from bnnkit.run.context import Run
from bnnkit.run.divergence import Watch
from bnnkit.run.draws import DrawStore
from bnnkit.run.progress import start_at
from bnnkit.schedules import Cyclical, Schedule, Step
from bnnkit.storage.state import undone

_MOST_RETRIES = 8
_RUNAWAY = 1e3  # kinetic energy, as a multiple of all the energy that a chain started with
_RUNAWAY_WHEN_SETTLED = 20.0  # the same, of the kinetic and the thermal energy at a cycle's end
# Rises of the log noise that mean a lost fit, beyond this many sds of its posterior.
_LEAP_IN_BLOCK, _LEAP_IN_CYCLE, _LEAP_AT_GIVEN_LR, _NOISE_LEAP_SDS = 1.0, 2.0, 10.0, 8.0
_COOLING = 2.0  # Each window of the warm-up may run this many times as hot as the next.
_OBSERVATIONS = 16  # between two tunings
_FINAL_OBSERVATIONS = 4
_WORK_PER_BLOCK = 1e10  # rows × weights × steps between two looks at the chains: under a second


@dataclass(frozen=True)
class Plan:
    """The options of a run. `lr` and `mass` are tuned where they are None."""

    schedule: Schedule
    temperature: float
    momentum: float
    refresh: int
    lr: float | None
    mass: Tensor | None
    metropolis: bool


class Chains:
    """All chains of one run. They move in blocks of steps, between which they are looked at.

    Attributes:
        draws: How many of those in `store` are complete, with all others of their cycle.
    """

    SAVED = (
        *("_langevin", "_metropolis", "recorder", "tuner", "_watch", "draws", "_windows", "_taken"),
        *("_h", "retries", "_is_tuning_due", "_was_noisy", "_energy", "_safe_position"),
        "step_stats",
    )

    def __init__(self, run: Run, position: Tensor, gradient: JointGradient, plan: Plan) -> None:
        self._run, self._plan = run, plan
        self.draws = 0
        self.step_stats: dict[str, Tensor] = {}
        self._windows: list[int] = []  # of the warm-up that is still to come
        self._taken = 0  # steps of the first window or, if none is left, of the schedule
        self.store = DrawStore(run, len(position), plan.schedule.total_draws)
        self._langevin = langevin_for(run, position, gradient)
        self._metropolis = Metropolis(run, self._langevin) if plan.metropolis else None
        self.recorder = Recorder(run, self._langevin)
        exposure = defaults.exposure(plan.schedule, run.batches.per_epoch, plan.momentum)
        self.tuner = Tuner(run, self._langevin, plan.temperature, exposure, plan.schedule.epochs)
        self._h = math.inf if plan.lr is None else math.sqrt(plan.lr / run.num_rows)
        self.retries, self._is_tuning_due, self._was_noisy = 0, True, True
        fix = "Lower lr, or leave it out to have it tuned."
        if plan.lr is None:
            fix = "Pass a small lr, or scale the inputs and the targets to about 1."
        self._watch = Watch("log-likelihood", fix)
        self._energy = self._safe_position = position.new_empty(0)
        self._longest_block = 50
        if isinstance(self._langevin, NativeLangevin):
            work = run.batches.batch_size * position.numel()
            self._longest_block = min(2000, math.ceil(_WORK_PER_BLOCK / work))

    @property
    def lr(self) -> float:
        scale = 1.0 if self._metropolis is None else self._metropolis.scale
        return (scale * self._h) ** 2 * self._run.num_rows

    @property
    def mass(self) -> Tensor:
        return self._langevin.mass

    def advance(
        self, windows: list[int], steps: Iterable[Step], checkpoint: Checkpoint, bar: Any
    ) -> None:
        """Warm up for `windows`, then follow the schedule, from wherever the checkpoint was."""
        self._checkpoint = checkpoint
        checkpoint.resume(chains=self)
        if not len(self._energy):
            self._windows, self._energy = list(windows), self._starting_energy()
            self._safe_position = self._langevin.position.clone()
            self.tuner.observe()
        start_at(bar, max(0, sum(windows) - sum(self._windows) + self._taken))
        self._warm_up(bar)
        if self.draws < self._plan.schedule.total_draws:
            self.step_stats = {}
            self._sample(steps, bar)
        if not self.step_stats:
            # An extended run must go on as if this had never been measured.
            with undone(self._run.generator, tuner=self.tuner, langevin=self._langevin):
                self._measure_step()
        checkpoint.finish()

    def _measure_step(self) -> None:
        """What `diagnose` needs to tell a step that is too long, or too short."""
        measures = {}
        if self._metropolis is None:
            measures["step_inflation"] = self.tuner.inflation(self._h)
        if self._plan.lr is not None:
            self.tuner.forget()
            for _ in range(_FINAL_OBSERVATIONS):
                self.tuner.observe()
            measures["lr_headroom"] = (self.tuner.step_size() / self._h) ** 2
        shape = len(self._langevin.position), self.draws
        self.step_stats = {name: torch.full(shape, v, device="cpu") for name, v in measures.items()}

    def _warm_up(self, bar: Any) -> None:
        """Fall towards the posterior at a constant step, tuning often, with high friction."""
        while self._windows:
            length = self._windows[0]
            self._langevin.decay = min(self._plan.momentum, 1 - 3 / length)
            steps = (Step(1.0, True, False, t == length - 1, True) for t in range(length))
            self._follow(steps, length, bar, is_corrected=False)
            self._windows, self._taken = self._windows[1:], 0

    def _sample(self, steps: Iterable[Step], bar: Any) -> None:
        langevin, schedule = self._langevin, self._plan.schedule
        langevin.decay, langevin.refresh = self._plan.momentum, self._plan.refresh
        if not self._taken:  # Cycles start on an epoch.
            langevin.batches = self._run.batches.endless(len(langevin.position))
            langevin.steps += -langevin.steps % self._run.batches.per_epoch
        epochs = schedule.epochs if isinstance(schedule, Cyclical) else schedule.burn_in or 0
        self._follow(steps, epochs * self._run.batches.per_epoch, bar, is_corrected=True)

    def _follow(self, steps: Iterable[Step], stretch: int, bar: Any, *, is_corrected: bool) -> None:
        """`stretch` is the number of steps between two tunings."""
        tuning_block = min(self._longest_block, max(2, stretch // _OBSERVATIONS))
        steps = itertools.islice(steps, self._taken, None)
        for block in _blocks(steps, tuning_block, self._longest_block):
            if self._is_tuning_due:
                self._tune()
            self._take_or_retry(block, is_corrected)
            self._after(block[-1])
            self._taken += len(block)
            self._checkpoint.offer(block[-1].keep or block[-1].ends_cycle)
            bar.update(len(block))

    def _take_or_retry(self, block: list[Step], is_corrected: bool) -> None:
        # A cycle's draws come from its shortest steps, so a cycle can lose its longest unharmed.
        may_change = block[0].burning_in or isinstance(self._plan.schedule, Cyclical)
        while True:
            try:
                return self._take_keeping_the_fit(block, is_corrected)
            except DivergenceError:
                if not (self._plan.lr is None and may_change and self.retries < _MOST_RETRIES):
                    raise
                self._watch.step -= len(block)
                self._go_back()

    def _take_keeping_the_fit(self, block: list[Step], is_corrected: bool) -> None:
        """Falling noise stiffens the target, until a tuned step throws a chain out of its fit.

        The noise then leaps and soaks up the energy, so nothing runs away. But the chain would
        never return at the short step that the others come to need.
        """
        run, langevin = self._run, self._langevin
        is_tuned = self._plan.lr is None
        if NOISE not in run.bnn.sites:
            return self._take(block, is_corrected)
        start = langevin.position.clone()
        self._take(block, is_corrected)
        chance = _NOISE_LEAP_SDS * math.sqrt(self._plan.temperature / (2 * run.num_rows))

        def leap(since: Tensor) -> Tensor:
            now, then = (run.layout.views(flat)[NOISE] for flat in (langevin.position, since))
            return (now - then).amax(1) - chance

        while is_tuned and block[0].burning_in and leap(start).max() > _LEAP_IN_BLOCK:
            self._watch.step -= len(block)
            self._h /= 2  # until the next tuning
            langevin.position.copy_(start)
            langevin.redraw(self._plan.temperature)
            self._take(block, is_corrected)
        most = _LEAP_IN_CYCLE if is_tuned else _LEAP_AT_GIVEN_LR
        reason = "its inferred noise has run away"
        return self._watch.require(leap(self._safe_position) < most, reason)

    def _take(self, block: list[Step], is_corrected: bool) -> None:
        first, langevin, temperature = block[0], self._langevin, self._plan.temperature
        if first.noisy and not self._was_noisy:
            langevin.redraw(temperature)
        self._was_noisy = first.noisy
        sizes = [self._h * math.sqrt(step.lr_factor) for step in block]
        if self._metropolis is not None and is_corrected and first.noisy:
            adapting = first.burning_in and self._plan.lr is None
            values = self._metropolis.advance(sizes, temperature, adapting)
        else:
            values = langevin.advance(sizes, temperature * first.noisy)
        self._watch.look_at(values, langevin.position)
        # With bounded gradients, as under tanh and a Laplace prior, a runaway stays finite.
        kinetic = langevin.kinetic_energy()
        self._watch.require(kinetic < _RUNAWAY * self._energy, "its energy has run away")
        if isinstance(self._plan.schedule, Cyclical) and not first.burning_in:
            self.recorder.follow(values)

    def _after(self, step: Step) -> None:
        if step.burning_in and (self._plan.lr is None or self._plan.mass is None):
            self.tuner.observe()
            self._is_tuning_due = step.ends_cycle
        if step.keep:
            record = self.recorder.record()
            self._watch.require(record["potential"].isfinite(), "its potential is not finite")
            self.store.add(self._run.with_gains(self._langevin.position))
        if self._metropolis is not None and (step.keep or step.burning_in):
            rate = self._metropolis.take_rate()
            if step.keep:
                self.recorder.add("acceptance", rate)
        per_cycle = self._plan.schedule.draws_per_cycle
        if step.ends_cycle:
            self.recorder.end_cycle(per_cycle)
            self._mark_safe()
        if self.store.count % per_cycle == 0:
            self.draws = self.store.count

    def _tune(self) -> None:
        plan, langevin = self._plan, self._langevin
        mass = self.tuner.mass() if plan.mass is None else plan.mass
        if plan.mass is None and plan.lr is not None:
            mass = mass.clamp(min=1)  # A given lr is a bound.
        langevin.set_mass(mass)
        if plan.lr is None:
            slack = _COOLING ** len(self._windows)
            self._h = min(self.tuner.step_size(slack) / 2**self.retries, 3 * self._h)
        self._is_tuning_due = False
        langevin.redraw(plan.temperature)
        self.tuner.forget()

    def _mark_safe(self) -> None:
        self._safe_position.copy_(self._langevin.position)
        if self._plan.lr is None and not self._windows:
            # Past the warm-up a tuned chain is near equilibrium, so less heat is a runaway.
            kinetic = self._langevin.kinetic_energy()
            thermal = (self._run.layout.size + 50) * max(1.0, self._plan.temperature)
            self._energy = (kinetic + thermal) * _RUNAWAY_WHEN_SETTLED / _RUNAWAY

    def _go_back(self) -> None:
        self.retries += 1
        self._h /= 2
        self._langevin.position.copy_(self._safe_position)
        self._langevin.redraw(self._plan.temperature)
        self.tuner.forget()

    def _starting_energy(self) -> Tensor:
        langevin, run = self._langevin, self._run
        position = langevin.position
        value = langevin.add_gradient(torch.zeros_like(position), next(langevin.batches), 1.0)
        self._watch.require(value.isfinite(), "its log-likelihood is not finite at the start")
        potential = value.abs() * run.batches.per_epoch + log_prior_at(run, position).abs()
        return potential + position.shape[1] * max(1.0, self._plan.temperature)


def _blocks(steps: Iterable[Step], while_tuning: int, later: int) -> Iterator[list[Step]]:
    """Runs of steps of one phase, in which only the last can be a draw or end a cycle."""
    block: list[Step] = []
    for step in steps:
        if block and step.noisy != block[0].noisy:
            yield block
            block = []
        block.append(step)
        if (
            step.keep
            or step.ends_cycle
            or len(block) == (while_tuning if step.burning_in else later)
        ):
            yield block
            block = []
