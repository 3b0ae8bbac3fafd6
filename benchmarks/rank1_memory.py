"""The parameters and the peak memory of a rank-1 guide on WRN-28-10.

python benchmarks/rank1_memory.py
"""

import argparse
import resource
import sys

import torch

import bnnkit as bk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=32)
    rows = parser.parse_args().batch_size
    net = bk.nets.wide_resnet()
    guide = bk.guides.rank1(bk.lift(net))
    plain, ours = (sum(p.numel() for p in module.parameters()) for module in (net, guide))
    print(f"{plain:,} parameters, and {ours / plain - 1:.2%} more under rank-1", flush=True)
    data = torch.randn(rows, 3, 32, 32), torch.arange(rows) % 10
    two_steps = bk.schedules.Cyclical(1, 2)  # The second has all of the optimiser's memory in use.
    bk.svi(guide, data, schedule=two_steps, batch_size=rows, seed=0, device="cpu")
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"Peak memory of the process in batches of {rows}: {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
