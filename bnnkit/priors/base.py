"""What every prior has in common: a centre, a spread and a standardised density."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from bnnkit.checks import check_choice, check_positive

# add_score(out, deviation, alpha) does out += alpha * ∇ log p, at weights = centre + deviation.
AddScore = Callable[[Tensor, Tensor, float], object]


@dataclass(frozen=True)
class Prior(ABC):
    """The law of z = (w - centre) / std. Subclasses give its density and a way to draw from it.

    Attributes:
        std: Standard deviation of every tensor that the prior is assigned to. None gives
            sqrt(2 / fan_in) for weights, and 1 for biases, embeddings and norm layers.
        gain: Multiplies `std`.
        center: "zero" (but 1 for the scales of norm layers), or "net" for the net's own weights.
    """

    std: float | None = field(default=None, kw_only=True)
    gain: float = field(default=1.0, kw_only=True)
    center: str = field(default="zero", kw_only=True)

    # Whether the density is a product over entries, so that tensors can be joined into one.
    independent: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.std is not None:
            object.__setattr__(self, "std", check_positive("std", self.std))
        object.__setattr__(self, "gain", check_positive("gain", self.gain))
        check_choice("center", self.center, ("zero", "net"))

    @abstractmethod
    def log_prob(self, z: Tensor) -> Tensor:
        """Normalised log density, in terms that sum to that of the whole tensor."""

    @abstractmethod
    def sample(self, like: Tensor) -> Tensor:
        """A draw of z with the shape, dtype and device of `like`, from torch's global generator."""

    def spread(self, default: float) -> float:
        """The std of a tensor whose layer suggests `default`."""
        return self.gain * (default if self.std is None else self.std)

    def for_tensor(self, kernel: tuple[int, ...] | None) -> "Prior":
        """The prior that one tensor gets. `kernel` is its filters' shape, if it has any."""
        return self

    def scorer(self, std: Tensor) -> AddScore:
        """The gradient as an in-place update. Built-in priors replace autograd by a closed form."""
        score = torch.func.grad(lambda deviation: self.log_prob(deviation / std).sum())
        return lambda out, deviation, alpha: out.add_(score(deviation), alpha=alpha)
