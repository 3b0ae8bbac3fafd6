"""Every method with its defaults, as `fit(bnn, data, seed)`, and the tools of all studies."""

import sys
from pathlib import Path

import bnnkit as bk

sys.path.append(str(Path(__file__).parents[1] / "priors"))
import common

__all__ = ["METHODS", "common"]


def _variational(build):
    return lambda bnn, data, seed: bk.svi(build(bnn), data, seed=seed)


def _laplace(bnn, data, seed):
    return bk.guides.laplace(bnn, data, at=bk.train(bnn, data, seed=seed), seed=seed)


METHODS = {
    "one net": lambda bnn, data, seed: bk.train(bnn, data, seed=seed),
    "MC dropout": lambda bnn, data, seed: bk.mc_dropout(bk.train(bnn, data, seed=seed)),
    "ensemble of 5": lambda bnn, data, seed: bk.train(bnn, data, members=5, seed=seed),
    "SWAG": lambda bnn, data, seed: bk.swag(bnn, data, seed=seed),
    "Laplace": _laplace,
    "mean-field": _variational(bk.guides.mean_field),
    "low-rank": _variational(bk.guides.low_rank),
    "rank-1": _variational(bk.guides.rank1),
    "SG-MCMC": lambda bnn, data, seed: bk.sgmcmc(bnn, data, seed=seed),
}
