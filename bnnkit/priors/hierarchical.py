"""A prior whose scale is learnt."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from bnnkit.checks import check_positive
from bnnkit.priors.base import LatentScales, Prior, Role
from bnnkit.priors.independent import Gaussian


@dataclass(frozen=True)
class Hierarchical(Prior):
    """`base`, with the std of each tensor multiplied by a gain of its own that is inferred.

    The gain of a tensor is one more site, `"<name>.log_gain"`. `bk.sgmcmc` and the mean-field and
    low-rank guides infer it. Methods that seek a mode would shrink it to zero, so they use `base`.

    Attributes:
        log_gain_std: The log of each gain has the prior N(0, log_gain_std²).

    Examples:
        >>> bnn = bk.lift(net, bk.priors.Hierarchical(bk.priors.Gaussian()))
    """

    base: Prior
    log_gain_std: float = field(default=0.5, kw_only=True)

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
        if not isinstance(self.base, Prior) or self.base.latent_scales(Role((1, 1))):
            raise TypeError(
                f"base must be a prior with a fixed scale, such as bk.priors.Gaussian(), "
                f"got {self.base!r}."
            )
        object.__setattr__(self, "log_gain_std", check_positive("log_gain_std", self.log_gain_std))
        for name in ("std", "gain", "center", "independent"):
            object.__setattr__(self, name, getattr(self.base, name))

    def log_prob(self, z: Tensor) -> Tensor:
        return self.base.log_prob(z)

    def sample(self, like: Tensor) -> Tensor:
        return self.base.sample(like)

    def spread(self, default: float) -> float:
        return self.base.spread(default)

    def for_tensor(self, kernel: tuple[int, ...] | None) -> Prior:
        return replace(self, base=self.base.for_tensor(kernel))

    def latent_scales(self, role: Role) -> LatentScales:
        return {"log_gain": (Gaussian(self.log_gain_std), ())}

    def without_scales(self) -> Prior:
        return self.base
