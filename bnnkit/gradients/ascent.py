"""Gradient ascent for all chains at once: the loop behind SVI and plain training."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from bnnkit.data.batches import Batch
from bnnkit.gradients.coefficients import Coefficient, add_scaled
from bnnkit.gradients.graphs import graphs_for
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

    def prepare(self) -> None:
        """Before each step: whatever Python must decide, since a graph may replay `step`."""
        return

    def step(self, gradient: Tensor, lr: Coefficient) -> None: ...

    def drop_negligible(self) -> None: ...


@dataclass
class Adam(Optimiser):
    position: Tensor
    betas: tuple[float, float] = (0.9, 0.999)
    mean: Tensor = field(init=False)
    square: Tensor = field(init=False)
    count: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.mean, self.square = torch.zeros_like(self.position), torch.zeros_like(self.position)
        self.count = self.position.new_zeros((), dtype=torch.float32)

    def step(self, gradient: Tensor, lr: Coefficient) -> None:
        self.count += 1
        adam_ascent(self.position, gradient, self.mean, self.square, self.count, lr, self.betas)

    def drop_negligible(self) -> None:
        zero_negligible(self.position, self.mean)
        zero_negligible(self.square, below=1e-36)

    def forget(self) -> None:
        for tensor in (self.mean, self.square, self.count):
            tensor.zero_()


@dataclass
class SGD(Optimiser):
    position: Tensor
    momentum: float
    velocity: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.velocity = torch.zeros_like(self.position)

    def step(self, gradient: Tensor, lr: Coefficient) -> None:
        torch.add(gradient, self.velocity, alpha=self.momentum, out=self.velocity)
        add_scaled(self.position, self.velocity, lr)

    def drop_negligible(self) -> None:
        zero_negligible(self.position, self.velocity)


def zero_negligible(*tensors: Tensor, below: float = 1e-12) -> None:
    """What no data pulls on decays into denormal numbers, on which a CPU is very slow."""
    for tensor in tensors:
        tensor.masked_fill_(tensor.abs() < below, 0.0)


class Objective(Protocol):
    """What is climbed. `likelihood` is the back end of its gradient."""

    @property
    def likelihood(self) -> object: ...

    def next_arguments(self) -> tuple[Any, ...]:
        """All that sets the next step apart. Its floats may reach `add_to` as 0-d tensors."""

    def add_to(self, out: Tensor, batch: Batch, alpha: float, /, *args: Any, **_: Any) -> Tensor:
        """Put `alpha` times the gradient in `out`, which is zero. Returns each chain's value."""


@dataclass(frozen=True)
class Ascent:
    """Climbs an objective of the whole data, divided by its rows."""

    run: Run
    objective: Objective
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
        objective, alpha = self.objective, 1 / self.run.num_rows
        graphs = graphs_for(self.run, objective.likelihood)
        changing = {"optimiser": optimiser, "objective": objective}

        def climb(batch: Batch, lr: Coefficient, *arguments: Any) -> Tensor:
            value = objective.add_to(gradient.zero_(), batch, alpha, *arguments)
            optimiser.step(gradient, lr)
            return value

        for step in itertools.islice(steps, watch.step, None):
            optimiser.prepare()
            arguments = (self.lr * step.lr_factor, *objective.next_arguments())
            if graphs is None:
                value = climb(next(batches), *arguments)
            else:
                value = graphs.take(climb, [arguments], batches, changing)[0]
            if watch.add(value) or step.keep or step.ends_cycle:
                watch.look(position)
            if step.keep or watch.step % _STEPS_PER_DROP == 0:
                optimiser.drop_negligible()
            yield step, value
            progress.stepped(1, step.keep or step.ends_cycle)
