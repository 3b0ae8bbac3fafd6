"""Makes the examples quick: short default runs, and small stand-ins for the real data sets."""

import functools

import torch
import torch.nn.functional as F

import bnnkit as bk

SHORT_DEFAULTS = {
    "bnnkit.mcmc.defaults._FEWEST_STEPS": 3,
    "bnnkit.mcmc.defaults._MOST_STEPS": 3,
    "bnnkit.mcmc.defaults._FEWEST_EPOCHS": 1,
    "bnnkit.mcmc.rounds._USED": 0.01,  # the share of max_time
    "bnnkit.mcmc.samplers.langevin._WINDOWS": (5, 5, 10, 10),
    "bnnkit.mcmc.samplers.isokinetic._WINDOWS": (5, 5, 10, 10),
    "bnnkit.estimators.recipe._MOST_STEPS": 44,
    "bnnkit.estimators.recipe._SHORTEST_CYCLE": 3,
    "bnnkit.variational.fitting._STEPS_PER_CYCLE": 6,
    "bnnkit.baselines.training._FEWEST_STEPS": 60,
    "bnnkit.diagnostics.mixing.MOST_ROWS": 10,
    "bnnkit.diagnostics.mixing.MOST_PROBES": 20,
    "bnnkit.nets.cnn": functools.partial(bk.nets.cnn, channels=2),
    "loky.cpu_count": lambda: 1,  # Other processes would not see these patches.
}
_digits = bk.datasets.digits


def few_digits(*args, **options):
    return bk.datasets.Split(*((x[:120], y[:120]) for x, y in _digits()))


def _images(channels, side):
    def load(*args, **options):
        return bk.datasets.Split(
            *((F.interpolate(x, side).repeat(1, channels, 1, 1), y) for x, y in few_digits())
        )

    return load


def _table(columns, targets):
    def load(*args, **options):
        x = torch.randn(2, 150, columns, generator=torch.Generator().manual_seed(0))
        return bk.datasets.Split(*((part, targets(part)) for part in x))

    return load


STAND_INS = {
    "digits": few_digits,
    "mnist": _images(1, 28),
    "fashion_mnist": _images(1, 28),
    "cifar10": _images(3, 32),
    "wine": _table(13, lambda x: x[:, :3].argmax(1)),
    "uci": _table(6, lambda x: x.sum(1)),
}


def shrink(patch):
    """`patch` is a `pytest.MonkeyPatch`."""
    for name, value in SHORT_DEFAULTS.items():
        patch.setattr(name, value)
    for name, load in STAND_INS.items():
        patch.setattr(bk.datasets, name, load)
