"""Isokinetic (microcanonical) Langevin dynamics (Robnik et al., 2023), on full batches."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bnnkit.data.batches import ArrayRows
from bnnkit.gradients.coefficients import Coefficient, add_scaled
from bnnkit.gradients.graphs import graphs_for
from bnnkit.mcmc.adaptation.eigenbasis import Eigenbasis
from bnnkit.mcmc.samplers.base import Block, Plan, Sampler
from bnnkit.mcmc.target import Target
from bnnkit.schedules import Cyclical

FEWEST_WEIGHTS = 3
# The Var(ΔE) / d that the longest step aims at. A cycle's draws come from far shorter steps.
_ERROR_IN_CYCLES, _ERROR_IF_CONSTANT = 1e-3, 1e-4
_LARGEST_ERROR_SDS = 30.0  # A step whose error is beyond so many of its intended sd is undone.
_WINDOWS = (20, 20, 40, 40, 80, 80, 160, 160)
_FIRST_STEP = 0.01
_SHORTEST_WINDOW, _WINDOWS_SO_FAR = 300, 40  # A window is a fortieth of the steps before it.
_LONG_STEP = 0.6  # of the longest. Shorter ones say little about it, as the variance grows as h⁶.
_DAMPING = 0.75  # the power of the preconditioner. In full, it lets flat directions run into walls.


@dataclass
class IsokineticState:
    """The tensors are [chains, weights] in the eigenbasis, but for `step_size`: [chains]."""

    basis: Eigenbasis
    velocity: Tensor  # of length 1
    scale: Tensor  # the preconditioner s
    step_size: Tensor  # the longest of a cycle
    squared_force: Tensor  # summed over the present window
    steps: int = 0
    steps_in_window: int = 0


class Isokinetic(Sampler):
    """The velocity u has length 1, so no gradient, however large, can throw a chain.

    With the force f = s ∇ log p / T, e = f / |f|, c = u·e, δ = h |f| / (d - 1) and ζ = exp(-δ):

        refresh: u ← a u + sqrt((1 - a²) / d) ξ, normalised
        kick:    u ← (1 - ζ)(1 + ζ + c (1 - ζ)) e + 2 ζ u, normalised
        drift:   w ← w + h s u

    A step is a refresh, half a kick, a drift and half a kick. Each chain tunes its own s and h,
    since the units of its net have roles of their own. Those roles drift, so tuning never ends.
    But its windows grow with the run, which makes its bias vanish (Roberts and Rosenthal, 2007).
    """

    state: IsokineticState
    longest_block = 100

    def __init__(self, target: Target, plan: Plan) -> None:
        super().__init__(target, plan)
        run, position = target.run, target.position
        self._size = run.layout.size
        stds = position.new_tensor([site.std for site in run.bnn.sites.values()])
        self._prior_std = run.layout.spread(stds) * math.sqrt(target.temperature)
        self._aim = _ERROR_IN_CYCLES if isinstance(plan.schedule, Cyclical) else _ERROR_IF_CONSTANT
        self._largest_error = _LARGEST_ERROR_SDS * math.sqrt(max(self._size * self._aim, 0.1))
        self._now: tuple[Tensor, Tensor, Tensor] | None = None  # what `_evaluate` gave last
        is_on_device = isinstance(run.batches.rows, ArrayRows)
        self._graphs = graphs_for(run, target.joint.likelihood) if is_on_device else None
        velocity = run.randn(*position.shape)
        self.state = IsokineticState(
            Eigenbasis(run, position),
            velocity.div_(velocity.norm(dim=1, keepdim=True)),
            self._prior_std.repeat(len(position), 1),
            position.new_full((len(position),), _FIRST_STEP),
            torch.zeros_like(position),
        )

    def warm_up(self) -> list[int]:
        return list(_WINDOWS)

    def advance(self, block: Block) -> Tensor:
        state, factors = self.state, _factors(block)
        decay = min(self.plan.momentum, 1 - 3 / block.windows[0] if block.windows else 1)
        if (kernel := self.target.kernel) is None:
            values, errors = self._steps(factors, decay)
        else:
            constants = decay, self.target.temperature, self._largest_error
            buffers = state.velocity, state.scale, state.basis.state.vectors, state.step_size
            values, errors = kernel.isokinetic(
                factors, constants, state.basis.layers, state.steps, *buffers, state.squared_force
            )
        self._variance = errors.square().mean(0) / self._size
        state.steps += len(factors)
        state.steps_in_window += len(factors)
        return values

    def _steps(self, factors: list[float], decay: float) -> tuple[Tensor, Tensor]:
        """Each step's log-likelihood and energy error, as [steps, chains]."""
        state, position = self.state, self.target.position
        if self._now is None or self._graphs is None:
            self._now = self._evaluate()
        else:  # A graph reads these very tensors.
            for old, new in zip(self._now, self._evaluate(), strict=True):
                old.copy_(new)
        spread = math.sqrt((1 - decay**2) / self._size)
        arguments = [(factor, decay, spread) for factor in factors]
        if self._graphs is None:
            results = torch.stack([self._step(None, *each) for each in arguments])
        else:
            changing = (*self._now, position, state.velocity, state.squared_force)
            results = self._graphs.take(self._step, arguments, None, dict(enumerate(changing)))
        values, errors = results.transpose(0, 1).to(position).contiguous()
        return values, errors

    def _step(
        self, _: None, factor: Coefficient, decay: Coefficient, spread: Coefficient
    ) -> Tensor:
        """Returns the log-likelihood and the energy error, as [2, chains]."""
        state, position, velocity = self.state, self.target.position, self.state.velocity
        assert self._now is not None
        force, potential, log_likelihood = self._now
        add_scaled(velocity.mul_(decay), self.target.run.randn(*velocity.shape), spread)
        velocity.div_(velocity.norm(dim=1, keepdim=True))
        h, before = factor * state.step_size, (*self._now, position.clone(), -velocity)
        error = self._kick(force, h / 2) - potential
        position += state.basis.rotate(state.scale * velocity * h[:, None], back=True)
        moved = self._evaluate()
        error += self._kick(moved[0], h / 2) + moved[1]
        is_kept, both = error.abs() < self._largest_error, (position, velocity)
        for new, old, out in zip((*moved, *both), before, (*self._now, *both), strict=True):
            torch.where(is_kept.view(-1, *[1] * (new.ndim - 1)), new, old, out=out)
        state.squared_force.addcmul_(force, force)
        return torch.stack([log_likelihood, error.masked_fill_(~is_kept, self._largest_error)])

    def _evaluate(self) -> tuple[Tensor, Tensor, Tensor]:
        """The force, the potential over T, and the log-likelihood."""
        state, temperature = self.state, self.target.temperature
        log_likelihood, log_prior, gradient = self.target.evaluate()
        force = state.basis.rotate(gradient).mul_(state.scale).div_(temperature)
        return force, -(log_likelihood + log_prior) / temperature, log_likelihood

    def _kick(self, force: Tensor, h: Tensor) -> Tensor:
        """Returns the change of the kinetic energy."""
        velocity, length = self.state.velocity, force.norm(dim=1).double() + 1e-30
        cosine, delta = torch.linalg.vecdot(velocity, force) / length, h * length / (self._size - 1)
        zeta = (-delta).exp()
        norm = 1 + cosine + (1 - cosine) * zeta**2
        of_force = (1 - zeta) * (1 + zeta + cosine * (1 - zeta)) / (norm * length)
        velocity.mul_((2 * zeta / norm).to(force)[:, None])
        velocity.addcmul_(force, of_force.to(force)[:, None])
        return (self._size - 1) * (delta + (norm / 2).log())

    def adapt(self, block: Block) -> None:
        state, factors = self.state, _factors(block)
        if factors[-1] < _LONG_STEP:
            return
        window = max(_SHORTEST_WINDOW, state.steps / _WINDOWS_SO_FAR)
        expected = self._aim * sum(factor**6 for factor in factors) / len(factors)
        gain = 1.0 if block.windows else min(0.5, 2 * len(factors) / window)
        change = ((expected / self._variance).log() / 6).clamp(-1.0, 0.4)
        state.step_size *= (gain * change).exp()
        all_rows = next(self.target.run.batches.epoch(len(change)))
        state.basis.observe(self.target.gradient(all_rows)[1])
        if block.steps[-1].ends_cycle if block.windows else state.steps_in_window >= window:
            state.basis.update()
            growth = self._precondition()
            if block.windows:  # Later, s changes by little more than its noise.
                state.step_size /= growth

    def _precondition(self) -> Tensor:
        """1 / sd of a weight's gradient is its sd given all the others, if the target is normal.

        Returns the factor by which the force grows.
        """
        state = self.state
        force = state.squared_force.div_(state.steps_in_window).sqrt_()
        before, gradient = force.norm(dim=1), force.div_(state.scale)
        scale = torch.mul(gradient, self._prior_std, out=state.scale)
        scale.square_().add_(1).pow_(-_DAMPING / 2).mul_(self._prior_std)
        growth = gradient.mul_(scale).norm(dim=1) / before
        state.squared_force.zero_()
        state.steps_in_window = 0
        return growth.nan_to_num_(1.0, 1.0)

    def shorten_step(self, for_good: bool) -> bool:
        self.state.step_size /= 2
        return True

    def diagnostics(self, gradient: Tensor) -> dict[str, Tensor]:
        """Of the steps just before the draw.

        On a normal target, steps that widen every variance by a share b have Var(ΔE) / d = 4 b³.
        """
        return {"energy_error": self._variance, "step_inflation": (self._variance / 4) ** (1 / 3)}

    def settings(self) -> dict[str, Any]:
        return {"sampler": "isokinetic", "refresh": None}


def _factors(block: Block) -> list[float]:
    """Of the step size. Burn-in gives no draws, so its steps need not shorten."""
    return [1.0 if step.burning_in else math.sqrt(step.lr_factor) for step in block.steps]
