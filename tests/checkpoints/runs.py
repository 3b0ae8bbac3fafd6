"""Tiny runs of every method, and what it means for two of them to be the same."""

import random

import numpy as np
import torch
from torch import nn

import bnnkit as bk

Cyclical, Constant = bk.schedules.Cyclical, bk.schedules.Constant


def data(rows=30):
    x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(1))
    return x, (x[:, 0] > 0).long()


def model(*middle, width=4, **options):
    with torch.random.fork_rng():
        torch.manual_seed(2)
        net = nn.Sequential(nn.Linear(3, width), *(middle or [nn.Tanh()]), nn.Linear(width, 2))
    return bk.lift(net, **options)


def jitter(x, generator):
    """Draws from every generator that a user's function might."""
    noise = torch.randn(x.shape, generator=generator) + torch.randn(x.shape)
    return x + 0.1 * (noise + random.gauss() + np.random.randn())


_SHARED = {"batch_size": 10, "seed": 0, "compile": False, "progress": False}


def sample(bnn=None, rows=None, **options):
    options = _SHARED | {"chains": 2, "schedule": Cyclical(3, 3, burn_in=1), "lr": 0.01} | options
    return bk.sgmcmc(bnn or model(), rows or data(), **options)


def fit(bnn=None, guide=bk.guides.mean_field, **options):
    options = _SHARED | {"chains": 2, "schedule": Cyclical(3, 3, draws=2, burn_in=1)} | options
    return bk.svi(guide(bnn or model()), data(), **options)


def train(bnn=None, **options):
    return bk.train(bnn or model(), data(), **_SHARED | {"members": 2, "epochs": 7} | options)


def swag(bnn=None, **options):
    options = _SHARED | {"epochs": 8, "rank": 2, "draws": 2} | options
    return bk.swag(bnn or model(), data(), **options)


def assert_same(found, expected):
    """Bit for bit, in all that `save` would write."""
    torch.testing.assert_close(found._state()[0], expected._state()[0], rtol=0, atol=0)
    assert found.settings == expected.settings, (found.settings, expected.settings)


class Counter:
    """An augmentation that counts the batches, and calls `action` from number `at` on."""

    __name__ = "counter"

    def __init__(self, at=None, action=None):
        self.count, self._at, self._action = 0, at, action

    def __call__(self, x, generator):
        self.count += 1
        return self._action(x) if self._at and self.count >= self._at else x


def ctrl_c(_):
    raise KeyboardInterrupt
