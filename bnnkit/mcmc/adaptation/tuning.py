"""Choose the mass and the step size from measurements made during the burn-in."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bnnkit.data.batches import ArrayRows, Endless
from bnnkit.mcmc.integrator import Integrator
from bnnkit.mcmc.samplers.base import Plan
from bnnkit.mcmc.target import Target, in_groups
from bnnkit.schedules import Constant

_STIFFNESS = 1.0  # h² λ at most. The integrator is unstable from 4.
_STIFFNESS_AT_DRAWS = 0.1  # inflates the stiffest variance by 2.5%
# What the errors of a step may add to the temperature of a draw, as a share of T.
_HEAT_AT_DRAWS = 0.02  # in any tensor
_HEAT_ALONG_NOISE = 0.1  # in the few directions that minibatch noise points in
# With shorter cycles that bound would stall the chains. They run hot, and the report says so.
_EPOCHS_TO_COOL = 20
_HEAT_PER_ROW = 0.15  # nats that minibatch noise may add to a row's loss at the longest step
_HEAT_IN_NOISE = 0.03  # the same where it goes into inferred noise
_PRIOR_STIFFNESS = 8.0  # stands in for the kink of a Laplace prior, in units of 1 / std²
_POWER_ITERATIONS = 6
_LARGEST_SHARE = 0.9  # of the stable h² λ, beyond which the inflation is only known to be large
_TRIAL_STEPS = range(8, 101)  # of the frictionless trajectory that measures the energy error


@dataclass
class TunerState:
    batches: Endless
    stiffest_direction: Tensor
    origin: Tensor
    shift: Tensor  # from `origin`, summed
    sums: Tensor  # per tensor: the squared gradient, its minibatch variance and the squared shift
    noise_along_itself: float = 0.0  # the variance of the whitened minibatch noise, summed
    count: int = 0


class Tuner:
    """Watches the chains, and says which mass and which largest step size suit them."""

    def __init__(self, target: Target, integrator: Integrator, plan: Plan) -> None:
        run, position = target.run, target.position
        self._run, self._target, self._integrator = run, target, integrator
        self._temperature, self._epochs = target.temperature, plan.schedule.epochs
        self._lr_share = _lr_share_at_draws(plan, run.batches.per_epoch)
        self._is_noisy = run.batches.per_epoch > 1 or run.batches.augment is not None
        self._prior_std = position.new_tensor([s.std for s in run.bnn.sites.values()])
        self.state = TunerState(
            run.batches.endless(len(position)),
            run.randn(*position.shape),
            position.mean(0),
            torch.zeros_like(position[0]),
            position.new_zeros(3, len(self._prior_std), dtype=torch.float64),
        )

    def forget(self) -> None:
        """Drop what has been observed, since the chains have moved on."""
        state = self.state
        state.count, state.noise_along_itself, state.origin = 0, 0.0, self._target.position.mean(0)
        state.shift.zero_()
        state.sums.zero_()

    def observe(self) -> None:
        state, gradient = self.state, self._gradient()
        state.sums[0] += self._mean_squares(gradient)
        if self._is_noisy:
            noise = self._less_another(gradient).div_(math.sqrt(2))
            state.sums[1] += self._noise_squares(noise)
            direction = self._less_another(self._gradient())
            for vectors in (noise, direction):
                self._integrator.whiten(vectors)
            along = direction.div_(_norm(direction)).mul_(noise).sum(1)
            state.noise_along_itself += float(along.nan_to_num(0.0).double().square().mean())
        shift = torch.sub(self._target.position, state.origin, out=gradient)
        state.sums[2] += self._mean_squares(shift)
        state.shift += shift.mean(0)
        state.count += 1

    def mass(self) -> Tensor:
        """Per tensor, the sd of its gradient over the sd of its weights.

        For a Gaussian target both give the precision. For a net, the first follows the stiffest
        directions and the second the flattest, and their ratio is the compromise.
        """
        square, _, second_moment = self.state.sums / self.state.count
        variance = second_moment - self._run.layout.means(
            (self.state.shift / self.state.count) ** 2
        )
        # Chains that have not spread out yet are taken to be as wide as the gradient implies.
        square = square + self._temperature / self._prior_std**2
        variance = variance.clamp(min=self._temperature**2 / square)
        log_mass = (square / variance).log() / 2
        sizes = log_mass.new_tensor(self._run.layout.sizes)
        return (log_mass - log_mass @ sizes / sizes.sum()).exp().to(self.state.origin.dtype)

    def step_size(self, decay: float, slack: float = 1.0) -> float:
        """The longest step that is stable, and that leaves the draws at the right temperature.

        `slack` multiplies the heat that is allowed, for a warm-up that has far to go.
        """
        run, state, mass = self._run, self.state, self._integrator.state.mass
        curvature = max(self._curvature(), self._prior_curvature())
        stable = min(_STIFFNESS, _STIFFNESS_AT_DRAWS / self._lr_share) / curvature
        if not self._is_noisy:
            return self._within_energy_error(math.sqrt(stable), 1 - decay**2)
        # Minibatch noise of variance V raises the temperature by h² V / (M (1 - a²)).
        friction = 1 - decay**2
        heat = state.sums[1] / state.count / mass / friction
        if not (heat.any() and self.state.noise_along_itself):
            return math.sqrt(stable)
        energy = float(heat @ heat.new_tensor(run.layout.sizes)) / 2
        allowed = slack * self._temperature
        limits = [_HEAT_AT_DRAWS * allowed / self._lr_share / float(heat.max())]
        if self._epochs >= _EPOCHS_TO_COOL:
            along = state.noise_along_itself / state.count / friction
            limits.append(_HEAT_ALONG_NOISE * allowed / self._lr_share / along)
            if run.bnn.likelihood_sites:
                # A worse fit in mid-cycle raises the noise, and the net is slow to win it back.
                spread = allowed * math.sqrt(run.layout.size / 2)
                limits.append(min(spread, slack * _HEAT_IN_NOISE * run.num_rows) / energy)
        cool = self._with_reshuffling(min(limits), curvature, friction)
        return math.sqrt(min(stable, cool, _HEAT_PER_ROW * run.num_rows / energy))

    def _prior_curvature(self) -> float:
        mass = self._integrator.state.mass
        return float((_PRIOR_STIFFNESS / (mass * self._prior_std**2)).max())

    def _noise_squares(self, noise: Tensor) -> Tensor:
        """Per tensor, in the units in which the mass is the integrator's `state.mass`."""
        return self._mean_squares(noise)

    def _with_reshuffling(self, limit: float, curvature: float, friction: float) -> float:
        """The h² that heats as much as `limit` would if the batches were independent.

        The errors of an epoch's P batches sum to zero. A chain that barely moves in an epoch
        therefore takes only the share h² λ P² / 12 + (1 - a²) P / 6 of their heat.
        """
        batches = self._run.batches
        is_fixed = batches.augment is None and isinstance(batches.rows, ArrayRows)
        if not is_fixed or self._run.bnn.network.has_statistics:
            return limit
        a, b = curvature * batches.per_epoch**2 / 12, friction * batches.per_epoch / 6
        return max(limit, 2 * limit / (b + math.sqrt(b * b + 4 * a * limit)))

    def _within_energy_error(self, h: float, friction: float) -> float:
        """`h`, shortened if the energy that a trajectory gains would heat the draws.

        Smooth targets conserve energy, but each kink of ReLU or of a Laplace prior adds some, at
        a rate that grows as h³.
        """
        steps = min(int(0.5 / friction), _TRIAL_STEPS[-1])
        if steps not in _TRIAL_STEPS:
            return h
        with self._target.displaced():
            before, _ = self._energies()
            self._integrator.advance([h] * steps, self._temperature, 1.0)
            after, kinetic = self._energies()
        # A quarter of T is left for the part of the error that only swings to and fro.
        gain = ((after - before).mean() - self._temperature / 4) / kinetic.mean() / steps
        excess = float(gain) / friction * self._lr_share / _HEAT_AT_DRAWS
        return h / min(2.0, max(1.0, excess) ** (1 / 3)) if math.isfinite(excess) else h / 2

    def _energies(self) -> tuple[Tensor, Tensor]:
        """Each chain's total and kinetic energy."""
        log_likelihood, log_prior, gradient = self._target.evaluate()
        kinetic = self._integrator.kinetic_energy(gradient)
        return kinetic - log_likelihood - log_prior, kinetic

    def inflation(self, h: float) -> float:
        """The share by which steps of up to `h` widen the stiffest variance of the draws."""
        self._curvature()  # The search may start from a random direction.
        share = min(self._lr_share * h * h * self._curvature() / 4, _LARGEST_SHARE)
        return share / (1 - share)

    def _curvature(self) -> float:
        """The largest eigenvalue of the preconditioned Hessian, in any chain.

        Power iteration on differences of gradients, over about the distance that the stiffest mode
        swings. Unlike exact second derivatives, these feel the kinks of ReLU.
        """
        target, integrator = self._target, self._integrator
        batch, direction = next(self.state.batches), self.state.stiffest_direction
        _, gradient = target.gradient(batch)
        change, shortest = gradient.clone(), integrator.resolution()
        curvature = _norm(integrator.whiten(change)).square().clamp(min=1.0)
        with target.displaced() as start:
            for _ in range(_POWER_ITERATIONS):
                distance = torch.maximum(2 * curvature.rsqrt(), shortest)
                torch.mul(direction, distance / _norm(direction), out=change)
                torch.add(start, integrator.colour(change), out=target.position)
                target.joint.add_to(torch.neg(gradient, out=change), batch, 1.0)
                length = _norm(integrator.whiten(change).div_(distance))
                is_usable = length.isfinite() & (length > 0)
                torch.where(is_usable, change, direction, out=direction)
                curvature = torch.where(is_usable, length, curvature)
        return float(curvature.max())

    def _gradient(self) -> Tensor:
        return self._target.gradient(next(self.state.batches))[1]

    def _less_another(self, gradient: Tensor) -> Tensor:
        """Subtract, in place, the gradient on the next batch."""
        self._target.joint.add_to(gradient, next(self.state.batches), -1.0)
        return gradient

    def _mean_squares(self, vectors: Tensor) -> Tensor:
        """Per tensor, over all chains."""
        means = self._run.layout.means
        # Without the copy, float64 vectors would be squared in place.
        return in_groups(lambda v: means(v.to(torch.float64, copy=True).square_()), vectors).mean(0)


def _lr_share_at_draws(plan: Plan, per_epoch: int) -> float:
    """The share of the largest lr that still acts on a draw, as heat fades by momentum² a step."""
    if isinstance(plan.schedule, Constant):
        return 1.0
    lingering, at_draws = 1.0, 0.0
    for step in replace(plan.schedule, cycles=1, burn_in=0).steps(per_epoch):
        lingering += (1 - plan.momentum**2) * (step.lr_factor - lingering)
        at_draws += lingering * step.keep
    return at_draws / plan.schedule.draws


def _norm(vectors: Tensor) -> Tensor:
    return vectors.norm(dim=1, keepdim=True)
