"""The variational guides with their defaults: scores on wine and MNIST, and rank-1 on WRN-28-10.

    BNNKIT_DATA=folder python benchmarks/guides_accuracy.py wine mnist wrn

Run `wrn` alone to read its peak memory, which is that of the whole process.
"""

import argparse
import resource
import sys
import time

import torch
from torch import nn

import bnnkit as bk

GUIDES = {
    "mean-field": bk.guides.mean_field,
    "low-rank": bk.guides.low_rank,
    "rank-1": bk.guides.rank1,
}


def score(net: nn.Module, split: bk.datasets.Split, options: argparse.Namespace) -> None:
    bnn, (x_test, y_test) = bk.lift(net), split.test
    for name in options.guides:
        start = time.process_time()
        guide = GUIDES[name](bnn)
        fit = bk.svi(guide, split.train, kl_weight=options.kl_weight, seed=options.seed)
        seconds = time.process_time() - start
        scores = bk.evaluate(fit.predict(x_test), y_test)
        shown = ", ".join(f"{key} {scores[key]:.4f}" for key in ("accuracy", "nll", "ece"))
        print(f"  {name}: {shown}, {seconds:.0f} CPU seconds", flush=True)


def wine(options: argparse.Namespace) -> None:
    score(bk.nets.fcnn(13, 3, width=20, activation="tanh"), bk.datasets.wine(), options)


def mnist(options: argparse.Namespace) -> None:
    score(bk.nets.fcnn(), bk.datasets.mnist(), options)


def wrn(options: argparse.Namespace) -> None:
    """Two steps on random images: the second has all of the optimiser's memory in use."""
    net, rows = bk.nets.wide_resnet(), options.wrn_batch_size
    guide = bk.guides.rank1(bk.lift(net))
    plain, ours = (sum(p.numel() for p in module.parameters()) for module in (net, guide))
    print(f"  {plain:,} parameters, and {ours / plain - 1:.2%} more under rank-1", flush=True)
    data = torch.randn(rows, 3, 32, 32), torch.arange(rows) % 10
    schedule = bk.schedules.Cyclical(cycles=1, epochs=2)
    bk.svi(guide, data, schedule=schedule, batch_size=rows, seed=options.seed, device="cpu")
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"  peak memory in batches of {rows}: {peak / 1e9:.1f} GB")


def main() -> None:
    parts = {part.__name__: part for part in (wine, mnist, wrn)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--guides", nargs="+", choices=GUIDES, default=list(GUIDES))
    parser.add_argument("--kl-weight", type=float, default=1.0)
    parser.add_argument("--wrn-batch-size", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.parts:
        print(name)
        torch.manual_seed(options.seed)
        parts[name](options)


if __name__ == "__main__":
    main()
