"""Adam with step sizes that suit each tensor, for runs that were given no lr."""

import torch
from torch import Tensor

from bnnkit.engine.ascent import Adam
from bnnkit.guides.family import Family

BETAS = (0.9, 0.99)  # Gradients fall by orders of magnitude early on, so the memory is short.
RELATIVE_LR = 0.02

_STEPS_PER_MEASURE = 50


class RelativeAdam:
    """A mean's step is lr times the size of its tensor, so that lr has no units.

    The size is the spread of a fresh start or, once that is more, the tensor's root mean square
    about its prior's centre. So weights that must grow a thousandfold get there.
    """

    def __init__(self, position: Tensor, family: Family) -> None:
        self.position = position
        self.count = 0
        self.sizes = torch.ones_like(position)
        self.adam = Adam(torch.zeros_like(position), BETAS)
        self._sites = family.points + family.gaussians
        self._locs, self._loc_sizes = (
            family.latents.views(family.layout.views(buffer)["loc"])
            for buffer in (position, self.sizes)
        )

    def step(self, gradient: Tensor, lr: float) -> None:
        if self.count % _STEPS_PER_MEASURE == 0:
            self._measure()
        self.count += 1
        self.adam.position.zero_()
        self.adam.step(gradient, lr)
        self.position.addcmul_(self.adam.position, self.sizes)

    def _measure(self) -> None:
        for site in self._sites:
            squares = (self._locs[site.name] - site.loc).square_().reshape(-1, site.size)
            size = squares.mean(1).sqrt_().clamp_(min=site.start_std)
            self._loc_sizes[site.name].copy_(size.view(-1, *[1] * len(site.shape)))
