"""The working memory of one more chain, in floats per weight. It needs Linux.

    python benchmarks/chain_memory.py

Each figure is the growth of a process's peak between few and many chains, less the draws.
"""

import resource
import subprocess
import sys

import torch

import bnnkit as bk

# The net, its inputs, the prior, and few and many chains.
CASES = {
    "784-100-100-10, Gaussian": (bk.nets.fcnn, 784, bk.priors.Gaussian, (20, 100)),
    "784-100-100-10, Auto": (bk.nets.fcnn, 784, bk.priors.Auto, (20, 100)),
    "tabular, Auto, isokinetic": (lambda: bk.nets.tabular(16, 2), 16, bk.priors.Auto, (500, 2500)),
}


def peak(case: str, chains: int) -> float:
    """In floats per weight."""
    net, inputs, prior, _ = CASES[case]
    bnn, is_small = bk.lift(net(), prior()), inputs < 100
    rows = 16 if is_small else 64
    data = torch.randn(rows, inputs), torch.arange(rows) % 2
    options = {"schedule": bk.schedules.Cyclical(1, 60), "batch_size": rows if is_small else 32}
    bk.sgmcmc(bnn, data, chains=chains, compile=True, progress=False, **options)
    size = sum(site.size for site in bnn.sites.values())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 4 / size - chains


def main() -> None:
    if len(sys.argv) > 1:
        return print(peak(sys.argv[1], int(sys.argv[2])))
    for case, (*_, counts) in CASES.items():
        few, many = (
            float(subprocess.check_output([sys.executable, __file__, case, str(chains)]))
            for chains in counts
        )
        print(f"{case}: {(many - few) / (counts[1] - counts[0]):.1f}", flush=True)
    return None


if __name__ == "__main__":
    main()
