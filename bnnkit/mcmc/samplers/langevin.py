"""Stochastic-gradient Langevin dynamics, with a tuned step and a mass per tensor."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bnnkit.gradients.graphs import graphs_for
from bnnkit.mcmc.adaptation.tuning import Tuner
from bnnkit.mcmc.integrator import Integrator
from bnnkit.mcmc.metropolis import Metropolis
from bnnkit.mcmc.samplers.base import Block, Plan, Sampler
from bnnkit.mcmc.target import Target, in_groups
from bnnkit.schedules import Cyclical

_WINDOWS = (5, 5, 10, 10, 20, 20, 40, 40, 80, 80, 160, 160)  # short while the chains fall fastest
_COOLING = 2.0  # Each window of the warm-up may run this many times as hot as the next.
_RUNAWAY = 1e3  # kinetic energy, as a multiple of all the energy that a chain started with
_RUNAWAY_WHEN_SETTLED = 20.0  # the same, of the kinetic and the thermal energy at a cycle's end
_THROW = 3.0  # a fall of the log-likelihood, as a multiple of the thermal energy
_FINAL_OBSERVATIONS = 4
_NOISE_DIRECTIONS = 4


@dataclass
class LangevinState:
    integrator: Integrator
    tuner: Tuner
    metropolis: Metropolis | None
    step_size: float  # the largest of a cycle
    energy_limit: Tensor
    halvings: int = 0
    is_tuning_due: bool = True
    is_warming_up: bool = True
    was_noisy: bool = True


class Langevin(Sampler):
    state: LangevinState

    def __init__(
        self,
        target: Target,
        plan: Plan,
        steps: Integrator | None = None,
        tuner: type[Tuner] = Tuner,
    ) -> None:
        super().__init__(target, plan)
        run, position, joint = target.run, target.position, target.joint
        if steps is None:
            batches, graphs = run.batches.endless(len(position)), graphs_for(run, joint.likelihood)
            steps = Integrator(
                position, run.layout, joint.add_to, batches, run.generator, target.kernel, graphs
            )
        self.state = LangevinState(
            steps,
            tuner(target, steps, plan),
            Metropolis(target, steps) if plan.metropolis else None,
            math.inf if plan.lr is None else math.sqrt(plan.lr / run.num_rows),
            position.new_empty(0),
        )
        is_exact = run.batches.per_epoch == 1 and run.batches.augment is None
        self._watches_fit = is_exact and plan.lr is None and isinstance(plan.schedule, Cyclical)
        self._kept_fit: Tensor | bool = True  # in every call of `advance` since the last retry
        self._thermal = (run.layout.size + 50) * max(1.0, plan.temperature)

    def start(self) -> None:
        target, per_epoch = self.target, self.target.run.batches.per_epoch
        value, _ = target.gradient(next(self.state.integrator.state.batches))
        potential = value.abs() * per_epoch + target.log_prior().abs()
        thermal = target.run.layout.size * max(1.0, target.temperature)
        self.state.energy_limit = _RUNAWAY * (potential + thermal)
        self.state.tuner.observe()

    def warm_up(self) -> list[int]:
        windows = list(_WINDOWS) if self.plan.lr is None else []
        steps = self.plan.schedule.total_epochs * self.target.run.batches.per_epoch
        while len(windows) > 4 and sum(windows) > steps / 2:
            windows.pop()
        return windows

    def advance(self, block: Block) -> Tensor:
        state, plan, first = self.state, self.plan, block.steps[0]
        decay, refresh = plan.momentum, plan.refresh
        if block.windows:  # High friction takes away the heat of the fall.
            decay, refresh = min(decay, 1 - 3 / block.windows[0]), 1
        elif state.is_warming_up:
            batches, state.is_warming_up = self.target.run.batches, False
            state.integrator.start_epoch(
                batches.endless(len(self.target.position)), batches.per_epoch
            )
        if state.is_tuning_due:
            self._tune(decay, slack=_COOLING ** len(block.windows))
        if first.noisy and not state.was_noisy:
            state.integrator.redraw(plan.temperature)
        state.was_noisy = first.noisy
        sizes = [state.step_size * math.sqrt(step.lr_factor) for step in block.steps]
        if state.metropolis is not None and first.noisy and not block.windows:
            return state.metropolis.advance(sizes, decay, first.burning_in and plan.lr is None)
        values = state.integrator.advance(sizes, plan.temperature * first.noisy, decay, refresh)
        if self._watches_fit and not block.windows:
            self._kept_fit &= values[0] - values.amin(0) < _THROW * self._thermal
        return values

    def adapt(self, block: Block) -> None:
        state, plan, last = self.state, self.plan, block.steps[-1]
        if last.burning_in and (plan.lr is None or plan.mass is None):
            state.tuner.observe()
            state.is_tuning_due = last.ends_cycle
        if last.burning_in and state.metropolis is not None:
            state.metropolis.take_rate()
        if last.ends_cycle and plan.lr is None and not block.windows:
            # Past the warm-up a tuned chain is near equilibrium, so less heat is a runaway.
            kinetic = state.integrator.kinetic_energy()
            state.energy_limit = _RUNAWAY_WHEN_SETTLED * (kinetic + self._thermal)

    def _tune(self, decay: float, slack: float) -> None:
        state, plan = self.state, self.plan
        mass = state.tuner.mass() if plan.mass is None else plan.mass
        if plan.mass is None and plan.lr is not None:
            mass = mass.clamp(min=1)  # A given lr is a bound.
        state.integrator.redraw(plan.temperature, mass)
        if plan.lr is None:
            tuned = state.tuner.step_size(decay, slack) / 2**state.halvings
            state.step_size = min(tuned, 3 * state.step_size)
            state.integrator.redraw(plan.temperature)
        state.is_tuning_due = False
        state.tuner.forget()

    def before_jump(self) -> None:
        if self.state.integrator.state.pending_kick:
            batch = next(self.target.run.batches.endless(len(self.target.position)))
            self.state.integrator.kick(self.target.gradient(batch)[1])

    def is_stable(self) -> Tensor:
        """With bounded gradients, as under tanh and a Laplace prior, a runaway stays finite.

        Under heavy tails it even cools again within a block, far out, and only its fall shows it.
        """
        is_cool = self.state.integrator.kinetic_energy() < self.state.energy_limit
        return is_cool & self._kept_fit

    def shorten_step(self, for_good: bool) -> bool:
        if self.plan.lr is not None:
            return False
        self._kept_fit = True
        self.state.step_size /= 2  # otherwise until the next tuning
        self.state.integrator.redraw(self.plan.temperature)
        if for_good:
            self.state.halvings += 1
            self.state.tuner.forget()
        return True

    def diagnostics(self, gradient: Tensor) -> dict[str, Tensor]:
        run, momentum = self.target.run, self.state.integrator.whitened_momentum(gradient)
        found = {"kinetic_temperature": in_groups(lambda m: run.layout.means(m * m), momentum)}
        if run.batches.per_epoch > 1:
            found["minibatch_temperature"] = self._along_noise(momentum, gradient)
        if self.state.metropolis is not None:
            found["acceptance"] = self.state.metropolis.take_rate()
        return found

    def _along_noise(self, momentum: Tensor, gradient: Tensor) -> Tensor:
        """The kinetic temperature along the errors of fresh minibatch gradients.

        Those few directions decide the predictions and take nearly all of the noise's heat, which
        a mean over all weights hides.
        """
        readings, error = [], torch.empty_like(gradient)
        overall = momentum.norm(dim=1).square() / momentum.shape[1]
        batches = self.target.run.batches.endless(len(momentum))
        for batch in itertools.islice(batches, _NOISE_DIRECTIONS):
            self.target.joint.add_to(torch.neg(gradient, out=error), batch, 1.0)
            length = self.state.integrator.whiten(error).norm(dim=1)
            reading = (error.mul_(momentum).sum(1) / length).square()
            readings.append(torch.where(reading.isfinite(), reading, overall))
        return torch.stack(readings).mean(0)

    def final_diagnostics(self) -> dict[str, float]:
        """What `diagnose` needs to tell a step that is too long, or too short."""
        tuner, h, found = self.state.tuner, self.state.step_size, {}
        if self.state.metropolis is None:
            found["step_inflation"] = tuner.inflation(h)
        if self.plan.lr is not None:
            tuner.forget()
            for _ in range(_FINAL_OBSERVATIONS):
                tuner.observe()
            found["lr_headroom"] = (tuner.step_size(self.plan.momentum) / h) ** 2
        return found

    def settings(self) -> dict[str, Any]:
        state, run = self.state, self.target.run
        factor = 1.0 if state.metropolis is None else state.metropolis.state.step_factor
        return {
            "lr": self.plan.lr or (factor * state.step_size) ** 2 * run.num_rows,
            "mass": dict(zip(run.bnn.sites, state.integrator.state.mass.tolist(), strict=True)),
        }
