"""Gradient ascent for all chains at once: the loop behind SVI and plain training."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from bnnkit.gradients.gradient import AddGradient
from bnnkit.run.context import Run
from bnnkit.run.divergence import Watch
from bnnkit.run.progress import Progress
from bnnkit.schedules import Step
from bnnkit.torch_internals import adam_ascent

_STEPS_PER_DROP = 50


class Optimiser(Protocol):
    """Works entry by entry on a [chains, size] buffer, so the chains stay independent.

    `torch.optim` spends more on bookkeeping than a small net does on its whole step.
    """

    position: Tensor

    def step(self, gradient: Tensor, lr: float) -> None: ...

    def drop_negligible(self) -> None: ...


@dataclass
class Adam:
    position: Tensor
    betas: tuple[float, float] = (0.9, 0.999)
    mean: Tensor = field(init=False)
    square: Tensor = field(init=False)
    count: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.mean, self.square = torch.zeros_like(self.position), torch.zeros_like(self.position)
        self.count = self.position.new_zeros((), dtype=torch.float32)

    def step(self, gradient: Tensor, lr: float) -> None:
        self.count += 1
        adam_ascent(self.position, gradient, self.mean, self.square, self.count, lr, self.betas)

    def drop_negligible(self) -> None:
        zero_negligible(self.position, self.mean)
        zero_negligible(self.square, below=1e-36)


@dataclass
class SGD:
    position: Tensor
    momentum: float
    velocity: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.velocity = torch.zeros_like(self.position)

    def step(self, gradient: Tensor, lr: float) -> None:
        torch.add(gradient, self.velocity, alpha=self.momentum, out=self.velocity)
        self.position.add_(self.velocity, alpha=lr)

    def drop_negligible(self) -> None:
        zero_negligible(self.position, self.velocity)


def zero_negligible(*tensors: Tensor, below: float = 1e-12) -> None:
    """What no data pulls on decays into denormal numbers, on which a CPU is very slow."""
    for tensor in tensors:
        tensor.masked_fill_(tensor.abs() < below, 0.0)


@dataclass(frozen=True)
class Ascent:
    """Climbs an objective of the whole data, divided by its rows."""

    run: Run
    add_gradient: AddGradient
    optimiser: Optimiser
    lr: float
    watch: Watch

    def follow(
        self, steps: Iterable[Step], progress: Progress, **parts: Any
    ) -> Iterator[tuple[Step, Tensor]]:
        """Yield each step and value, from the checkpoint on. `parts` is the caller's state."""
        optimiser, watch, position = self.optimiser, self.watch, self.optimiser.position
        gradient, batches = torch.empty_like(position), self.run.batches.endless(len(position))
        progress.resume(optimiser=optimiser, batches=batches, watch=watch, **parts)
        progress.start_at(watch.step)
        for step, batch in zip(itertools.islice(steps, watch.step, None), batches, strict=False):
            value = self.add_gradient(gradient.zero_(), batch, 1 / self.run.num_rows)
            optimiser.step(gradient, self.lr * step.lr_factor)
            if watch.add(value) or step.keep or step.ends_cycle:
                watch.look(position)
            if step.keep or watch.step % _STEPS_PER_DROP == 0:
                optimiser.drop_negligible()
            yield step, value
            progress.stepped(1, step.keep or step.ends_cycle)
