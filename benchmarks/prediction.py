"""Prediction beside a plain loop over the draws, and how its time and memory grow.

OMP_NUM_THREADS=1 python benchmarks/prediction.py
"""

import resource
import time

import torch
from torch import nn

import bnnkit as bk

NET = nn.Sequential(nn.Linear(12, 20), nn.ReLU(), nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, 3))


def case(draws, rows):
    bnn = bk.lift(NET)
    weights = {name: site.sample((4, draws // 4)) for name, site in bnn.sites.items()}
    return bk.Samples(bnn, weights), torch.randn(rows, 12)


def plain_loop(samples, x):
    """Only the mean probabilities, without the entropies that `predict` also gives."""
    weights, total = samples.to_pyro(), 0
    for draw in range(samples.default_draws):
        own = {name: values[draw] for name, values in weights.items()}
        total += torch.func.functional_call(NET, own, x).softmax(-1)
    return total / samples.default_draws


def seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.


def main():
    torch.manual_seed(0)
    print("draws   rows  predict s  plain loop s")
    for draws, rows in [(400, 200), (4000, 200), (400, 2000)]:
        arguments = case(draws, rows)
        runs = [
            [seconds(f, *arguments) for f in (bk.Samples.predict, plain_loop)] for _ in range(3)
        ]
        ours, plain = torch.tensor(runs).median(0).values
        print(f"{draws:5} {rows:6} {ours:10.3f} {plain:13.3f}")

    for rows in (20, 20_000):  # The first loads the libraries.
        samples, x = case(400, rows)
        before = peak_megabytes()
        bk.diagnose(samples, (x, torch.arange(rows) % 3))
    growth, outputs = peak_megabytes() - before, 400 * rows * 3 * 4 / 2**20
    print(f"diagnose: peak memory up by {growth:.0f} MiB, for {outputs:.0f} MiB of outputs")


if __name__ == "__main__":
    main()
