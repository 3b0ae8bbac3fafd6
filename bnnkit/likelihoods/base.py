"""What every likelihood provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from pyro.distributions import TorchDistribution
from torch import Tensor


class Likelihood(ABC):
    """The law of a row's target, given the net's outputs for that row.

    `log_noise` is the value of the inferred noise site, and None for a model without one.
    """

    @abstractmethod
    def check_outputs(self, outputs: Tensor) -> None:
        """Refuse outputs that are not what this likelihood was told to expect."""

    @abstractmethod
    def names(self, y: Any, output_shape: Sequence[int]) -> tuple[Any, ...] | None:
        """What the user calls the classes or the target columns, if `y` says."""

    @abstractmethod
    def targets(self, y: Any, output_shape: Sequence[int], names: tuple[Any, ...] | None) -> Tensor:
        """The user's `y`, checked, in the shape that `log_prob` needs."""

    @abstractmethod
    def log_prob(self, outputs: Tensor, y: Tensor, log_noise: Tensor | None) -> Tensor:
        """Log density of each entry of `y`."""

    @abstractmethod
    def parameters(self, outputs: Tensor, log_noise: Tensor | None) -> tuple[Tensor, ...]:
        """The parameters of the law of each entry of `y`, from the outputs of one draw."""

    @abstractmethod
    def distribution(self, *parameters: Tensor) -> TorchDistribution:
        """The same law for Pyro, with one batch entry per entry of `y`."""
