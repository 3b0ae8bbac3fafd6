"""Choose the mass and the step size from measurements made during the burn-in."""

import math

import torch
from torch import Tensor

from bnnkit.data.batches import ArrayRows, Batch
from bnnkit.mcmc.groups import in_groups
from bnnkit.mcmc.integrator import Langevin
from bnnkit.mcmc.recording import evaluate_fully
from bnnkit.model.bnn import NOISE
from bnnkit.run.context import Run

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


class Tuner:
    """Watches the chains, and says which mass and which largest step size suit them.

    Args:
        exposure: The share of the largest lr that still acts on a draw: 1 if it is constant.
        epochs: Of a cycle, or of a whole run at a constant lr.
    """

    SAVED = ("_batches", "_direction", "_count", "_origin", "_shift", "_sums", "_along")

    def __init__(
        self, run: Run, chains: Langevin, temperature: float, exposure: float, epochs: int
    ) -> None:
        self._run, self._chains = run, chains
        self._temperature, self._exposure, self._epochs = temperature, exposure, epochs
        self._batches = run.batches.endless(len(chains.position))
        self._is_noisy = run.batches.per_epoch > 1 or run.batches.augment is not None
        self._direction = run.randn(*chains.position.shape)
        self._prior_std = chains.position.new_tensor([s.std for s in run.bnn.sites.values()])
        self.forget()

    def forget(self) -> None:
        """Drop what has been observed, since the chains have moved on."""
        self._count = 0
        self._origin = self._chains.position.mean(0)
        self._shift = torch.zeros_like(self._origin)
        # Per tensor: the squared gradient, its minibatch variance and the squared shift.
        self._sums = self._origin.new_zeros(3, len(self._prior_std), dtype=torch.float64)
        self._along = self._sums.new_zeros(())  # the whitened noise's variance along itself

    def observe(self) -> None:
        position = self._chains.position
        gradient = self._gradient(next(self._batches))
        self._sums[0] += self._mean_squares(gradient)
        if self._is_noisy:
            noise = self._less_another(gradient).div_(math.sqrt(2))
            self._sums[1] += self._mean_squares(noise)
            direction = self._less_another(self._gradient(next(self._batches)))
            for vectors in (noise, direction):
                vectors.div_(self._chains.root_mass)
            along = direction.div_(_norm(direction)).mul_(noise).sum(1)
            self._along += along.nan_to_num(0.0).double().square().mean()
        shift = torch.sub(position, self._origin, out=gradient)
        self._sums[2] += self._mean_squares(shift)
        self._shift += shift.mean(0)
        self._count += 1

    def mass(self) -> Tensor:
        """Per tensor, the sd of its gradient over the sd of its weights.

        For a Gaussian target both give the precision. For a net, the first follows the stiffest
        directions and the second the flattest, and their ratio is the compromise.
        """
        square, _, second_moment = self._sums / self._count
        variance = second_moment - self._run.layout.means((self._shift / self._count) ** 2)
        # Chains that have not spread out yet are taken to be as wide as the gradient implies.
        square = square + self._temperature / self._prior_std**2
        variance = variance.clamp(min=self._temperature**2 / square)
        log_mass = (square / variance).log() / 2
        sizes = log_mass.new_tensor(self._run.layout.sizes)
        return (log_mass - log_mass @ sizes / sizes.sum()).exp().to(self._origin.dtype)

    def step_size(self, slack: float = 1.0) -> float:
        """The longest step that is stable, and that leaves the draws at the right temperature.

        `slack` multiplies the heat that is allowed, for a warm-up that has far to go.
        """
        run, mass = self._run, self._chains.mass
        prior = (_PRIOR_STIFFNESS / (mass * self._prior_std**2)).max()
        curvature = max(self._curvature(), float(prior))
        stable = min(_STIFFNESS, _STIFFNESS_AT_DRAWS / self._exposure) / curvature
        if not self._is_noisy:
            return self._within_energy_error(math.sqrt(stable))
        # Minibatch noise of variance V raises the temperature by h² V / (M (1 - a²)).
        friction = 1 - self._chains.decay**2
        heat = self._sums[1] / self._count / mass / friction
        if not (heat.any() and self._along):
            return math.sqrt(stable)
        energy = float(heat @ heat.new_tensor(run.layout.sizes)) / 2
        allowed = slack * self._temperature
        limits = [_HEAT_AT_DRAWS * allowed / self._exposure / float(heat.max())]
        if self._epochs >= _EPOCHS_TO_COOL:
            along = float(self._along) / self._count / friction
            limits.append(_HEAT_ALONG_NOISE * allowed / self._exposure / along)
            if NOISE in run.bnn.sites:
                # A worse fit in mid-cycle raises the noise, and the net is slow to win it back.
                spread = allowed * math.sqrt(run.layout.size / 2)
                limits.append(min(spread, slack * _HEAT_IN_NOISE * run.num_rows) / energy)
        cool = self._with_reshuffling(min(limits), curvature, friction)
        return math.sqrt(min(stable, cool, _HEAT_PER_ROW * run.num_rows / energy))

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

    def _within_energy_error(self, h: float) -> float:
        """`h`, shortened if the energy that a trajectory gains would heat the draws.

        Smooth targets conserve energy, but each kink of ReLU or of a Laplace prior adds some, at
        a rate that grows as h³.
        """
        chains, friction = self._chains, 1 - self._chains.decay**2
        steps = min(int(0.5 / friction), _TRIAL_STEPS[-1])
        if steps not in _TRIAL_STEPS:
            return h
        start, decay = chains.position.clone(), chains.decay
        chains.redraw(self._temperature)
        before, _ = self._energies()
        chains.decay = 1.0
        chains.advance([h] * steps, self._temperature)
        after, kinetic = self._energies()
        chains.decay = decay
        chains.position.copy_(start)
        # A quarter of T is left for the part of the error that only swings to and fro.
        gain = ((after - before).mean() - self._temperature / 4) / kinetic.mean() / steps
        excess = float(gain) / friction * self._exposure / _HEAT_AT_DRAWS
        return h / min(2.0, max(1.0, excess) ** (1 / 3)) if math.isfinite(excess) else h / 2

    def _energies(self) -> tuple[Tensor, Tensor]:
        """Each chain's total and kinetic energy."""
        log_likelihood, log_prior, gradient = evaluate_fully(self._run, self._chains)
        kinetic = self._chains.kinetic_energy(gradient)
        return kinetic - log_likelihood - log_prior, kinetic

    def inflation(self, h: float) -> float:
        """The share by which steps of up to `h` widen the stiffest variance of the draws."""
        self._curvature()  # The search may start from a random direction.
        share = min(self._exposure * h * h * self._curvature() / 4, _LARGEST_SHARE)
        return share / (1 - share)

    def _curvature(self) -> float:
        """The largest eigenvalue of the preconditioned Hessian, in any chain.

        Power iteration on differences of gradients, over about the distance that the stiffest mode
        swings. Unlike exact second derivatives, these feel the kinks of ReLU.
        """
        position, root_mass = self._chains.position, self._chains.root_mass
        start, batch = position.clone(), next(self._batches)
        gradient = self._gradient(batch)
        change = torch.empty_like(gradient)
        curvature = _norm(torch.div(gradient, root_mass, out=change)).square().clamp(min=1.0)
        # This keeps the difference above rounding error.
        shortest = 1e-4 * _norm(torch.mul(start, root_mass, out=change))
        for _ in range(_POWER_ITERATIONS):
            distance = torch.maximum(2 * curvature.rsqrt(), shortest)
            torch.mul(self._direction, distance / _norm(self._direction), out=change)
            position.addcdiv_(change, root_mass)
            self._chains.add_gradient(torch.neg(gradient, out=change), batch, 1.0)
            position.copy_(start)
            length = _norm(change.div_(root_mass).div_(distance))
            is_usable = length.isfinite() & (length > 0)
            torch.where(is_usable, change, self._direction, out=self._direction)
            curvature = torch.where(is_usable, length, curvature)
        return float(curvature.max())

    def _gradient(self, batch: Batch) -> Tensor:
        gradient = torch.zeros_like(self._chains.position)
        self._chains.add_gradient(gradient, batch, 1.0)
        return gradient

    def _less_another(self, gradient: Tensor) -> Tensor:
        """Subtract, in place, the gradient on the next batch."""
        self._chains.add_gradient(gradient, next(self._batches), -1.0)
        return gradient

    def _mean_squares(self, vectors: Tensor) -> Tensor:
        """Per tensor, over all chains."""
        means = self._run.layout.means
        # Without the copy, float64 vectors would be squared in place.
        return in_groups(lambda v: means(v.to(torch.float64, copy=True).square_()), vectors).mean(0)


def _norm(vectors: Tensor) -> Tensor:
    return vectors.norm(dim=1, keepdim=True)
