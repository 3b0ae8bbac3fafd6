"""`bk.sgmcmc` with no settings on the 20 standard splits of three UCI regression sets.

    BNNKIT_DATA=... python benchmarks/uci.py [--sets yacht energy] [--splits 0 1]

Each split is stored as it ends, and a rerun skips it. Several processes may share the work.
"""

import argparse
import json
import time
from pathlib import Path

import pandas as pd
import torch

import bnnkit as bk

SETS = ("concrete", "yacht", "energy")


def fit(name: str, split: int) -> dict:
    train, test = bk.datasets.uci(name, split=split)
    net = bk.nets.fcnn(train[0].shape[1], 1, width=50, depth=2)
    bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian(standardize=train[1]))
    start = time.process_time()
    samples = bk.sgmcmc(bnn, train, seed=split, progress=False)
    seconds = time.process_time() - start
    report = bk.diagnose(samples, test)
    return {
        "set": name,
        "split": split,
        **report.metrics,
        "converged": report.verdict == "converged",
        "r_hat": float(report.summary["r_hat"].median()),
        "cpu_seconds": seconds,
        "reason": report.reasons[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--splits", nargs="*", type=int, default=range(20))
    parser.add_argument("--out", type=Path, default=Path("bnnkit-run/uci"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.out.mkdir(parents=True, exist_ok=True)
    for split in options.splits:
        for name in options.sets:
            path = options.out / f"{name}-{split}.json"
            if not path.exists():
                path.write_text(json.dumps(fit(name, split)))
    results = pd.DataFrame(json.loads(path.read_text()) for path in options.out.glob("*.json"))
    by_set = results.drop(columns="reason").groupby("set")
    table = by_set.mean().drop(columns="split").assign(splits=by_set.size())
    table = table.join(by_set[["rmse", "nll"]].sem().add_suffix("_se"))
    print(table.assign(slowest=by_set["cpu_seconds"].max()).round(3).to_string())


if __name__ == "__main__":
    main()
