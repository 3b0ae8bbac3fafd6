"""`bk.sgmcmc` beside Pyro's NUTS, on a net with a hidden layer that is small enough for NUTS.

python benchmarks/nuts.py
"""

import argparse
import time

import pyro
import torch
from pyro.infer import MCMC, NUTS

import bnnkit as bk


def by_nuts(bnn, data, chains, draws):
    runs = []
    for chain in range(chains):
        pyro.set_rng_seed(chain)
        kernel = NUTS(bnn, jit_compile=True, ignore_jit_warnings=True)
        mcmc = MCMC(kernel, num_samples=draws, warmup_steps=150, disable_progbar=True)
        mcmc.run(*data)
        runs.append(mcmc.get_samples())
    return bk.Samples(bnn, {name: torch.stack([run[name] for run in runs]) for name in bnn.sites})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=500, help="per NUTS chain")
    draws = parser.parse_args().draws
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x = torch.rand(30, 1) * 4 - 2
    probe = torch.linspace(-3, 3, 25)[:, None]
    data, held_out = ((t, (1.5 * t).sin() + 0.4 * torch.randn_like(t)) for t in (x, probe))
    net = bk.nets.fcnn(1, 1, width=5, depth=2, activation="tanh")
    bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian(0.4))
    # Many cycles, so that the comparison is not one of Monte-Carlo errors.
    fits = {
        "NUTS": lambda: by_nuts(bnn, data, 4, draws),
        "sgmcmc": lambda: bk.sgmcmc(bnn, data, cycles=1005, seed=0, progress=False),
    }
    outputs, rates = {}, {}
    for name, fit in fits.items():
        start = time.process_time()
        samples = fit()
        seconds = time.process_time() - start
        report = bk.diagnose(samples, held_out)
        ess = report.summary["ess_bulk"].median()
        outputs[name], rates[name] = samples.predict(probe).draws, ess / seconds
        print(f"{name}: {report.verdict}, median ESS {ess:.0f} in {seconds:.0f} s, all included")
    ours, theirs = outputs["sgmcmc"], outputs["NUTS"]
    shift = ((ours.mean(0) - theirs.mean(0)) / theirs.std(0)).abs().max()
    print(f"Largest difference of means: {shift:.3f} posterior sd")
    print(f"Largest difference of sds: {(ours.std(0) / theirs.std(0) - 1).abs().max():.1%}")
    print(
        f"Effective samples per second: {rates['sgmcmc'] / rates['NUTS']:.0f} times those of NUTS"
    )


if __name__ == "__main__":
    main()
