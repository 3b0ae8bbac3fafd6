"""The sampler with no settings on badly conditioned regressions, beside their exact posteriors.

    python -m benchmarks.linear [NAME ...] [--seed 0]

Errors are in Monte-Carlo standard errors, and are the worst over all coefficients and all principal
directions of the posterior. Among 50 of them, 3 is usual.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd

import bnnkit as bk
from bnnkit.diagnostics.mixing import arviz_statistic
from tests.mcmc.regressions import Regression, coefficients_of, columns


def problems(seed: int) -> dict[str, Regression]:
    def simulated(x: np.ndarray, family: str = "Gaussian", **options: object) -> Regression:
        return Regression.simulated(x, family, seed, **options)

    sizes = np.geomspace(1e-2, 1e3, 24)
    collinear = columns(5000, 24, 1e12, seed)
    raw = columns(5000, 24, 1e2, seed, sizes, 3 * sizes)
    years = np.arange(3952, 4014, dtype=np.float32)[:, None]
    height, sex = columns(1200, 2, 1, seed, [4, 1], [67, 0]).T
    interacting = np.column_stack([height, sex > 0, height * (sex > 0)])
    few = columns(100, 10, 1e3, seed, np.geomspace(0.1, 100, 10), 1.0)
    return {
        "collinear": simulated(collinear, std=100.0),
        "unscaled": simulated(raw, std=100.0, offset=50.0),
        "years": simulated(years, std=100.0, offset=9.0),
        "earnings": simulated(interacting, std=1e6, noise=2e4, offset=2e4),
        "little noise": simulated(few, std=10.0, noise=1e-3, offset=1.0),
        "wide": simulated(columns(30, 60, 1e2, seed)),
        "logistic, collinear": simulated(collinear, "Bernoulli", std=100.0),
        "logistic, unscaled": simulated(raw, "Bernoulli", std=100.0),
        "logistic, rare": simulated(few[:, :3], "Bernoulli", std=10.0, offset=-3.0),
        "Poisson, unscaled": simulated(raw, "Poisson", std=100.0, offset=3.0),
        "Student-t": simulated(collinear, prior="StudentT"),
        "Laplace": simulated(few, prior="Laplace", active=3),
        "Horseshoe": simulated(few, prior="Horseshoe", active=3),
        "Auto": simulated(few, prior="Auto", active=3),
        "Auto, unscaled": simulated(raw, prior="Auto", active=8, offset=50.0),
    }


def compare(problem: Regression, seed: int) -> dict:
    began = time.process_time()
    samples = bk.sgmcmc(problem.bnn(), problem.data, seed=seed, progress=False)
    seconds, report = time.process_time() - began, bk.diagnose(samples, problem.data)
    exact, draws = problem.reference(2), coefficients_of(samples).numpy()
    exact, draws = ((each - exact.mean(0)) / exact.std(0) for each in (exact, draws))
    directions = np.linalg.svd(exact, full_matrices=False)[2].T
    exact, draws = (np.concatenate([each, each @ directions], -1) for each in (exact, draws))
    found = {"condition": np.linalg.cond(problem.design) ** 2, "verdict": report.verdict}
    # Sparse priors have heavy tails, so the width is the mean distance from the mean.
    for name, function in {"mean": np.positive, "width": np.abs}.items():
        ours, theirs = function(draws), function(exact)
        ess = np.minimum(arviz_statistic("ess", ours, method="mean"), ours[..., 0].size)
        error = theirs.std(0) * np.sqrt(1 / ess + 1 / 4000)
        found[f"{name} error"] = np.abs((ours.mean((0, 1)) - theirs.mean(0)) / error).max()
    return found | {"least ESS": arviz_statistic("ess", draws).min(), "CPU seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The inputs are not scaled")
    every = problems(options.seed)
    rows = {name: compare(every[name], options.seed) for name in options.names or every}
    print(pd.DataFrame.from_dict(rows, orient="index").to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
