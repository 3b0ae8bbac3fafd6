"""How much faster `bk.sweep` is on two worker processes than in one. It takes about four minutes.

python benchmarks/sweep_workers.py
"""

import argparse
import time
from functools import partial

import pandas as pd

import bnnkit as bk


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=8, help="each has four cells")
    parser.add_argument("--cycles", type=int, default=24)
    parser.add_argument("--epochs", type=int, default=40, help="per cycle")
    options = parser.parse_args()
    train, test = bk.datasets.digits()
    schedule = bk.schedules.Cyclical(options.cycles, options.epochs)
    sweep = partial(
        bk.sweep,
        bk.nets.fcnn(64, 10, depth=2),
        train,
        test,
        priors={"Gaussian": bk.priors.Gaussian(gain=3), "Laplace": bk.priors.Laplace(gain=3)},
        grid={"temperature": [0.1, 1.0]},
        repeats=options.repeats,
        method=partial(bk.sgmcmc, chains=2, schedule=schedule, device="cpu"),
        baseline=False,
        progress=False,
    )
    walls, tables = {}, {}
    for workers in (1, 2):
        start = time.perf_counter()
        tables[workers] = table = sweep(workers=workers).table
        walls[workers], in_cells = time.perf_counter() - start, table.pop("seconds").sum()
        print(f"workers={workers}: {walls[workers]:.1f} s, {in_cells / len(table):.1f} s a cell")
    pd.testing.assert_frame_equal(tables[1], tables[2], check_exact=True)
    print(f"Two workers are {walls[1] / walls[2]:.2f} times as fast, with their start included.")
    print("The tables are equal.")


if __name__ == "__main__":
    main()
