"""Choose the mass and the step size from measurements made during the burn-in."""

import math
import os

import torch
from torch import Tensor

from bnnkit.data.batches import Batch
from bnnkit.engine.run import Run
from bnnkit.mcmc.integrator import Langevin

_STIFFNESS = float(os.environ.get("STIFF", 1.0))  # h² λ at most. The integrator is unstable from 4.
_STIFFNESS_AT_DRAWS = 0.1  # inflates the stiffest variance by 2.5%
_HEAT_AT_DRAWS = 0.02  # what minibatch noise may add to a tensor's temperature, as a share of T
_HEAT_PER_ROW = float(
    os.environ.get("HEAT", 0.15)
)  # nats that it may add to the loss at the longest step
_PRIOR_STIFFNESS = 8.0  # stands in for the kink of a Laplace prior, in units of 1 / std²
_POWER_ITERATIONS = 6


class Tuner:
    """Watches the chains, and says which mass and which largest step size suit them.

    Args:
        exposure: The share of the largest lr that still acts on a draw: 1 if it is constant.
    """

    def __init__(self, run: Run, chains: Langevin, temperature: float, exposure: float) -> None:
        self._run, self._chains = run, chains
        self._temperature, self._exposure = temperature, exposure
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

    def observe(self) -> None:
        first = self._gradient(next(self._batches))
        second = self._gradient(next(self._batches)) if self._is_noisy else first
        shift = self._chains.position - self._origin
        terms = (first, (first - second) / math.sqrt(2), shift)
        self._sums += torch.stack([self._run.layout.means(t.double() ** 2).mean(0) for t in terms])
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
        log_mass = (square / variance).log() / 2 * float(os.environ.get("POW", 1))
        sizes = log_mass.new_tensor(self._run.layout.sizes)
        return (log_mass - log_mass @ sizes / sizes.sum()).exp().to(self._origin.dtype)

    def step_size(self) -> float:
        """The longest step that is stable, and that leaves the draws at the right temperature."""
        mass = self._chains.mass
        prior = (_PRIOR_STIFFNESS / (mass * self._prior_std**2)).max()
        curvature = max(self._curvature(), float(prior))
        limits = [min(_STIFFNESS, _STIFFNESS_AT_DRAWS / self._exposure) / curvature]
        # Minibatch noise of variance V raises the temperature by h² V / (M (1 - a²)).
        heat = self._sums[1] / self._count / mass / (1 - self._chains.decay**2)
        if heat.any():
            per_row = float(heat @ heat.new_tensor(self._run.layout.sizes)) / 2 / self._run.num_rows
            limits.append(_HEAT_PER_ROW / per_row)
            limits.append(_HEAT_AT_DRAWS * self._temperature / self._exposure / float(heat.max()))
        if os.environ.get("DEBUG"):
            print(
                "lr limits",
                [f"{x * self._run.num_rows:.3g}" for x in limits],
                mass.numpy().round(2),
            )
        return math.sqrt(min(limits))

    def _curvature(self) -> float:
        """The largest eigenvalue of the preconditioned Hessian, in any chain.

        Power iteration on differences of gradients, over about the distance that the stiffest mode
        swings. Unlike exact second derivatives, these feel the kinks of ReLU.
        """
        position, root_mass = self._chains.position, self._chains.root_mass
        start, batch = position.clone(), next(self._batches)
        gradient = self._gradient(batch)
        curvature = _norm(gradient / root_mass).square().clamp(min=1.0)
        shortest = 1e-4 * _norm(start * root_mass)  # keeps the difference above rounding error
        for _ in range(_POWER_ITERATIONS):
            distance = torch.maximum(2 * curvature.rsqrt(), shortest)
            position.add_(self._direction / _norm(self._direction) * distance / root_mass)
            change = (self._gradient(batch) - gradient) / root_mass / distance
            position.copy_(start)
            is_usable = _norm(change).isfinite() & (_norm(change) > 0)
            self._direction = torch.where(is_usable, change, self._direction)
            curvature = torch.where(is_usable, _norm(change), curvature)
        return float(curvature.max())

    def _gradient(self, batch: Batch) -> Tensor:
        gradient = torch.zeros_like(self._chains.position)
        self._chains.add_gradient(gradient, batch, 1.0)
        return gradient


def _norm(vectors: Tensor) -> Tensor:
    return vectors.norm(dim=1, keepdim=True)
