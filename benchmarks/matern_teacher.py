"""Does `Matern(lengthscale=None)` find a planted lengthscale, and does that pay on held-out rows?

    python benchmarks/matern_teacher.py [--teachers 12]

Each teacher is a fresh tanh net with 4 × 2 filters of 9 taps. They are Matérn 3/2 with a
lengthscale of 3, or independent. Students have the teacher's architecture, variances and noise,
and differ only in the filters' correlation. Standard errors are over teachers, paired.
"""

import argparse

import numpy as np
import torch
from sklearn.gaussian_process.kernels import Matern
from torch import nn

import bnnkit as bk
from bnnkit.posterior.arviz_bridge import import_arviz

TAPS, PLANTED, NU, NOISE, ROWS, TEST_ROWS = 9, 3.0, 1.5, 0.2, 80, 2000
PRIORS = {"Gaussian": bk.priors.Gaussian(), "Matern": bk.priors.Matern(NU, lengthscale=None)}
SAMPLING = {
    "sampler": "isokinetic",
    "chains": 12,
    "schedule": bk.schedules.Cyclical(24, 300, burn_in=4),
}


class SmallConv(nn.Conv1d):
    """The same convolution as a product, which is far quicker at this size."""

    def forward(self, x):
        windows = torch.stack([x[..., i : i + TAPS] for i in range(x.shape[-1] - TAPS + 1)], 1)
        return (windows.flatten(2) @ self.weight.flatten(1).T).mT


def net():
    filters = SmallConv(2, 4, TAPS, bias=False)
    return nn.Sequential(filters, nn.Tanh(), nn.Flatten(), nn.Linear(8, 1, bias=False))


@torch.no_grad()
def problem(correlation, seed):
    torch.manual_seed(seed)
    teacher, root = net(), torch.tensor(np.linalg.cholesky(correlation)).float()
    for layer in (teacher[0], teacher[3]):
        nn.init.kaiming_normal_(layer.weight)
    teacher[0].weight.copy_(teacher[0].weight @ root.T)
    x = torch.randn(ROWS + TEST_ROWS, 2, TAPS + 1)
    y = teacher(x) + NOISE * torch.randn(len(x), 1)
    return (x[:ROWS], y[:ROWS]), (x[ROWS:], y[ROWS:])


def trial(correlation, seed):
    """The NLL under each prior, then the lengthscale's 5%, 50% and 95% quantiles and its R̂."""
    train, (x, y) = problem(correlation, seed)
    scores = []
    for prior in PRIORS.values():
        bnn = bk.lift(net(), prior, bk.likelihoods.Gaussian(NOISE))
        samples = bk.sgmcmc(bnn, train, seed=seed, progress=False, **SAMPLING)
        scores.append(bk.evaluate(samples.predict(x), y)["nll"])
    u = samples.weights["0.weight.log_lengthscale"].numpy(force=True)
    return *scores, *np.exp(np.quantile(u, [0.05, 0.5, 0.95])), float(import_arviz().rhat(u))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teachers", type=int, default=12)
    count = parser.parse_args().teachers
    smooth = Matern(PLANTED, nu=NU)(np.arange(TAPS)[:, None])
    for name, correlation in {"Matérn": smooth, "independent": np.eye(TAPS)}.items():
        print(f"{name} taps\n  NLL: Gaussian  Matern   lengthscale: 5%     50%     95%    R̂")
        results = []
        for seed in range(count):
            results.append(trial(correlation, seed))
            print("{:15.3f}{:8.3f}{:18.2f}{:8.2f}{:8.2f}{:6.2f}".format(*results[-1]), flush=True)
        gaussian, matern, low, median, high, rhat = np.transpose(results)
        change = matern - gaussian
        error = change.std(ddof=1) / count**0.5
        print(f"  NLL of Matern less Gaussian: {change.mean():+.3f} ± {error:.3f}")
        print(f"  Matern is better for {(change < 0).sum()} of {count}")
        print(f"  median lengthscale: {np.median(median):.2f}, largest R̂: {rhat.max():.2f}")
        if correlation is smooth:
            covered = ((low < PLANTED) & (high > PLANTED)).sum()
            print(f"  90% intervals that cover {PLANTED:g}: {covered} of {count}")


if __name__ == "__main__":
    main()
