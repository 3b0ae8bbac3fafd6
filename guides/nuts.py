"""How far is each method from Pyro's NUTS, on a net that is small enough for NUTS to converge?"""

import time

import pandas as pd
import pyro
import torch
from pyro.infer import MCMC, NUTS
from shared import METHODS, common

import bnnkit as bk

SIZE = {
    "methods": [method for method in METHODS if method not in ("one net", "MC dropout")],
    "draws": 400,
    "warmup": 150,
    "cycles": 1005,
}
CHAINS, ROWS, NOISE = 4, 30, 0.4


def by_nuts(bnn, data, options):
    runs = []
    for chain in range(CHAINS):
        pyro.set_rng_seed(chain)
        kernel = NUTS(bnn, jit_compile=True, ignore_jit_warnings=True)
        mcmc = MCMC(kernel, num_samples=options.draws, warmup_steps=options.warmup)
        mcmc.run(*data)
        runs.append(mcmc.get_samples())
    return bk.Samples(bnn, {name: torch.stack([run[name] for run in runs]) for name in bnn.sites})


def fit(method, bnn, data, options):
    if method == "NUTS":
        return by_nuts(bnn, data, options)
    if method == "SG-MCMC":  # Many cycles, so that the distance is not Monte-Carlo error.
        return bk.sgmcmc(bnn, data, cycles=options.cycles, seed=0)
    return METHODS[method](bnn, data, 0)


def main():
    options = common.parse(__doc__, __file__, SIZE)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, probe = torch.rand(ROWS, 1) * 4 - 2, torch.linspace(-3, 3, 25)[:, None]
    data, held_out = ((t, (1.5 * t).sin() + NOISE * torch.randn_like(t)) for t in (x, probe))
    net = bk.nets.fcnn(1, 1, width=5, depth=2, activation="tanh")
    bnn = bk.lift(net, bk.priors.Gaussian(), bk.likelihoods.Gaussian(NOISE))

    methods = ["NUTS", *options.methods]
    figure, grid = common.panels(2, -(-len(methods) // 2), width=3.2, sharey=True)
    rows, moments = [], {}
    for method, ax in zip(methods, grid.flat, strict=False):
        start = time.process_time()
        posterior = fit(method, bnn, data, options)
        seconds = time.process_time() - start
        prediction, report = posterior.predict(probe, seed=0), bk.diagnose(posterior, held_out)
        moments[method] = prediction.mean, (prediction.std**2 - NOISE**2).clamp_min(0).sqrt()
        (mean, sd), (true_mean, true_sd) = moments[method], moments["NUTS"]
        shift, ratio = (mean - true_mean).abs() / true_sd, sd / true_sd
        is_chain = method in ("NUTS", "SG-MCMC")
        rate = f"{report.summary['ess_bulk'].median() / seconds:.3g}" if is_chain else ""
        rows.append(
            {
                "method": method,
                "shift, mean": f"{shift.mean():.3f}",
                "shift, largest": f"{shift.max():.3f}",
                "sd ratio, least": f"{ratio.min():.3f}",
                "sd ratio, median": f"{ratio.median():.3f}",
                "sd ratio, largest": f"{ratio.max():.3f}",
                "CPU seconds": f"{seconds:.1f}",
                "ESS per second": rate,
                "verdict": report.verdict,
            }
        )
        bk.plots.bands(prediction, probe, data=data, ax=ax).set_title(method)
        ax.get_legend().set_visible(method == "NUTS")
    parts = [
        f"A 1-5-1 tanh net on {ROWS} rows of a sine in [-2, 2] with known noise. The prior is the "
        "fixed `Gaussian()`, because only some methods infer the scales of `Auto()`, and the "
        "others would then aim at a different posterior.",
        f"NUTS runs {CHAINS} chains of {options.draws} draws, SG-MCMC {options.cycles:,} "
        "cycles, and the other methods their defaults. On 25 points in [-3, 3], *shift* is the "
        "distance of the function's mean from that of NUTS, in posterior sds, and *sd ratio* is "
        "its sd over that of NUTS. ESS is the median over those points, and times include all "
        "start-up.",
        common.markdown(pd.DataFrame(rows)),
    ]
    common.write_page(options, "Distance from NUTS", parts, figure)


if __name__ == "__main__":
    main()
