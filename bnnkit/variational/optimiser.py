"""Adam with step sizes that suit each tensor, for runs that were given no lr."""

from dataclasses import InitVar, dataclass, field

import torch
from torch import Tensor

from bnnkit.gradients.ascent import Adam, zero_negligible
from bnnkit.guides.family import Family

BETAS = (0.9, 0.99)  # Gradients fall by orders of magnitude early on, so the memory is short.

_SPREAD_LR = 0.02  # of log σ and V, where the means have the family's own
_STEPS_PER_MEASURE = 50
_EARLY_STEPS = 600


@dataclass
class RelativeAdam:
    """The step of a mean or of V is lr times the size of its tensor, so that lr has no units.

    The size is the spread of a fresh start or, once that is more, the tensor's root mean square
    about its prior's centre. So weights that must grow a thousandfold get there.
    """

    position: Tensor
    family: InitVar[Family]
    count: int = 0
    sizes: Tensor = field(init=False)
    adam: Adam = field(init=False)

    def __post_init__(self, family: Family) -> None:
        position, slower = self.position, _SPREAD_LR / family.training.mean_lr
        self.sizes = torch.full_like(position, slower)
        self.adam = Adam(torch.zeros_like(position), BETAS)
        values, sizes = family.by_latent(position), family.by_latent(self.sizes)
        self._tensors: list[tuple[Tensor, Tensor, Tensor | float, float, float]] = [
            (values["loc", site.name], sizes["loc", site.name], site.loc, site.start_std, 1.0)
            for site in family.points + family.gaussians
        ]
        self._tensors += [
            (values[key], sizes[key], 0.0, _least_size_of_cov_factor(family), slower)
            for key in values
            if key[0] == "cov_factor"
        ]

    def step(self, gradient: Tensor, lr: float) -> None:
        if self.count % _STEPS_PER_MEASURE == 0:
            self._measure()
            if 0 < self.count <= _EARLY_STEPS:
                # On unscaled targets, the memory of the first gradients would freeze the weights.
                self.adam = Adam(self.adam.position, BETAS)
        self.count += 1
        self.adam.position.zero_()
        self.adam.step(gradient, lr)
        self.position.addcmul_(self.adam.position, self.sizes)

    def drop_negligible(self) -> None:
        self.adam.drop_negligible()
        zero_negligible(self.position)

    def _measure(self) -> None:
        for value, size, centre, least, pace in self._tensors:
            squares = (value - centre).square_().reshape(len(value), -1)
            spread = squares.mean(1).sqrt_().clamp_(min=least).mul_(pace)
            size.copy_(spread.view(-1, *[1] * (value.ndim - 1)))


def _least_size_of_cov_factor(family: Family) -> float:
    """The jitter of each entry of V adds variance, so many entries must move slowly."""
    return min(1.0, max(0.1, 20 / (family.size * family.rank) ** 0.5))
