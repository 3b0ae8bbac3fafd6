"""The priors, the sampler and the scores of Fortuin et al. (2022), for the studies that sweep."""

import functools
import math
from dataclasses import replace

import common
import pandas as pd

import bnnkit as bk

PAPER = {
    "scales": "paper",
    "temperatures": [0.001, 0.01, 0.03, 0.1, 0.3, 1.0],
    "repeats": 5,
    "chains": 1,
    "cycles": 60,
    "burn_in": 10,
    "epochs": 45,
    "explore": 2 / 3,
    "draws": 5,
    "lr": 0.01,
    "momentum": 0.994,
}
# Each family, and its std at a scale of 1.
FAMILIES = {
    "Gaussian": (bk.priors.Gaussian(), 1.0),
    "Laplace": (bk.priors.Laplace(), math.sqrt(2)),
    "Student-t": (bk.priors.StudentT(df=3), math.sqrt(3)),
    "Matern": (bk.priors.Matern(nu=0.5, lengthscale=1), 1.0),
}
SCALES = {
    "paper": "As in the paper's code, each family's scale is √(2 / input channels or features), so "
    "Laplace has twice the Gaussian's variance and Student-t three times.",
    "he": "Every family has He's variance, 2 / fan-in, which counts a filter's taps.",
}
METRICS = {"error": "error", "nll": "NLL", "ece": "ECE", "ood_auroc": "OOD AUROC"}
OTHER = {"mnist": "fashion_mnist", "fashion_mnist": "mnist"}


def prior(label, net, options):
    """Rules for `lift`: the family on every matrix and filter, and N(centre, 1) on the rest."""
    if label not in FAMILIES or options.scales not in SCALES:
        raise SystemExit(f"--priors are among {list(FAMILIES)}, and --scales among {list(SCALES)}.")
    rules = {}
    for name, weight in net.named_parameters():
        if weight.ndim > 1:
            family, std = FAMILIES["Gaussian" if (label, weight.ndim) == ("Matern", 2) else label]
            gain = std * math.sqrt(weight[0, 0].numel()) if options.scales == "paper" else 1.0
            rules[name] = replace(family, gain=gain * math.sqrt(options.variance))
    return rules | {"*": bk.priors.Gaussian()}


def sampler(options, **more):
    schedule = bk.schedules.Cyclical(
        options.cycles,
        options.epochs,
        explore=options.explore,
        draws=options.draws,
        burn_in=options.burn_in,
    )
    steps = {key: getattr(options, key) for key in ("lr", "momentum") if key in options}
    return functools.partial(bk.sgmcmc, chains=options.chains, schedule=schedule, **steps, **more)


def describe(options):
    steps = "The step and the momentum are tuned by the sampler."
    if "lr" in options:
        steps = f"`lr` is {options.lr:g} and `momentum` {options.momentum:g} at every temperature."
    quiet = f", the first {options.explore:.0%} of each without noise" * bool(options.explore)
    draws = options.chains * (options.cycles - options.burn_in) * options.draws
    variance = f" All those variances are multiplied by {options.variance:g}."
    return (
        f"Chains in a cell: {options.chains}, each of {options.cycles} cycles of {options.epochs} "
        f"epochs{quiet}. Cycles of burn-in: {options.burn_in}. Draws in a cell: {draws}. {steps} "
        f"{SCALES[options.scales]}{variance * (options.variance != 1)} Biases are N(0, 1)."
    )


def sweep(net, train, test, options, name, **arguments):
    """`bk.sweep` with its cells, its page and its full table kept under `--out`."""
    study = bk.sweep(
        net, train, test, out=options.out / "cells", workers=options.workers, **arguments
    )
    for suffix in ("html", "csv"):
        study.save(options.out / f"{options.page.stem}-{name}.{suffix}")
    return study


def scores(cells, by, metrics):
    """Mean ± standard error of each group of cells, its mean R̂, and a count of its verdicts."""
    rows = []
    for labels, group in cells.groupby(by, sort=False, dropna=False):
        row = dict(zip(by, labels, strict=True))
        row |= {title: common.mean_and_error(group[metric]) for metric, title in metrics.items()}
        row["R̂"] = f"{group['r_hat'].mean():.2f}" if group["r_hat"].notna().any() else ""
        rows.append(row | {"verdicts": common.count_verdicts(group)})
    return common.markdown(pd.DataFrame(rows))


def report(study, by, axes, title):
    """Draws the study's curves on `axes`, and returns its table and its findings."""
    cells = study.table
    metrics = {m: name for m, name in METRICS.items() if m in cells and cells[m].notna().any()}
    for ax, metric in zip(axes, METRICS, strict=True):
        if metric in metrics:
            study.plot(metric, ax=ax, x=by[-1])
        else:
            ax.set_axis_off()
    axes[0].set_ylabel(f"{title}\n{axes[0].get_ylabel()}")
    findings = "\n".join(f"- {finding}" for finding in study.findings)
    return [scores(cells, ["prior", *by], metrics), findings]


def temper_on_digits_and_clothes(title, net, priors_for, options):
    """The sweep over priors and temperatures on each of MNIST and Fashion-MNIST that is asked for.

    `priors_for(name, train)` gives the priors for one data set. The other set is its OOD data.
    """
    if unknown := set(options.data) - set(OTHER):
        raise SystemExit(f"--data is among {list(OTHER)}, got {sorted(unknown)}.")
    figure, grid = common.panels(len(options.data), len(METRICS))
    parts = [
        f"{describe(options)} Scores are means ± standard errors over {options.repeats} repeats. "
        f"SGD is one net, trained for {options.sgd_epochs} epochs with no prior."
    ]
    for name, axes in zip(options.data, grid, strict=True):
        (train, test, label), (_, (ood, _), other) = common.load(name), common.load(OTHER[name])
        train = common.first(train, options.rows)
        study = sweep(
            *(net, train, test, options, name),
            priors=priors_for(name, train),
            grid={"temperature": options.temperatures},
            repeats=options.repeats,
            method=sampler(options),
            ood=ood,
            baseline={"epochs": options.sgd_epochs},
        )
        rows = f"{len(train[1]):,} training and {len(test[1]):,} test rows. OOD: {other}."
        parts += [f"## {label}", rows, *report(study, ["temperature"], axes, label)]
    common.write_page(options, title, parts, figure)
