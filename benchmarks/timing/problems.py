"""What every contender is given: one net, one prior, one data set and one setting of the step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

import bnnkit as bk
from bnnkit import datasets

BATCH = 128
DF = 3.0
MOMENTUM = 0.98  # what bk.sgmcmc chooses for its default schedule

Weights = dict[str, Tensor]
Pair = tuple[Tensor, Tensor]

# The net, the shape of one row, and the number of classes.
NETS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int]] = {
    "small": (lambda: bk.nets.fcnn(12, 3, width=20, activation="tanh"), (12,), 3),
    "fcnn": (bk.nets.fcnn, (784,), 10),
    "cnn": (bk.nets.cnn, (1, 28, 28), 10),
    "resnet20": (bk.nets.resnet20, (3, 32, 32), 10),
    "digits": (lambda: bk.nets.fcnn(64, 10, depth=2), (64,), 10),
}


@dataclass(frozen=True)
class Problem:
    """The net and the data are built on first use, in the process of the contender."""

    name: str
    chains: int = 4
    per_epoch: int = 40
    lr: float = 1e-4
    prior_std: float | None = None
    device: str = "cpu"

    @property
    def rows(self) -> int:
        return self.per_epoch * BATCH

    @property
    def step_size(self) -> float:
        return math.sqrt(self.lr / self.rows)

    @property
    def friction(self) -> float:
        return (1 - MOMENTUM) / self.step_size

    @cached_property
    def net(self) -> nn.Module:
        torch.manual_seed(0)
        return NETS[self.name][0]().to(self.device)

    @cached_property
    def bnn(self) -> bk.BNN:
        prior = bk.priors.StudentT(df=DF, std=self.prior_std)
        return bk.lift(self.net, prior, bk.likelihoods.Categorical())

    @cached_property
    def data(self) -> Pair:
        """Random but for the digits: the time of a step does not depend on the values."""
        if self.name == "digits":
            x, y = (part[: self.rows] for part in datasets.digits().train)
            x = x.flatten(1)
        else:
            _, shape, classes = NETS[self.name]
            generator = torch.Generator().manual_seed(0)
            x = torch.randn(self.rows, *shape, generator=generator)
            y = torch.randint(classes, (self.rows,), generator=generator)
        return x.to(self.device), y.to(self.device)

    @cached_property
    def prior(self) -> dict[str, tuple[float, float]]:
        """The centre and the scale of each tensor's Student-t prior."""
        return {
            name: (float(site.loc.mean()), site.std * math.sqrt((DF - 2) / DF))
            for name, site in self.bnn.sites.items()
        }

    def start(self) -> Weights:
        return {name: p.detach().clone() for name, p in self.net.named_parameters()}

    def batches(self) -> Iterator[Pair]:
        """One chain's batches, in a new order each epoch."""
        x, y = self.data
        while True:
            for rows in torch.randperm(self.rows, device=self.device).split(BATCH):
                yield x.index_select(0, rows), y.index_select(0, rows)
