"""How often a sweep claims a winner, over fresh data sets. It takes about five minutes.

python -m benchmarks.sweep_claims

The fits are linear models in NumPy. Most go straight to the study's rules. The last lines go
through `bk.sweep` itself, with one repeat of four chains of exact draws.
"""

import math
import warnings
from dataclasses import replace

import numpy as np
import torch
from torch import nn

import bnnkit as bk
from tests.lab import exact
from tests.lab.exact import PLANTED, TOO_NARROW, TOO_WIDE, Logistic, Problem, RareErrors

TRIALS, SWEEPS = 1000, 50
EQUAL = {
    "sensible priors": Problem(),
    "far too narrow": TOO_NARROW,
    "far too wide": TOO_WIDE,
    "four priors": replace(TOO_NARROW, priors=4),
    "one repeat, 4 stuck chains": Problem(weight=0, train=1000, repeats=1, chains=4),
    "logistic regression": Logistic(weight=0.5, narrow=0.3, wide=1.5),
}
BETTER = {f"{rows} training rows": replace(PLANTED, train=rows) for rows in (100, 250, 600)}
LIMITS = {
    "far too wide, 40 weights on 100 rows, 2,000 test rows": replace(
        TOO_WIDE, inputs=40, test=2000
    ),
    "a tie that rests on 2 errors in 100 test rows": RareErrors(share=0.02),
    "the same with 8 errors in 400": RareErrors(share=0.02, test=400),
}
SPLITS = {
    "100 test rows": {"test": 100},
    "2,000 test rows": {"test": 2000},
    "5 folds": {"folds": 5},
}


def show(name: str, rate: float, trials: int, rest: str = "") -> None:
    print(f"  {name}: {rate:.1%} ± {math.sqrt(rate * (1 - rate) / trials):.1%}{rest}", flush=True)


def swept(problem: Problem, random: np.random.Generator) -> bk.Study:
    """The priors differ between blocks of one tensor, so the method picks one by its number."""

    def draws(bnn: bk.BNN, train: tuple[np.ndarray, np.ndarray], seed: int) -> bk.Samples:
        sd = problem.sds()[round(bnn.sites["weight"].std) - 1]
        mean, covariance = exact.posterior(*train, sd)
        weights = np.random.default_rng(seed).multivariate_normal(mean, covariance, (4, 10, 1))
        return bk.Samples(bnn, {"weight": torch.from_numpy(weights)})

    x, y = problem.rows(random)
    return bk.sweep(
        nn.Linear(problem.inputs, 1, bias=False),
        (x[: problem.train], y[: problem.train]),
        None if problem.folds else (x[problem.train :], y[problem.train :]),
        priors={"A": bk.priors.Gaussian(1.0), "B": bk.priors.Gaussian(2.0)},
        folds=problem.folds,
        repeats=1,
        method=draws,
        likelihood=bk.likelihoods.Gaussian(1.0),
        baseline=False,
        seed=int(random.integers(2**30)),
        workers=1,
        progress=False,
    )


def main() -> None:
    print(f"Equally good priors: any difference is decided, in {TRIALS:,} data sets")
    for name, problem in EQUAL.items():
        for split, options in SPLITS.items():
            rate, _, given_train = exact.claim_rates(replace(problem, **options), TRIALS)
            rest = "" if "folds" in options else f" (given the training rows: {given_train:.0%})"
            show(f"{name}, {split}", rate, TRIALS, rest)
    print(f"A planted better prior is named, in {TRIALS // 4} data sets")
    for name, problem in BETTER.items():
        for split, folds in ((f"{problem.test} test rows", None), ("5 folds", 5)):
            rate = exact.claim_rates(replace(problem, folds=folds), TRIALS // 4)[1]
            show(f"{name}, {split}", rate, TRIALS // 4)
    print(f"Equally good priors, at the limits of the rule, in {TRIALS:,} data sets")
    for name, limit in LIMITS.items():
        show(name, exact.claim_rates(limit, TRIALS)[0], TRIALS)
    print(f"Through bk.sweep: a best prior is named, in {SWEEPS} data sets")
    random = np.random.default_rng(0)
    warnings.simplefilter("ignore", UserWarning)
    for name, problem in {"equal": TOO_NARROW, "planted": PLANTED}.items():
        for split, folds in (("test rows", None), ("3 folds", 3)):
            claim = "Best prior: A" if problem.planted else "Best prior"
            studies = (swept(replace(problem, folds=folds), random) for _ in range(SWEEPS))
            named = sum(study.findings[0].startswith(claim) for study in studies)
            show(f"{name}, {split}", named / SWEEPS, SWEEPS)


if __name__ == "__main__":
    main()
