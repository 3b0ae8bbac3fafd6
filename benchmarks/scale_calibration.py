"""Simulation-based calibration (Talts et al., 2018) of the scales that `Auto()` infers.

    python benchmarks/scale_calibration.py [--simulations 100]

Each simulation draws a 3-4-1 net and its scales from the prior, and 20 rows from that net. If the
sampler is exact, the rank of each true scale among its draws is uniform.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import nn

import bnnkit as bk

ROWS, NOISE, CHAINS, BINS = 20, 0.5, 3, 5
SCHEDULE = bk.schedules.Cyclical(10, 300, burn_in=2)  # 24 draws, so 25 ranks


def ranks(seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    bnn = bk.lift(net, bk.priors.Auto(), bk.likelihoods.Gaussian(NOISE))
    true = {name: site.sample() for name, site in bnn.sites.items()}
    weights = {n: site.scaled(true[n], site.log_scale(true)) for n, site in bnn.net_sites.items()}
    x = torch.randn(ROWS, 3)
    y = torch.func.functional_call(net, weights, x) + NOISE * torch.randn(ROWS, 1)
    options = {"schedule": SCHEDULE, "compile": True, "seed": seed, "progress": False}
    samples = bk.sgmcmc(bnn, (x, y), chains=CHAINS, **options)
    below = {n: (samples.weights[n] < true[n]).sum((0, 1)) for n in true if "gain" in n}
    return {f"{n}[{i}]": int(r) for n, rs in below.items() for i, r in enumerate(rs.flatten())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=100)
    warnings.filterwarnings("ignore", "The net fits poorly")  # Some true nets are nearly constant.
    table = pd.DataFrame(map(ranks, range(parser.parse_args().simulations)))
    bins = table * BINS // (CHAINS * SCHEDULE.total_draws + 1)
    for name, column in bins.items():
        counts = np.bincount(column, minlength=BINS)
        print(f"{name:30} {counts}  p = {stats.chisquare(counts).pvalue:.3f}")


if __name__ == "__main__":
    main()
