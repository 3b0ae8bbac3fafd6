"""Langevin dynamics for linear nets, under the Gauss-Newton mass.

For normal noise and a normal prior that mass makes the target a standard normal, whatever the
scales and correlations of the columns. The start is in `linear/start.py`.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bnnkit import priors
from bnnkit.mcmc.adaptation.scales import ScaleUpdate
from bnnkit.mcmc.adaptation.tuning import Tuner
from bnnkit.mcmc.linear.curvature import Curvature
from bnnkit.mcmc.linear.integrator import WhitenedIntegrator
from bnnkit.mcmc.linear.masses import Dense, to_tensors
from bnnkit.mcmc.linear.noise import move_noise
from bnnkit.mcmc.linear.scales import CollapsedScaleUpdate
from bnnkit.mcmc.linear.start import start_near_modes
from bnnkit.mcmc.linear.target import LinearTarget
from bnnkit.mcmc.samplers.base import Block, Plan
from bnnkit.mcmc.samplers.langevin import Langevin, LangevinState
from bnnkit.posterior.mass import Mass

STEPS_PER_SWEEP = 8  # between two updates of the latent scales, or else an epoch
_WINDOWS = [10, 10, 20]
_TRIAL_STEPS, _MOST_GAIN = 20, 0.5  # of a frictionless trajectory. Its gain is in units of T.
_MOST_CUTS = 5
_PEAK_STIFFNESS = 4.0  # of a peaked prior at its centre, over that which the mass allows for


@dataclass
class LinearState(LangevinState):
    curvature: Curvature | None = None  # unless the mass is given
    since_sweep: int = 0


class _WhitenedTuner(Tuner):
    def observe(self) -> None:
        if self._is_noisy:  # Nothing else that it observes bears on the step.
            super().observe()
        else:
            self.state.count += 1

    def _prior_curvature(self) -> float:
        sites = self._run.bnn.net_sites.values()
        return 1.0 if all(type(s.density) is priors.Gaussian for s in sites) else _PEAK_STIFFNESS

    def step_size(self, decay: float, slack: float = 1.0) -> float:
        """Classes that a plane all but separates give the density walls, which no mean curvature
        shows. A step that is too long for them gains energy whenever a chain hits one.
        """
        h = super().step_size(decay, slack)
        if self._is_noisy or self._run.bnn.likelihood.is_quadratic:
            return h
        # Leapfrog's error on a Gaussian swings by h² / 4 of each coordinate's energy.
        swing = 3 * math.sqrt(self._run.layout.size) / 4
        for _ in range(_MOST_CUTS):
            with self._target.displaced():
                self._integrator.redraw(self._temperature)
                before, _ = self._energies()
                self._integrator.advance([h] * _TRIAL_STEPS, self._temperature, 1.0)
                gain = (self._energies()[0] - before).mean() / self._temperature
            if gain < _MOST_GAIN + swing * min(1.0, h * h):
                break
            h /= 2
        return h

    def _noise_squares(self, noise: Tensor) -> Tensor:
        return self._mean_squares(self._integrator.whiten(noise.clone()))


class LinearLangevin(Langevin):
    state: LinearState
    target: LinearTarget
    moves_scales = True

    def __init__(self, target: LinearTarget, plan: Plan) -> None:
        self._given = None if plan.mass is None else target.given
        self._steps = WhitenedIntegrator(target)
        unit_mass = self._steps.state.mass.clone()
        super().__init__(target, replace(plan, mass=unit_mass), self._steps, _WhitenedTuner)
        curvature = Curvature(target.model) if self._given is None else None
        self.state = LinearState(**vars(self.state), curvature=curvature)
        self._update_scales = ScaleUpdate(target.run, target.temperature)
        self._move_scales = CollapsedScaleUpdate(target)
        self.frees_noise = target.model.has_funnel

    def place(self) -> None:
        start_near_modes(self.target.model, self.target.position, self.target.temperature)

    def start(self) -> None:
        if self._given is None:
            self._estimate_mass()
        else:
            self._steps.set_matrix(self._given)
        if self.plan.lr is not None:
            self.state.step_size *= math.sqrt(self._per_tensor()[1])
        super().start()

    def warm_up(self) -> list[int]:
        return list(_WINDOWS) if self.plan.lr is None else []

    def advance(self, block: Block) -> Tensor:
        if not (self._update_scales or self.frees_noise):
            return super().advance(block)
        state, steps, values = self.state, block.steps, []
        interval = max(STEPS_PER_SWEEP, self.target.run.batches.per_epoch)
        self._steps.follow_scales()  # A recovery may have put the chains back.
        while steps:
            count = min(len(steps), interval - state.since_sweep)
            values.append(super().advance(block._replace(steps=steps[:count])))
            steps, state.since_sweep = steps[count:], (state.since_sweep + count) % interval
            if not state.since_sweep and block.steps[0].noisy:
                self._sweep()
        return torch.cat(values)

    def _sweep(self) -> None:
        steps, target = self._steps, self.target
        steps.close_step()
        if isinstance(steps.matrix, Dense):
            self._update_scales(target.position)
            self._move_scales(steps.matrix)
        else:
            move_noise(target, steps.matrix)
        steps.follow_scales()

    def _tune(self, decay: float, slack: float) -> None:
        if self._given is None and self._steps.state.steps:
            self._estimate_mass()
        super()._tune(decay, slack)

    def _estimate_mass(self) -> None:
        model, position, curvature = self.target.model, self.target.position, self.state.curvature
        assert curvature is not None
        squares = (position[:, model.entries] - model.loc).square().mean(0)
        curvature.observe(model.weights(position), squares)
        self._steps.set_matrix(curvature.matrix())

    def _per_tensor(self) -> tuple[dict[str, float], float]:
        """The mean diagonal of each tensor, and the factor by which `lr` is short of h² N.

        With that factor, the same `lr` is also stable under the diagonal alone.
        """
        model, layout, matrix = self.target.model, self.target.run.layout, self._steps.matrix
        each = matrix.diagonal()
        each = each.mean().expand(layout.size).index_copy(0, model.entries, each)
        log_mass, sizes = layout.means(each).log(), each.new_tensor(layout.sizes)
        masses = (log_mass - log_mass @ sizes / layout.size).exp()
        stiffness = matrix.stiffness(layout.spread(masses)[model.entries])
        return dict(zip(layout.shapes, masses.tolist(), strict=True)), stiffness

    def settings(self) -> dict[str, Any]:
        if not self._steps.state.matrix:  # It was stopped before its start.
            return {}
        masses, stiffness = self._per_tensor()
        tensors = {name: t.cpu() for name, t in to_tensors(self._steps.matrix).items()}
        lr = self.plan.lr or super().settings()["lr"] / stiffness
        return {"lr": lr, "mass": Mass(masses, tensors)}
