"""Problems so small that a cell takes a few hundredths of a second."""

from functools import partial

import torch
from torch import nn

import bnnkit as bk

PRIORS = {"Gaussian": bk.priors.Gaussian(), "Laplace": bk.priors.Laplace()}
SAMPLER = partial(bk.sgmcmc, chains=2, schedule=bk.schedules.Cyclical(2, 3), lr=0.01, compile=False)
BASELINE = {"epochs": 3, "compile": False}


class Net(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.hidden, self.head = nn.Linear(3, 4), nn.Linear(4, outputs)

    def forward(self, x):
        return self.head(self.hidden(x).tanh())


def make_net(seed=0, outputs=2):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return Net(outputs)


def make_rows(count, seed):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] > x[:, 1]).long()


TRAIN, TEST = make_rows(32, 0), make_rows(6, 1)


def prior_draws(bnn, train, seed, temperature=1.0):
    """The cheapest method. It draws from torch's global state, as a user's function may."""
    sites = bnn.sites.items()
    return bk.Samples(bnn, {n: temperature * s.std * torch.randn(1, 2, *s.shape) for n, s in sites})


def sweep(net=None, train=TRAIN, test=TEST, **options):
    defaults = {"priors": PRIORS, "repeats": 1, "method": prior_draws, "baseline": False}
    defaults |= {"progress": False} | ({} if "executor" in options else {"workers": 1})
    return bk.sweep(net or make_net(), train, test, **defaults | options)


def results(study):
    return study.table.drop(columns="seconds")


def stored(folder):
    return {path.name: path.read_bytes() for path in (folder / "cells").glob("*.json")}
