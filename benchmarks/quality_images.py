"""`Auto()` with no settings on the digits and on MNIST, beside the default prior and plain nets.

BNNKIT_DATA=... python benchmarks/quality_images.py [--sets digits] [--methods auto ensemble]
"""

import argparse
import time

import bnnkit as bk

NETS = {"digits": lambda: bk.nets.fcnn(64, 10, depth=2), "mnist": bk.nets.fcnn}
METHODS = {
    "auto": lambda net, data, **quiet: bk.sgmcmc(bk.lift(net, bk.priors.Auto()), data, **quiet),
    "gaussian": lambda net, data, **quiet: bk.sgmcmc(bk.lift(net), data, **quiet),
    "ensemble": lambda net, data, **quiet: bk.train(bk.lift(net), data, members=5, **quiet),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=NETS, default=NETS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args()
    for name in options.sets:
        train, test = getattr(bk.datasets, name)()
        for method in options.methods:
            cpu, wall = time.process_time(), time.monotonic()
            posterior = METHODS[method](NETS[name](), train, seed=0, progress=False)
            cpu, wall = time.process_time() - cpu, time.monotonic() - wall
            report = bk.diagnose(posterior, test)
            scores = ", ".join(f"{key} {value:.4f}" for key, value in report.metrics.items())
            print(f"{name}, {method}: {scores}; {report.verdict}; {wall:.0f} s, {cpu:.0f} CPU s")
            print(*(f"  {line}" for line in report.reasons[:3]), sep="\n", flush=True)


if __name__ == "__main__":
    main()
