"""Notice a chain that blows up, and go back with a shorter step."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bnnkit.errors import DivergenceError
from bnnkit.mcmc.samplers.base import Block, Sampler
from bnnkit.run.divergence import Watch
from bnnkit.schedules import Cyclical

_MOST_RETRIES = 8
_ENDS = 9  # steps at either end of a block, whose median is its fit there
# Rises of a likelihood's log scale that mean a lost fit, beyond this many sds of its posterior.
_LEAP_IN_BLOCK, _LEAP_IN_CYCLE, _LEAP_AT_GIVEN_LR, _LEAP_SDS = 1.0, 2.0, 10.0, 8.0


@dataclass
class RecoveryState:
    safe_position: Tensor  # at the end of the last cycle
    watch: Watch
    retries: int = 0


class Recovery:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._target = sampler, sampler.target
        self._is_tuned = sampler.plan.lr is None
        run = self._target.run
        likelihood, self._largest_fall = run.bnn.likelihood, None
        if self._is_tuned and likelihood.task == "regression" and likelihood.coupled_dim:
            self._largest_fall = _LEAP_IN_CYCLE * next(run.batches.in_order()).y.numel()
        fix = "Lower lr, or leave it out to have it tuned."
        if self._is_tuned:
            fix = "Pass a small lr, or scale the inputs and the targets to about 1."
        self.state = RecoveryState(self._target.position.clone(), Watch("log-likelihood", fix))

    def require(self, healthy: Tensor, problem: str) -> None:
        self.state.watch.require(healthy, problem)

    def advance(self, block: Block) -> Tensor:
        """As `Sampler.advance`. Raises `DivergenceError` once no shorter step is to be had."""
        # A cycle's draws come from its shortest steps, so a cycle can lose its longest unharmed.
        may_change = block.steps[0].burning_in or isinstance(self._sampler.plan.schedule, Cyclical)
        while True:
            try:
                return self._keeping_the_fit(block)
            except DivergenceError:
                self._target.position.copy_(self.state.safe_position)
                may_retry = may_change and self.state.retries < _MOST_RETRIES
                if not (may_retry and self._sampler.shorten_step(for_good=True)):
                    raise
                self.state.watch.rewind(len(block.steps))
                self.state.retries += 1

    def mark_safe(self) -> None:
        self.state.safe_position.copy_(self._target.position)

    def _keeping_the_fit(self, block: Block) -> Tensor:
        """Falling noise stiffens the target, until a tuned step throws a chain out of its fit.

        The noise then leaps and soaks up the energy, so nothing runs away. But the chain would
        never return at the short step that the others come to need.
        """
        position = self._target.position
        if not self._target.run.bnn.likelihood_sites or self._sampler.frees_noise:
            return self._watched(block)
        start, values = position.clone(), self._watched(block)
        while block.steps[0].burning_in and self._leap(start).max() > _LEAP_IN_BLOCK:
            if not self._sampler.shorten_step(for_good=False):
                break
            self.state.watch.rewind(len(block.steps))
            position.copy_(start)
            values = self._watched(block)
        most = _LEAP_IN_CYCLE if self._is_tuned else _LEAP_AT_GIVEN_LR
        self.require(
            self._leap(self.state.safe_position) < most, "its inferred noise has grown suddenly"
        )
        return values

    def _leap(self, since: Tensor) -> Tensor:
        run = self._target.run
        now, then = run.layout.views(self._target.position), run.layout.views(since)
        rises = torch.cat([now[name] - then[name] for name in run.bnn.likelihood_sites], dim=1)
        return rises.amax(1) - _LEAP_SDS * math.sqrt(self._target.temperature / (2 * run.num_rows))

    def _watched(self, block: Block) -> Tensor:
        values = self._sampler.advance(block)
        self.state.watch.look_at(values, self._target.position)
        self.require(self._sampler.is_stable(), "its energy has grown suddenly")
        if self._largest_fall is not None and len(values) >= 2 * _ENDS:
            # Noise that the net predicts can soak up a throw too, and has no site to show it.
            first, last = (part.median(0).values for part in (values[:_ENDS], values[-_ENDS:]))
            fall = torch.minimum(first, last.max()) - last
            self.require(fall < self._largest_fall, "its predicted noise has grown suddenly")
        return values
