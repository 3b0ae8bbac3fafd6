"""Priors whose scales are inferred."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from torch import Tensor

from bnnkit.checks import check_choice, check_positive
from bnnkit.priors.base import LatentCorrelation, LatentScales, Prior, Role
from bnnkit.priors.independent import Gaussian, Secant, StudentT

_LOG_HALF_CAUCHY = Secant(math.pi / 2)


class _ScaleMixture(Prior):
    """A prior of fixed scale, times latent scales."""

    @abstractmethod
    def without_scales(self) -> Prior: ...

    def log_prob(self, z: Tensor) -> Tensor:
        return self.without_scales().log_prob(z)

    def sample(self, like: Tensor) -> Tensor:
        return self.without_scales().sample(like)

    def spread(self, default: float) -> float:
        return self.without_scales().spread(default)


@dataclass(frozen=True)
class Hierarchical(_ScaleMixture):
    """`base`, with the std of each tensor multiplied by a gain of its own that is inferred.

    The gain of a tensor is one more site, `"<name>.log_gain"`. `bk.sgmcmc` and the mean-field and
    low-rank guides infer it. Methods that seek a mode would shrink it to zero, so they use `base`.

    Attributes:
        log_gain_std: The log of each tensor's gain has the prior N(0, log_gain_std²).
        per: "input" also gives each input of a layer a half-Cauchy gain, in the site
            `"<name>.log_input_gain"`: automatic relevance determination (Neal, 1996).

    Examples:
        >>> bnn = bk.lift(net, bk.priors.Hierarchical(bk.priors.Gaussian(), per="input"))
    """

    base: Prior
    log_gain_std: float = field(default=0.5, kw_only=True)
    per: str = "tensor"

    # These are the base's own.
    std: float | None = field(init=False, repr=False)
    gain: float = field(init=False, repr=False)
    center: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.base, Mapping):
            raise TypeError(
                "base must be one prior, got a mapping of them. Wrap each: "
                "{key: prior and bk.priors.Hierarchical(prior) for key, prior in rules.items()}."
            )
        if not isinstance(self.base, Prior) or self.base.latent_scales(Role((2, 2), input_axis=1)):
            raise TypeError(
                f"base must be a prior with a fixed scale, such as bk.priors.Gaussian(), "
                f"got {self.base!r}."
            )
        check_choice("per", self.per, ("tensor", "input"))
        object.__setattr__(self, "log_gain_std", check_positive("log_gain_std", self.log_gain_std))
        for name in ("std", "gain", "center", "independent"):
            object.__setattr__(self, name, getattr(self.base, name))

    def for_tensor(self, kernel: tuple[int, ...] | None) -> Prior:
        return replace(self, base=self.base.for_tensor(kernel))

    def latent_scales(self, role: Role) -> LatentScales:
        return _gains(self.log_gain_std, role.per_input if self.per == "input" else ())

    def latent_correlation(self) -> LatentCorrelation | None:
        return self.base.latent_correlation()

    def without_scales(self) -> Prior:
        return self.base.without_scales()


@dataclass(frozen=True, eq=False, repr=False)
class Auto(_ScaleMixture):
    """The recommended prior: heavy-tailed weights, with scales that are inferred from the data.

    Each tensor has a gain, and so has each input of the first layer, if that is dense. Methods
    that seek a mode, such as `bk.train`, keep every gain at 1. See `Prior` for `std`, `gain` and
    `center`, which here say where the inference starts from.

    Examples:
        >>> bnn = bk.lift(net, bk.priors.Auto())
    """

    warns_if_fixed: ClassVar[bool] = False

    def latent_scales(self, role: Role) -> LatentScales:
        return _gains(1.0, role.per_input if role.is_first else ())

    def without_scales(self) -> Prior:
        return StudentT(3.0, std=self.std, gain=self.gain, center=self.center)


@dataclass(frozen=True, eq=False, repr=False)
class Horseshoe(_ScaleMixture):
    """Sparse weights (Carvalho et al., 2010): N(0, (std τ λ)²), with half-Cauchy τ and λ.

    Each matrix has one τ, in the site `"<name>.log_gain"`, and a λ for each weight, in
    `"<name>.log_local_gain"`. Biases and norm layers get the plain Gaussian.

    Examples:
        >>> bnn = bk.lift(net, bk.priors.Horseshoe())
    """

    def latent_scales(self, role: Role) -> LatentScales:
        shapes = {"log_gain": (), "log_local_gain": role.shape} if role.is_matrix else {}
        return {name: (_LOG_HALF_CAUCHY, shape) for name, shape in shapes.items()}

    def without_scales(self) -> Prior:
        return Gaussian(self.std, gain=self.gain, center=self.center)


def _gains(log_gain_std: float, per_input: tuple[int, ...]) -> LatentScales:
    scales: LatentScales = {"log_gain": (Gaussian(log_gain_std), ())}
    if per_input:
        scales["log_input_gain"] = (_LOG_HALF_CAUCHY, per_input)
    return scales
