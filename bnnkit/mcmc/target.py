"""The density that the chains sample, evaluated at their one buffer of positions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor

from bnnkit.data.batches import ArrayRows, Batch
from bnnkit.gradients.joint import JointGradient
from bnnkit.gradients.native.kernel import Kernel
from bnnkit.gradients.native.steps import Steps, knows_steps
from bnnkit.model.scales import noncentred_log_prior
from bnnkit.run.context import Run

_VALUES_IN_GROUP = 2**17
_LONG_TABLE = 20_000  # rows


class Evaluation(NamedTuple):
    """Of each chain, over all rows. The gradient is that of the sum of the other two."""

    log_likelihood: Tensor
    log_prior: Tensor
    gradient: Tensor


@dataclass(frozen=True)
class Target:
    """p(w | data)^(1 / temperature). `position` is [chains, weights], and is moved in place."""

    run: Run
    position: Tensor
    joint: JointGradient
    temperature: float

    @cached_property
    def kernel(self) -> Steps | None:
        """The C++ kernel, if it can take whole steps and not only gradients."""
        kernel = self.joint.likelihood
        fits = isinstance(kernel, Kernel) and knows_steps(self.run)
        return Steps(cast(Kernel, kernel), self.run, self.position) if fits else None

    def gradient(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The batch's own log-likelihoods, and its estimate of ∇ log p(w | data)."""
        gradient = torch.zeros_like(self.position)
        return self.joint.add_to(gradient, batch, 1.0), gradient

    def evaluate(self) -> Evaluation:
        gradient = torch.zeros_like(self.position)
        log_likelihood = gradient.new_zeros(len(gradient), dtype=torch.float64)
        for batch in self._all_rows():
            share = batch.y.shape[1] / self.run.num_rows
            log_likelihood += self.joint.add_to(gradient, batch, share)
        return Evaluation(log_likelihood, self.log_prior(), gradient)

    def _all_rows(self) -> Iterator[Batch]:
        """On a long table, reading small shuffled batches costs far more than the kernel's work."""
        batches, chains = self.run.batches, len(self.position)
        if self.run.num_rows <= _LONG_TABLE or batches.per_epoch == 1 or self.kernel is None:
            return batches.epoch(chains)
        rows = batches.rows
        assert isinstance(rows, ArrayRows)
        assert isinstance(rows.x, Tensor)
        size = max(batches.batch_size, _VALUES_IN_GROUP // rows.x[0].numel())
        pieces = zip(rows.x.split(size), rows.y.split(size), strict=True)
        return (Batch(*(t.expand(chains, *t.shape) for t in piece)) for piece in pieces)

    def log_prior(self) -> Tensor:
        sites, views = self.run.bnn.sites, self.run.layout.views
        return in_groups(lambda z: noncentred_log_prior(sites, views(z)), self.position).double()

    @contextmanager
    def displaced(self) -> Iterator[Tensor]:
        """The position may be moved within the block. Afterwards it is the yielded one again."""
        start = self.position.clone()
        yield start
        self.position.copy_(start)


def in_groups(function: Callable[..., Tensor], *buffers: Tensor) -> Tensor:
    """`function(*buffers)` on a few chains at a time, so that its temporaries stay small."""
    chains = max(1, _VALUES_IN_GROUP // buffers[0].shape[1])
    groups = zip(*(buffer.split(chains) for buffer in buffers), strict=True)
    return torch.cat([function(*group) for group in groups])
