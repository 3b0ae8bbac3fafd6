"""The course of the ELBO over a run."""

from typing import NamedTuple

import torch
from torch import Tensor

from bnnkit.run.divergence import Watch
from bnnkit.variational.elbo import Elbo

_POINTS_PER_CYCLE = 100
_FEWEST_STEPS = 10


class ElboTrace(NamedTuple):
    """Estimates for the whole training set, in nats, each over the steps since the one before.

    Attributes:
        steps: [points]: how many steps had been taken.
        elbo: [chains, points]: expected log-likelihood - kl_weight × kl, whatever the annealing.
        kl: [chains, points]. For a rank-1 guide it includes -log p of the point estimates.
    """

    steps: Tensor
    elbo: Tensor
    kl: Tensor

    def __repr__(self) -> str:
        chains, points = self.elbo.shape
        return f"ElboTrace(chains={chains}, points={points}, steps={int(self.steps[-1])})"


class TraceRecorder:
    SAVED = ("points", "_values")

    def __init__(self, elbo: Elbo, watch: Watch, cycle_steps: int) -> None:
        self._elbo, self._watch = elbo, watch
        self._stride = max(cycle_steps // _POINTS_PER_CYCLE, min(_FEWEST_STEPS, cycle_steps // 20))
        self._cycle_steps = cycle_steps
        self._values: list[Tensor] = []
        self.points: list[tuple[int, Tensor, Tensor]] = []

    def add(self, value: Tensor) -> None:
        """Take a step's log-likelihood per row. Points are counted back from a cycle's end."""
        self._values.append(value)
        steps_left = -self._elbo.step % self._cycle_steps
        if steps_left % max(1, self._stride) or (steps_left and len(self._values) < self._stride):
            return
        mean, kl = torch.stack(self._values).double().mean(0), self._elbo.kl()
        self._values = []
        self.points.append((self._elbo.step, mean, kl))
        self._watch.require((mean + kl).isfinite(), "its ELBO is not finite")

    def trace(self, rows: int, kl_weight: float, cycles: int) -> ElboTrace:
        """Of the first `cycles`, since an interrupted one has left no guide."""
        points = [point for point in self.points if point[0] <= cycles * self._cycle_steps]
        steps, means, kls = zip(*points, strict=True)
        mean, kl = torch.stack(means, 1).cpu(), torch.stack(kls, 1).cpu()
        return ElboTrace(torch.tensor(steps, device="cpu"), rows * mean - kl_weight * kl, kl)
