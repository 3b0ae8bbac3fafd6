"""Each method as a run of `(bnn, data, epochs, **options)`, short by default."""

import bnnkit as bk
from bnnkit.schedules import Constant

QUIET = {"seed": 0, "progress": False}


def _sgmcmc(bnn, data, epochs=2, **options):
    schedule = Constant(epochs, draws=2, burn_in=0)
    return bk.sgmcmc(bnn, data, chains=2, lr=1e-3, schedule=schedule, **QUIET, **options)


def _svi(make_guide, **shape):
    def fit(bnn, data, epochs=2, **options):
        schedule = Constant(epochs, draws=2, burn_in=0)
        return bk.svi(make_guide(bnn, **shape), data, schedule=schedule, **QUIET, **options)

    return fit


def _train(bnn, data, epochs=2, **options):
    return bk.train(bnn, data, members=2, epochs=epochs, **QUIET, **options)


def _swag(bnn, data, epochs=3, **options):
    return bk.swag(bnn, data, epochs=epochs, rank=2, draws=2, **QUIET, **options)


STEPPING = {
    "sgmcmc": _sgmcmc,
    "mean field": _svi(bk.guides.mean_field),
    "low rank": _svi(bk.guides.low_rank, rank=2),
    "rank 1": _svi(bk.guides.rank1, components=2),
    "train": _train,
    "swag": _swag,
}
