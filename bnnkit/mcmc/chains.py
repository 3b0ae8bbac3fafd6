"""The sampling loop: warm up, follow the schedule, and keep the draws. It knows no integrator."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bnnkit.mcmc.adaptation.scales import ScaleUpdate
from bnnkit.mcmc.recording import DrawRecords
from bnnkit.mcmc.recovery import Recovery
from bnnkit.mcmc.samplers.base import Block, Sampler
from bnnkit.model.bnn import BNN
from bnnkit.posterior.samples import Samples
from bnnkit.run.draws import DrawStore
from bnnkit.run.progress import Progress
from bnnkit.schedules import Cyclical, Step, with_cycles
from bnnkit.storage.state import undone

_BLOCKS_PER_TUNING = 16
_STEPS_PER_SCALE_UPDATE = 100
_WORK_PER_BLOCK = 1e10  # rows × weights × steps between two looks at the chains: under a second


@dataclass
class ChainsState:
    position: Tensor
    sampler: Sampler
    recovery: Recovery
    records: DrawRecords
    windows: list[int] | None = None  # of the warm-up that is still to come. None before the start.
    steps: int = 0  # of the first window or, if none is left, of the schedule
    draws: int = 0  # those that are complete, with all others of their cycle
    final_diagnostics: dict[str, float] = field(default_factory=dict)


class Chains:
    """All chains of one run. They move in blocks of steps, between which they are looked at."""

    def __init__(self, sampler: Sampler, find_data: Callable[[], None] | None = None) -> None:
        """`find_data` moves the chains before their first step."""
        target, self.schedule = sampler.target, sampler.plan.schedule
        self._find_data = find_data
        self._run, position = target.run, target.position
        self.store = DrawStore(self._run, len(position), self.schedule.total_draws)
        self.state = ChainsState(position, sampler, Recovery(sampler), DrawRecords(target))
        self._longest_block = 50
        if target.kernel is not None:
            work = self._run.batches.batch_size * position.numel()
            self._longest_block = min(sampler.longest_block, math.ceil(_WORK_PER_BLOCK / work))
        self._update_scales = ScaleUpdate(self._run, target.temperature)
        if self._update_scales:
            self._longest_block = min(self._longest_block, _STEPS_PER_SCALE_UPDATE)

    @property
    def total_steps(self) -> int:
        scheduled = self.schedule.total_epochs * self._run.batches.per_epoch
        return sum(self.state.sampler.warm_up()) + scheduled

    def advance(self, progress: Progress) -> None:
        """Warm up, then follow the schedule, from wherever the checkpoint was."""
        state, schedule, per_epoch = self.state, self.schedule, self._run.batches.per_epoch
        steps, warm_up = schedule.steps(per_epoch), state.sampler.warm_up()
        progress.resume(chains=self)
        if state.windows is None:
            state.sampler.place()
            state.recovery.mark_safe()
            values, _ = state.sampler.target.gradient(
                next(self._run.batches.endless(len(state.position)))
            )
            state.recovery.require(
                values.isfinite(), "its log-likelihood is not finite at the start"
            )
            if self._find_data is not None:
                self._find_data()
                state.recovery.mark_safe()
            state.sampler.start()
            state.windows = warm_up
        progress.start_at(max(0, sum(warm_up) - sum(state.windows) + state.steps), self.total_steps)
        while state.windows:
            length = state.windows[0]
            window = (Step(1.0, True, False, t == length - 1, True) for t in range(length))
            self._follow(window, length, progress)
            state.windows, state.steps = state.windows[1:], 0
        if state.draws < schedule.total_draws:
            state.final_diagnostics = {}
            epochs = schedule.epochs if isinstance(schedule, Cyclical) else schedule.burn_in or 0
            self._follow(steps, epochs * per_epoch, progress)
        self.measure()

    def measure(self) -> None:
        """Take the sampler's final diagnostics, once."""
        state = self.state
        if state.draws and not state.final_diagnostics:
            # An extended run must go on as if this had never been measured.
            with undone(self._run.generator, sampler=state.sampler, net=self._run.chain_states):
                state.final_diagnostics = state.sampler.final_diagnostics()

    def extend(self, cycles: int) -> None:
        """Keep the draws, and let `advance` go on to that many cycles."""
        self.schedule = with_cycles(self.schedule, cycles)
        self.store.grow(self.schedule.total_draws)

    def samples(self, bnn: BNN, settings: dict[str, Any]) -> Samples | None:
        """The draws of all whole cycles so far."""
        state, shape = self.state, (len(self.state.position), self.state.draws)
        if not state.draws:
            return None
        once = {
            name: torch.full(shape, v, device="cpu") for name, v in state.final_diagnostics.items()
        }
        return Samples.of_run(
            bnn,
            {name: w[:, : state.draws].to(bnn.dtype) for name, w in self.store.weights().items()},
            "SG-MCMC",
            settings | state.sampler.settings() | {"retries": state.recovery.state.retries},
            stats=state.records.stats(state.draws) | once,
            statistics={name: s[:, : state.draws] for name, s in self.store.statistics().items()},
            draws_per_cycle=self.schedule.draws_per_cycle,
        )

    def _follow(self, steps: Iterable[Step], steps_per_tuning: int, progress: Progress) -> None:
        state = self.state
        while_tuning = min(self._longest_block, max(2, steps_per_tuning // _BLOCKS_PER_TUNING))
        steps = itertools.islice(steps, state.steps, None)
        for some in _blocks(steps, while_tuning, self._longest_block, progress):
            block, last = Block(some, state.windows or []), some[-1]
            if self._is_scale_update_due(block):
                state.sampler.before_jump()
                self._update_scales(state.position)
            values = state.recovery.advance(block)
            state.sampler.adapt(block)
            if isinstance(self.schedule, Cyclical) and not last.burning_in:
                state.records.follow(values)
            self._after(last)
            state.steps += len(some)
            progress.stepped(len(some), last.keep or last.ends_cycle)

    def _is_scale_update_due(self, block: Block) -> bool:
        """The update reads the spread of z, so the chains must be at their temperature."""
        done = self.state.steps
        is_due = done > 0 and -done % _STEPS_PER_SCALE_UPDATE < len(block.steps)
        is_due &= not self.state.sampler.moves_scales
        return is_due and bool(self._update_scales) and block.steps[0].noisy and not block.windows

    def _after(self, step: Step) -> None:
        state, per_cycle = self.state, self.schedule.draws_per_cycle
        if step.keep:
            potential = state.records.record(state.sampler)
            state.recovery.require(potential.isfinite(), "its potential is not finite")
            self.store.add(self._run.weights_at(state.position))
        if step.ends_cycle:
            state.records.end_cycle(per_cycle)
            state.recovery.mark_safe()
        if self.store.count % per_cycle == 0:
            state.draws = self.store.count


def _blocks(
    steps: Iterable[Step], while_tuning: int, later: int, progress: Progress
) -> Iterator[list[Step]]:
    for _, phase in itertools.groupby(steps, lambda step: step.noisy):
        block: list[Step] = []
        for step in phase:
            block.append(step)
            longest = while_tuning if step.burning_in else later
            if step.keep or step.ends_cycle or len(block) >= min(longest, progress.most_steps):
                yield block
                block = []
        if block:
            yield block
