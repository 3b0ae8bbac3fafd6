"""Gradient ascent for all chains at once: the loop behind SVI and plain training."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from bnnkit.gradients.gradient import AddGradient
from bnnkit.run.checkpoint import Checkpoint
from bnnkit.run.context import Run
from bnnkit.run.divergence import Watch
from bnnkit.run.progress import start_at
from bnnkit.schedules import Step

_STEPS_PER_DROP = 50


class Optimiser(Protocol):
    """Works entry by entry on a [chains, size] buffer, so the chains stay independent.

    `torch.optim` spends more on bookkeeping than a small net does on its whole step.
    """

    position: Tensor

    def step(self, gradient: Tensor, lr: float) -> None: ...

    def drop_negligible(self) -> None: ...


class Adam:
    SAVED = ("position", "_mean", "_square", "_count")

    def __init__(self, position: Tensor, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        self.position = position
        self._betas = betas
        self._mean, self._square = torch.zeros_like(position), torch.zeros_like(position)
        self._count = torch.zeros((), dtype=torch.float32, device=position.device)

    def step(self, gradient: Tensor, lr: float) -> None:
        self._count += 1
        torch._fused_adam_(
            [self.position],
            [gradient],
            [self._mean],
            [self._square],
            [],
            [self._count],
            lr=lr,
            beta1=self._betas[0],
            beta2=self._betas[1],
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=True,
        )

    def drop_negligible(self) -> None:
        zero_negligible(self.position, self._mean)
        zero_negligible(self._square, below=1e-36)


class SGD:
    SAVED = ("position", "_velocity")

    def __init__(self, position: Tensor, momentum: float) -> None:
        self.position = position
        self._momentum = momentum
        self._velocity = torch.zeros_like(position)

    def step(self, gradient: Tensor, lr: float) -> None:
        torch.add(gradient, self._velocity, alpha=self._momentum, out=self._velocity)
        self.position.add_(self._velocity, alpha=lr)

    def drop_negligible(self) -> None:
        zero_negligible(self.position, self._velocity)


def zero_negligible(*tensors: Tensor, below: float = 1e-12) -> None:
    """What no data pulls on decays into denormal numbers, on which a CPU is very slow."""
    for tensor in tensors:
        tensor.masked_fill_(tensor.abs() < below, 0.0)


def ascend(
    run: Run,
    add_gradient: AddGradient,
    optimiser: Optimiser,
    steps: Iterable[Step],
    *,
    lr: float,
    watch: Watch,
    checkpoint: Checkpoint,
    bar: Any,
) -> Iterator[tuple[Step, Tensor]]:
    """Climb an objective of the whole data, divided by its rows. Yields each step and value.

    It starts where the checkpoint was, which must already track the caller's own state.
    """
    position = optimiser.position
    gradient = torch.empty_like(position)
    batches = run.batches.endless(len(position))
    checkpoint.resume(optimiser=optimiser, batches=batches, watch=watch)
    start_at(bar, watch.step)
    for step, batch in zip(itertools.islice(steps, watch.step, None), batches, strict=False):
        value = add_gradient(gradient.zero_(), batch, 1 / run.num_rows)
        optimiser.step(gradient, lr * step.lr_factor)
        if watch.add(value) or step.keep or step.ends_cycle:
            watch.look(position)
        if step.keep or watch.step % _STEPS_PER_DROP == 0:
            optimiser.drop_negligible()
        bar.update()
        yield step, value
        checkpoint.offer(step.keep or step.ends_cycle)
    checkpoint.finish()
