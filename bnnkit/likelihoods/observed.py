"""A likelihood's law as Pyro's "obs" site needs it: one event per row and particle."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor
from torch.distributions import Distribution, constraints

from bnnkit.data.weights import times


def observed(law: Distribution, particles: Sequence[int], weights: Tensor | None) -> Any:
    """`law` has the rows of all particles in its first dimension, one particle after another."""
    if isinstance(law, TorchDistributionMixin) and not particles and weights is None:
        return law.to_event(len(law.batch_shape) - 1)
    return _Rows(law, torch.Size(particles), weights)


class _Rows(TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, law: Distribution, particles: torch.Size, weights: Tensor | None) -> None:
        count, *event = (*law.batch_shape, *law.event_shape)
        self.law = law
        self.weights = None if weights is None else torch.cat([weights] * particles.numel())
        rows = torch.Size([*particles, count // particles.numel()])
        super().__init__(rows, torch.Size(event), validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(self.law.support, len(self.law.batch_shape) - 1)

    @property
    def mean(self) -> Tensor:
        return self.law.mean.reshape(self.shape())

    @property
    def variance(self) -> Tensor:
        return self.law.variance.reshape(self.shape())

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.law.sample(sample_shape).reshape(self.shape(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        value = value.expand(torch.broadcast_shapes(value.shape, self.shape()))
        leading = value.shape[: value.ndim - len(self.shape())]
        terms = self.law.log_prob(value.reshape(*leading, -1, *self.event_shape))
        weights = (
            None if self.weights is None else self.weights.expand(*leading, *self.weights.shape)
        )
        return times(weights, terms).reshape(*leading, *self.batch_shape, -1).sum(-1)
