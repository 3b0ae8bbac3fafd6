"""What a variational run keeps: its guides, and the course of the ELBO."""

from dataclasses import InitVar, dataclass, field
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


@dataclass
class TraceRecorder:
    """Each point has its step, the mean log-likelihood per row since the last one, and the KL."""

    cycle_steps: int
    steps: list[int] = field(default_factory=list)
    means: list[Tensor] = field(default_factory=list)
    kls: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)  # since the last point

    def add(self, value: Tensor, elbo: Elbo, watch: Watch) -> None:
        """Take a step's log-likelihood per row. Points are counted back from a cycle's end."""
        self.values.append(value)
        cycle, steps_left = self.cycle_steps, -watch.step % self.cycle_steps
        stride = max(1, cycle // _POINTS_PER_CYCLE, min(_FEWEST_STEPS, cycle // 20))
        if steps_left % stride or (steps_left and len(self.values) < stride):
            return
        mean, kl, self.values = torch.stack(self.values).double().mean(0), elbo.kl(), []
        self.means.append(mean)
        self.kls.append(kl)
        self.steps.append(watch.step)
        watch.require((mean + kl).isfinite(), "its ELBO is not finite")

    def trace(self, rows: int, kl_weight: float, cycles: int) -> ElboTrace:
        """Of the first `cycles`, since an interrupted one has left no guide."""
        steps = [step for step in self.steps if step <= cycles * self.cycle_steps]
        mean, kl = (torch.stack(each[: len(steps)], 1).cpu() for each in (self.means, self.kls))
        return ElboTrace(torch.tensor(steps, device="cpu"), rows * mean - kl_weight * kl, kl)


@dataclass
class KeptGuides:
    """Follows `position`. Over the `averaged` steps, it follows the mean of it."""

    position: InitVar[Tensor]
    averaged: InitVar[range]
    average: Tensor | None = field(init=False)

    def __post_init__(self, position: Tensor, averaged: range) -> None:
        self._position, self._averaged = position, averaged
        self.average = position.clone() if averaged else None
        self._guides: list[Tensor] = []

    @property
    def count(self) -> int:
        return len(self._guides)

    def follow(self, step: int, keep: bool) -> None:
        """`step` has just been taken, counting from 0."""
        if self.average is not None and step in self._averaged:
            self.average.lerp_(self._position, 1 / (step - self._averaged.start + 1))
        if keep:
            self._guides.append((self._position if self.average is None else self.average).clone())

    def since(self, first: int) -> dict[str, Tensor]:
        """{"parameters": [chains, guides, parameters]}, from guide number `first` on."""
        return {"parameters": torch.stack(self._guides[first:], dim=1)}

    def put_back(self, tensors: dict[str, Tensor]) -> None:
        self._guides += tensors["parameters"].to(self._position.device).unbind(1)
