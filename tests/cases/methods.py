"""Every method as a brief, seeded run of `(bnn, data, **options)`."""

import warnings
from functools import partial

import pytest
import torch

import bnnkit as bk
from tests.devices.methods import QUIET, STEPPING


def _mixture(bnn, data, epochs=2, **options):
    guide = bk.guides.rank1(bnn, components=2, objective="mixture")
    schedule = bk.schedules.Cyclical(1, epochs, draws=2)
    return bk.svi(guide, data, chains=2, schedule=schedule, **QUIET, **options)


def _laplace(bnn, data, structure="kron", subset="all", **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The net looks untrained")
        return bk.guides.laplace(bnn, data, structure=structure, subset=subset, **QUIET, **options)


def _collector(bnn, data, **options):
    snapshots, nets = bk.SWAGCollector(bnn), STEPPERS["train"](bnn, data, **options)
    snapshots.add(nets.net(0))
    snapshots.add(nets.net(1))
    return snapshots.posterior(data, draws=2, seed=0, **options)


STEPPERS = {
    name: partial(fit, compile=False)
    for name, fit in (STEPPING | {"rank 1 mixture": _mixture}).items()
}
LAPLACES = {
    "diagonal Laplace": partial(_laplace, structure="diag"),
    "Kronecker Laplace": _laplace,
    "full Laplace": partial(_laplace, structure="full"),
    "last-layer Laplace": partial(_laplace, subset="last_layer", link="probit"),
}
OVER_WEIGHTS = STEPPERS | LAPLACES | {"collector": _collector}
# These need a net with dropout.
METHODS = OVER_WEIGHTS | {
    "dropout": lambda bnn, data, **options: bk.mc_dropout(STEPPERS["train"](bnn, data, **options)),
    "own dropout": lambda bnn, data, batch_size=None: bk.mc_dropout(bnn, data),
}


def only(*names):
    return {name: METHODS[name] for name in names}


def without(methods, *names):
    return {name: fit for name, fit in methods.items() if name not in names}


def each(methods):
    """Runs a test once for each of these methods, as its argument `fit`."""
    return pytest.mark.parametrize("fit", list(methods.values()), ids=list(methods))


def predicted(posterior, x):
    return posterior.predict(x, draws=2, seed=0)


def assert_same(first, second, x, other_x=None):
    """The two posteriors predict the very same, draw by draw."""
    found = predicted(second, x if other_x is None else other_x).draws
    torch.testing.assert_close(found, predicted(first, x).draws, rtol=0, atol=0)
