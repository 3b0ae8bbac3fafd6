"""What a prior supplies: a standardised density, its latent scales and its correlation."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bnnkit.checks import check_choice, check_positive

# add_score(out, deviation, alpha) does out += alpha * ∇ log p, at weights = centre + deviation.
AddScore = Callable[[Tensor, Tensor, float], object]
# {name: (the prior of a log scale, its shape)}
LatentScales = dict[str, tuple["Prior", tuple[int, ...]]]


class Role(NamedTuple):
    """What the kind of a layer says about one of its tensors.

    Attributes:
        input_axis: The axis that runs over the layer's inputs. Biases and norm layers have none.
        is_first: Whether it is the net's first matrix, and dense: it reads the columns of x.
    """

    shape: tuple[int, ...]
    std: float = 1.0
    centre: float = 0.0
    input_axis: int | None = None
    kernel: tuple[int, ...] | None = None
    padding_row: int | None = None
    is_first: bool = False

    @property
    def is_matrix(self) -> bool:
        return self.input_axis is not None

    @property
    def per_input(self) -> tuple[int, ...]:
        """The shape of one value for each input. Empty if there are not several."""
        if self.input_axis is None or self.shape[self.input_axis] == 1:
            return ()
        inputs, *rest = self.shape[self.input_axis :]
        return (inputs, *[1] * len(rest))


class LatentCorrelation(ABC):
    """z is made of independent blocks N(0, K(u)), and the log lengthscale u is inferred.

    Instances that are equal must have the same K, and be hashable.
    """

    @property
    @abstractmethod
    def block(self) -> int:
        """How many consecutive entries are correlated."""

    @property
    @abstractmethod
    def prior(self) -> "Prior":
        """Of u."""

    @abstractmethod
    def matrices(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """K and dK/du, as [*u.shape, block, block]. K must be positive definite for every u."""


@dataclass(frozen=True, eq=False, repr=False)
class Prior(ABC):
    """The law of z = (w - centre) / std. Subclasses give its density and a way to draw from it.

    Attributes:
        std: Standard deviation of every tensor that the prior is assigned to. None gives
            sqrt(2 / fan_in) for weights, and 1 for biases, embeddings and norm layers.
        gain: Multiplies `std`.
        center: "zero" (but 1 for the scales of norm layers), or "net" for the net's own weights.

    Examples:
        >>> class Normal(bk.priors.Prior):
        ...     def log_prob(self, z):
        ...         return torch.distributions.Normal(0.0, 1.0).log_prob(z)
        ...
        ...     def sample(self, like):
        ...         return torch.randn_like(like)
        >>> bnn = bk.lift(net, Normal(gain=2.0))
    """

    std: float | None = field(default=None, kw_only=True)
    gain: float = field(default=1.0, kw_only=True)
    center: str = field(default="zero", kw_only=True)

    # Whether the density is a product over entries, so that tensors can be joined into one.
    independent: ClassVar[bool] = True
    # Whether a method that cannot infer the latent scales warns that it leaves them out.
    warns_if_fixed: ClassVar[bool] = True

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

    def latent_scales(self, role: Role) -> LatentScales:
        """The log scales u that are inferred for a tensor: its std is multiplied by exp(Σ u).

        Each is a site, "<tensor>.<name>", whose shape broadcasts to `role.shape`.
        """
        return {}

    def latent_correlation(self) -> LatentCorrelation | None:
        """The correlation, if it is inferred. Its u is the site "<tensor>.log_lengthscale"."""
        return None

    def without_scales(self) -> "Prior":
        """The prior with all its log scales at zero, a log lengthscale too."""
        return self

    def covariance_root(self) -> np.ndarray | None:
        """Lower-triangular L, if z is made of independent blocks of covariance L L'. None: I."""
        return None

    def scorer(self, std: Tensor) -> AddScore:
        """The gradient as an in-place update. Built-in priors replace autograd by a closed form."""
        score = torch.func.grad(lambda deviation: self.log_prob(deviation / std).sum())
        return lambda out, deviation, alpha: out.add_(score(deviation), alpha=alpha)

    # A dataclass's own versions of these three would miss what a subclass's __init__ has set.
    # Equal priors share one gradient, and a checkpoint knows a prior by its text.

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        own, others = _options(self), _options(other)
        return own.keys() == others.keys() and all(_same(own[k], others[k]) for k in own)

    def __hash__(self) -> int:
        return hash((type(self), self.std, self.gain, self.center))

    def __repr__(self) -> str:
        hidden = {option.name for option in fields(self) if not option.repr}
        shown = [f"{k}={v!r}" for k, v in _options(self).items() if k not in hidden and k[0] != "_"]
        return f"{type(self).__qualname__}({', '.join(shown)})"


def _options(prior: Any) -> dict[str, Any]:
    """The fields, then any other attributes but for cached results."""
    return {option.name: getattr(prior, option.name) for option in fields(prior)} | {
        name: value
        for name, value in vars(prior).items()
        if not isinstance(getattr(type(prior), name, None), cached_property)
    }


def _same(first: Any, second: Any) -> bool:
    """False where it cannot tell, as for lists of tensors."""
    if first is second:
        return True
    try:
        if isinstance(first, Tensor):
            return torch.equal(first, second)
        return bool(np.array_equal(first, second) if type(first) is np.ndarray else first == second)
    except (RuntimeError, TypeError, ValueError):
        return False
