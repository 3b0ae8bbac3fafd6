"""The sampler's loop: warm up, follow the schedule, tune while burning in, keep the draws."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from bnnkit.engine.draws import DrawStore
from bnnkit.engine.joint import JointGradient
from bnnkit.engine.run import Run
from bnnkit.engine.watch import Watch
from bnnkit.errors import DivergenceError
from bnnkit.mcmc.defaults import window_steps
from bnnkit.mcmc.integrator import Langevin
from bnnkit.mcmc.recording import Recorder
from bnnkit.mcmc.tuning import Tuner
from bnnkit.schedules import Step

_MOST_RETRIES = 8
_RUNAWAY = 1e3  # kinetic energy, as a multiple of all the energy that a chain started with


class Chains:
    """All chains of one run. `lr` and `mass` are tuned where they are None."""

    def __init__(
        self,
        run: Run,
        position: Tensor,
        *,
        temperature: float,
        momentum: float,
        refresh: int,
        lr: float | None,
        mass: Tensor | None,
        exposure: float,
        draws: int,
    ) -> None:
        self.store = DrawStore(run, len(position), draws)
        self.gradient = JointGradient(run, position)
        self._run, self._temperature = run, temperature
        self._langevin = Langevin(
            position, self.gradient.add_to, run.generator, decay=momentum, refresh=refresh
        )
        self.recorder = Recorder(run, self._langevin)
        self._tuner = Tuner(run, self._langevin, temperature, exposure)
        self._batches = run.batches.endless(len(position))
        self._tunes_step, self._tunes_mass = lr is None, mass is None
        self.mass = position.new_ones(len(run.bnn.sites)) if mass is None else mass
        self._h = math.inf if lr is None else math.sqrt(lr / run.num_rows)
        self._retries = 0
        self._is_tuning_due = True
        fix = "Lower lr, or leave it out to have it tuned."
        if lr is None:
            fix = "Pass a small lr, or scale the inputs and the targets to about 1."
        self._watch = Watch("log-likelihood", fix)
        self._energy = self._starting_energy()
        self._tuner.observe()

    @property
    def lr(self) -> float:
        return self._h**2 * self._run.num_rows

    def warm_up(self, windows: list[int], bar: Any) -> None:
        """Fall towards the posterior at a constant step, tuning often, with high friction."""
        decay, refresh = self._langevin.decay, self._langevin.refresh
        self._langevin.refresh = 1
        for length in windows:
            self._langevin.decay = min(decay, 1 - 3 / length)
            self.follow(window_steps(length), bar, observe_every=max(2, length // 10))
        self._langevin.decay, self._langevin.refresh = decay, refresh

    def follow(self, steps: Iterable[Step], bar: Any, *, observe_every: int) -> None:
        was_noisy = True
        for step in steps:
            if self._is_tuning_due:
                self._tune()
            if step.noisy and not was_noisy:
                self._langevin.redraw(self._temperature)
            was_noisy = step.noisy
            try:
                self._take(step, observe_every)
            except DivergenceError:
                if not (step.burning_in and self._tunes_step and self._retries < _MOST_RETRIES):
                    raise
                self._go_back()
            bar.update()

    def _take(self, step: Step, observe_every: int) -> None:
        h = self._h * math.sqrt(step.lr_factor)
        value = self._langevin.step(next(self._batches), h, self._temperature * step.noisy)
        if self._watch.add(value) or step.keep or step.ends_cycle:
            self._check()
        if step.keep:
            self._watch.require(self.recorder.record().isfinite(), "its potential is not finite")
            self.store.add(self._langevin.position)
        elif step.burning_in and (self._tunes_step or self._tunes_mass):
            if step.ends_cycle or self._watch.step % observe_every == 0:
                self._tuner.observe()
            self._is_tuning_due = step.ends_cycle

    def _check(self) -> None:
        self._watch.look(self._langevin.position)
        # With bounded gradients, as under tanh and a Laplace prior, a runaway stays finite.
        kinetic = self._langevin.whitened_momentum().square().sum(1) / 2
        self._watch.require(kinetic < _RUNAWAY * self._energy, "its energy has run away")

    def _tune(self) -> None:
        self._is_tuning_due = False
        if self._tunes_mass:
            mass = self._tuner.mass()
            self.mass = mass if self._tunes_step else mass.clamp(min=1)  # a given lr is a bound
        self._langevin.set_mass(self._run.layout.spread(self.mass))
        if self._tunes_step:
            self._h = min(self._tuner.step_size(self.mass) / 2**self._retries, 3 * self._h)
        self._safe_position = self._langevin.position.clone()
        self._langevin.redraw(self._temperature)
        self._tuner.forget()

    def _go_back(self) -> None:
        self._retries += 1
        self._h /= 2
        self._langevin.position.copy_(self._safe_position)
        self._langevin.redraw(self._temperature)
        self._tuner.forget()
        self._tuner.observe()

    def _starting_energy(self) -> Tensor:
        position, batch = self._langevin.position, next(self._batches)
        value = self.gradient.add_to(torch.zeros_like(position), batch, 1.0)
        self._watch.require(value.isfinite(), "its log-likelihood is not finite at the start")
        log_prior = self._run.bnn.log_prior(self._run.layout.views(position))
        potential = value.abs() * self._run.batches.per_epoch + log_prior.abs()
        return potential + position.shape[1] * max(1.0, self._temperature)
