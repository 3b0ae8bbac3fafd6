"""`until`, `max_time` and the Monte-Carlo error, on real and on planted problems.

    BNNKIT_DATA=... python benchmarks/convergence.py concrete --cases 0 1 2

A case is a split, a seed, or a place in PRIORS or BUDGETS. Each is stored as it ends, and a rerun
skips it.
"""

import argparse
import json
import math
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from torch import nn

import bnnkit as bk
from bnnkit.mcmc.samplers.base import Block, Sampler

PRIORS = (  # Fixed scales have the gain that the command gives them on the digits.
    bk.priors.Gaussian(gain=3.0),
    bk.priors.Laplace(gain=3.0),
    bk.priors.StudentT(gain=3.0),
    bk.priors.Hierarchical(bk.priors.Gaussian()),
    bk.priors.Horseshoe(),
    bk.priors.Auto(),
)
BUDGETS = [(name, seconds) for seconds in (1, 4, 12) for name in ("yacht", "digits", "cnn")]
FEATURES = 10


def problem(name: str, case: int = 0) -> tuple[bk.BNN, tuple, tuple]:
    if name in ("digits", "cnn", "mnist"):
        train, test = bk.datasets.mnist() if name == "mnist" else bk.datasets.digits()
        net = bk.nets.fcnn(784, 10) if name == "mnist" else bk.nets.fcnn(64, 10, depth=2)
        net = bk.nets.cnn((1, 8, 8), 10) if name == "cnn" else net
        return bk.lift(net, PRIORS[case]), train, test
    train, test = bk.datasets.uci(name, split=case)
    net = bk.nets.fcnn(train[0].shape[1], 1, width=50, depth=2)
    return bk.lift(net, likelihood=bk.likelihoods.Gaussian(standardize=train[1])), train, test


def until(name: str, case: int, max_time: float | None) -> dict:
    bnn, train, test = problem(name, case)
    began = time.process_time()
    samples = bk.sgmcmc(bnn, train, until="converged", max_time=max_time, seed=case, progress=False)
    seconds, report = time.process_time() - began, bk.diagnose(samples, test)
    found = {key: samples.settings[key] for key in ("stopped", "rounds", "schedule")}
    found |= {"on test rows": report.verdict, "r_hat": report.diagnostics.mixing.typical_rhat}
    return found | {"nll": report.metrics["nll"], "cpu_seconds": seconds}


def budget(case: int, _: float | None) -> dict:
    name, seconds = BUDGETS[case]
    bnn, train, test = problem(name)
    began = time.monotonic()
    samples = bk.sgmcmc(bnn, train, max_time=seconds, seed=0, progress=False)
    found = {"problem": name, "max_time": seconds, "took": time.monotonic() - began}
    nll = bk.evaluate(samples.predict(test[0]), test[1])["nll"]
    return found | {"schedule": samples.settings["schedule"], "nll": nll}


def slow(case: int, _: float | None) -> dict:
    """An exact sampler of a linear regression, started far off, with one slow direction or ten."""
    generator = torch.Generator().manual_seed(case)
    x, noise = torch.randn(40, FEATURES + 1, generator=generator).split(FEATURES, 1)
    y = x.sum(1) + noise[:, 0]
    covariance = (x.T @ x + torch.eye(FEATURES)).inverse()
    mean, root = covariance @ x.T @ y, torch.linalg.cholesky(covariance)
    times = torch.ones(FEATURES)  # in steps, of which a first cycle has 50
    times[: FEATURES if case % 2 else 1] = 50 * 2 ** (case // 2 % 10 / 2)

    @dataclass
    class Nothing:
        pass

    class Autoregressive(Sampler):
        state = Nothing()

        def advance(self, block: Block) -> torch.Tensor:
            position, kept = self.target.position, (-len(block.steps) / times).exp()
            z = torch.linalg.solve_triangular(root.T, position - mean, upper=True, left=False)
            z = kept * z + (1 - kept**2).sqrt() * self.target.run.randn(*z.shape)
            position.copy_(mean + z @ root.T)
            return self.target.evaluate().log_likelihood.expand(len(block.steps), -1)

    net = nn.Linear(FEATURES, 1, bias=False)
    bnn = bk.lift(net, bk.priors.Gaussian(1.0), bk.likelihoods.Gaussian(1.0))
    options = {"schedule": bk.schedules.Cyclical(24, 50), "sampler": Autoregressive}
    samples = bk.sgmcmc(bnn, (x, y), until="converged", seed=case, progress=False, **options)
    draws = samples.weights["weight"].reshape(-1, FEATURES) - mean
    z = torch.linalg.solve_triangular(root.T, draws, upper=True, left=False)
    bias, spread = float(z.mean(0).abs().max()), float(z.std(0).log().abs().max())
    is_wrong = bias > 0.5 or spread > math.log(1.5)
    found = {key: samples.settings[key] for key in ("stopped", "rounds")}
    is_false = is_wrong and found["stopped"] == "converged"
    return found | {"bias": bias, "log_spread": spread, "false": is_false}


def rerun(name: str, case: int, _: float | None) -> dict:
    """One of 20 seeds. Short cycles keep yacht affordable, and leave its chains apart."""
    bnn, train, test = problem("yacht")
    schedule = bk.schedules.Cyclical(24, 2000)
    if name == "linear":
        bnn, schedule = bk.lift(nn.Linear(6, 1), likelihood=bnn.likelihood), None
    samples = bk.sgmcmc(bnn, train, schedule=schedule, seed=case, progress=False)
    report, prediction = bk.diagnose(samples, test), samples.predict(test[0])
    rows = {"mean": prediction.mean.flatten().tolist(), "sd": prediction.std.flatten().tolist()}
    errors = {f"{key} error": value for key, value in report.monte_carlo_error.items()}
    return {"verdict": report.verdict} | report.metrics | errors | rows


def compare_with_reruns(table: pd.DataFrame) -> pd.DataFrame:
    means, sds = (torch.tensor(table.pop(key).tolist()) for key in ("mean", "sd"))
    spread = table[["rmse", "nll", "coverage", "crps"]].std()
    spread["prediction"] = float((means.var(0) / sds.square().mean(0)).mean().sqrt())
    ratios = table[[f"{key} error" for key in spread.index]] / spread.to_numpy()
    summary = {"rms reported / spread": (ratios**2).mean() ** 0.5, "median": ratios.median()}
    return pd.DataFrame(summary | {"share within 1.5": ((ratios < 1.5) & (ratios > 2 / 3)).mean()})


STUDIES = {
    **{name: (partial(until, name), 20) for name in ("concrete", "yacht", "energy")},
    "digits": (partial(until, "digits"), len(PRIORS)),
    "mnist": (partial(until, "mnist"), 1),
    "budget": (budget, len(BUDGETS)),
    "slow": (slow, 100),
    **{f"reruns-{name}": (partial(rerun, name), 20) for name in ("linear", "yacht")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=list(STUDIES))
    parser.add_argument("--cases", nargs="*", type=int)
    parser.add_argument("--max-time", type=float, help="for the studies of until")
    parser.add_argument("--out", type=Path, default=Path("bnnkit-run/convergence"))
    options = parser.parse_args()
    (run, count), folder = STUDIES[options.study], options.out / options.study
    folder.mkdir(parents=True, exist_ok=True)
    for case in range(count) if options.cases is None else options.cases:
        if not (path := folder / f"{case}.json").exists():
            path.write_text(json.dumps(run(case, options.max_time)))
    results = {int(path.stem): json.loads(path.read_text()) for path in folder.glob("*.json")}
    table = pd.DataFrame.from_dict(results, orient="index").sort_index()
    if options.study == "slow":
        print(f"{table['false'].sum()} of {len(table)} runs ended in a false verdict.")
    if options.study.startswith("reruns"):
        print(compare_with_reruns(table).round(2).to_string())
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
