"""Bayesian optimisation of Branin, whose minimum is 0.398, by qLogEI on a sampled net.

OMP_NUM_THREADS=1 python benchmarks/branin.py [SEED ...]

A run stops once it is below 0.6, or after 40 evaluations.
"""

import sys
import time

import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin

import bnnkit as bk

GOAL, FIRST, MOST = 0.6, 8, 40
NOISE, SCHEDULE = 0.01, bk.schedules.Cyclical(24, 800)  # The noise is in sds of y.
BOX = torch.tensor([[-1.0, -1.0], [1.0, 1.0]], dtype=torch.float64)


def branin(x):
    low, high = Branin().bounds
    return Branin()(low + (high - low) * (x + 1) / 2)


def minimise(seed):
    torch.manual_seed(seed)
    x = 2 * torch.quasirandom.SobolEngine(2, scramble=True).draw(FIRST).double() - 1
    y = branin(x)
    while len(x) < MOST and y.min() >= GOAL:
        net = bk.nets.fcnn(2, 1, width=20, activation="tanh")
        likelihood = bk.likelihoods.Gaussian(NOISE * y.std().item(), standardize=-y)
        bnn = bk.lift(net, bk.priors.Auto(), likelihood)
        samples = bk.sgmcmc(bnn, (x, -y), schedule=SCHEDULE, progress=False)
        score = qLogExpectedImprovement(bk.botorch_model(samples), best_f=(-y).max())
        new, _ = optimize_acqf(score, BOX, q=1, num_restarts=5, raw_samples=256)
        x, y = torch.cat([x, new]), torch.cat([y, branin(new)])
    return y


def main():
    for seed in map(int, sys.argv[1:] or range(5)):
        start = time.process_time()
        y = minimise(seed)
        seconds = time.process_time() - start
        print(f"seed {seed}: {y.min():.3f} after {len(y)} evaluations, {seconds:.0f} CPU s")


if __name__ == "__main__":
    main()
