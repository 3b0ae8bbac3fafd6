"""The sampler's own step size beside a grid of step sizes, by test NLL.

    BNNKIT_DATA=... python benchmarks/tuning.py [--problems wine concrete]

The grid shares the tuned run's schedule, and lets the masses adapt.
"""

import argparse
import math

import torch
from torch import nn

import bnnkit as bk
from bnnkit.schedules import Cyclical

FACTORS = (1 / 16, 1 / 4, 4, 16)


def digits_dense():
    bnn = bk.lift(bk.nets.fcnn(64, depth=2), bk.priors.Gaussian(gain=3))
    return bnn, bk.datasets.digits(), {}


def digits_conv():
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)
    options = {"chains": 2, "schedule": Cyclical(8, 40, burn_in=2)}
    return bk.lift(nn.Sequential(*layers)), bk.datasets.digits(), options


def wine(seed=0):
    return (
        bk.lift(bk.nets.fcnn(13, 3, width=20, activation="tanh")),
        bk.datasets.wine(seed=seed),
        {},
    )


def concrete():
    data = bk.datasets.uci("concrete")
    likelihood = bk.likelihoods.Gaussian(standardize=data.train[1])
    return bk.lift(bk.nets.fcnn(8, 1, width=50, depth=2), likelihood=likelihood), data, {}


def mnist():
    (x, y), test = bk.datasets.mnist()
    options = {"chains": 2, "schedule": Cyclical(8, 13, burn_in=2)}
    return bk.lift(bk.nets.fcnn(), bk.priors.Laplace()), ((x[:10_000], y[:10_000]), test), options


PROBLEMS = {f.__name__: f for f in (digits_dense, digits_conv, wine, concrete, mnist)}


def score(bnn, data, **options):
    train, (x, y) = data
    try:
        samples = bk.sgmcmc(bnn, train, seed=0, progress=False, **options)
    except bk.DivergenceError:
        return {"nll": math.inf}
    return bk.evaluate(samples.predict(x), y) | {"lr": samples.settings["lr"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="*", choices=list(PROBLEMS), default=list(PROBLEMS))
    names = parser.parse_args().problems
    torch.set_num_threads(1)
    for name in names:
        bnn, data, options = PROBLEMS[name]()
        tuned = score(bnn, data, **options)
        grid = [score(bnn, data, lr=factor * tuned["lr"], **options)["nll"] for factor in FACTORS]
        cells = ", ".join(f"×{f:g}: {nll:.3f}" for f, nll in zip(FACTORS, grid, strict=True))
        print(f"{name}: lr {tuned['lr']:.2g}, NLL {tuned['nll']:.3f}; {cells}", flush=True)
    if "wine" in names:
        splits = [score(*wine(seed)[:2]) for seed in range(5)]
        means = {key: round(sum(s[key] for s in splits) / 5, 4) for key in ("nll", "ece")}
        print(f"wine, mean of five splits: {means}")


if __name__ == "__main__":
    main()
