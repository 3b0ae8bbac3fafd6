"""A learnt gain beside hand-picked ones, on the digits, where the default scale is too narrow.

python benchmarks/hierarchical.py
"""

import torch

import bnnkit as bk
from bnnkit.priors import Gaussian, Hierarchical

PRIORS = {"inferred": Hierarchical(Gaussian())} | {g: Gaussian(gain=g) for g in (1, 2, 3, 5, 8)}


def main() -> None:
    torch.set_num_threads(1)
    train, test = bk.datasets.digits()
    net = bk.nets.fcnn(64, 10, depth=2)
    for label, prior in PRIORS.items():
        samples = bk.sgmcmc(bk.lift(net, prior), train, seed=0, progress=False)
        report = bk.diagnose(samples, test)
        gains = {n: f"{w.exp().median():.2f}" for n, w in samples.weights.items() if "gain" in n}
        print(f"gain {label}: NLL {report.metrics['nll']:.3f}, {report.verdict}", gains or "")


if __name__ == "__main__":
    main()
