"""`bk.BNNRegressor()` with no settings, beside its peers, on one thread.

    BNNKIT_DATA=... python benchmarks/quality.py [--problems yacht] [--methods gp] [--splits 0 1]

The data folder holds uci/NAME.csv, with the target last, and uci/NAME-test-rows.json, a list of
the test rows of each split. The method bde needs `--bde PYTHON`: see quality_bde.py. Each fit is
stored as it ends, and a rerun skips it. With `--splits` and no number, it only prints.
"""

import argparse
import json
import os
import subprocess
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.model_selection import KFold, cross_val_predict
from threadpoolctl import threadpool_limits

import bnnkit as bk

SPLITS = {"airfoil": 1, "concrete": 20, "yacht": 20, "energy": 20, "power": 5, "friedman": 5}
GP_ROWS = 1500  # Its cost is cubic.


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    seed: int


def load(name: str, split: int) -> Problem:
    """With standardised inputs and, for airfoil, as is usual there, standardised targets."""
    if name == "friedman":
        table = np.column_stack(make_friedman1(1300, 20, noise=1.0, random_state=split))
        test = np.arange(300, 1300)
    else:
        folder = Path(os.environ["BNNKIT_DATA"]) / "uci"
        table = pd.read_csv(folder / f"{name}.csv").to_numpy(float)
        test = json.loads((folder / f"{name}-test-rows.json").read_text())[split]
    train = np.delete(np.arange(len(table)), test)
    scaled = (table - table[train].mean(0)) / table[train].std(0)
    x, y = scaled[:, :-1], (scaled if name == "airfoil" else table)[:, -1]
    return Problem(x[train], y[train], x[test], y[test], split)


def normal_scores(problem: Problem, mean: np.ndarray, sd: np.ndarray) -> dict:
    """Of one Gaussian per row."""
    z = (problem.y_test - mean) / sd
    nll = float(np.mean(np.log(sd) - stats.norm.logpdf(z)))
    return {
        "rmse": float(np.sqrt(np.mean((problem.y_test - mean) ** 2))),
        "nll": nll,
        "one_gaussian_nll": nll,
        "coverage": float(np.mean(np.abs(z) < stats.norm.ppf(0.95))),
    }


def estimator_scores(problem: Problem, model: bk.BNNRegressor) -> dict:
    prediction = model.fit(problem.x, problem.y).predict_distribution(problem.x_test)
    mean, sd = (each.numpy().ravel() for each in (prediction.mean, prediction.std))
    return normal_scores(problem, mean, sd) | bk.evaluate(prediction, problem.y_test)


def bnnkit(problem: Problem) -> dict:
    model = bk.BNNRegressor(random_state=problem.seed)
    scores = estimator_scores(problem, model)
    posterior = model.posterior_
    weights = posterior.weights["dense1.weight"].square().mean((0, 1, 2))
    return scores | {
        "likelihood": type(posterior.bnn.likelihood).__name__,
        "inputs_by_relevance": weights.argsort(descending=True).tolist(),
    }


def ensemble(problem: Problem) -> dict:
    """Five nets that each predict a mean and a noise (Lakshminarayanan et al., 2017)."""
    model = bk.BNNRegressor(
        net=lambda inputs, outputs: bk.nets.fcnn(inputs, outputs, width=50),
        likelihood=bk.likelihoods.Heteroscedastic(),
        method="ensemble",
        random_state=problem.seed,
    )
    return estimator_scores(problem, model)


def gp(problem: Problem) -> dict:
    rows = np.random.default_rng(problem.seed).permutation(len(problem.y))[:GP_ROWS]
    ard = kernels.Matern(np.full(problem.x.shape[1], 3.0), (1e-2, 1e3), nu=2.5)
    kernel = kernels.ConstantKernel() * ard + kernels.WhiteKernel(0.1, (1e-7, 10))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = GaussianProcessRegressor(kernel, normalize_y=True)
        model.fit(problem.x[rows], problem.y[rows])
    return normal_scores(problem, *model.predict(problem.x_test, return_std=True))


def boosting(problem: Problem) -> dict:
    """The sd is that of its cross-validated errors."""
    model = HistGradientBoostingRegressor(
        max_iter=300, min_samples_leaf=5, early_stopping=False, random_state=problem.seed
    )
    folds = KFold(3, shuffle=True, random_state=problem.seed)
    errors = problem.y - cross_val_predict(model, problem.x, problem.y, cv=folds)
    mean = model.fit(problem.x, problem.y).predict(problem.x_test)
    return normal_scores(problem, mean, np.full_like(mean, errors.std()))


def bde(problem: Problem, python: str, stem: Path) -> dict:
    source, result = stem.with_suffix(".problem.npz"), stem.with_suffix(".npz")
    if not result.exists():
        np.savez(source, x=problem.x, y=problem.y, x_test=problem.x_test)
        script = Path(__file__).with_name("quality_bde.py")
        subprocess.run([python, script, source, result], check=True)
    found = np.load(result)
    seconds = {"cpu_seconds": float(found["seconds"])}
    return normal_scores(problem, found["mean"], found["sd"]) | seconds


METHODS = {method.__name__: method for method in (bnnkit, gp, boosting, ensemble)}


def summary(results: pd.DataFrame) -> pd.DataFrame:
    groups = results.groupby(["problem", "method"])
    table = groups[["rmse", "nll", "one_gaussian_nll", "coverage", "cpu_seconds"]].mean()
    return table.assign(
        nll_se=groups["nll"].sem(), worst_nll=groups["nll"].max(), splits=groups.size()
    ).round(3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=SPLITS, default=SPLITS)
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, "bde"], default=METHODS)
    parser.add_argument("--splits", nargs="*", type=int, default=range(20))
    parser.add_argument("--bde", metavar="PYTHON", default="bde/bin/python")
    parser.add_argument("--out", type=Path, default=Path("bnnkit-run/quality"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for split in options.splits:
        for name in (name for name in options.problems if split < SPLITS[name]):
            for method in options.methods:
                path = options.out / f"{name}-{method}-{split}.json"
                if path.exists():
                    continue
                problem, start = load(name, split), time.process_time()
                with threadpool_limits(1):
                    fit = METHODS.get(method)
                    scores = fit(problem) if fit else bde(problem, options.bde, path)
                known = {"problem": name, "method": method, "split": split}
                record = known | {"cpu_seconds": time.process_time() - start} | scores
                path.write_text(json.dumps(record))
                print(record, flush=True)
    results = pd.DataFrame(json.loads(path.read_text()) for path in options.out.glob("*.json"))
    print(summary(results).to_string())
    shared = results.groupby(["problem", "split"])["method"].transform("size")
    print("\nOn the splits that all methods have run:")
    is_common = shared == results.groupby("problem")["method"].transform("nunique")
    print(summary(results[is_common]).to_string())


if __name__ == "__main__":
    main()
