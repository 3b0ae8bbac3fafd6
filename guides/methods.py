"""Every method with its defaults, on the same net and data."""

import time

import pandas as pd
import torch
from shared import METHODS, common

import bnnkit as bk

SIZE = {
    "data": ["wine", "mnist"],
    "methods": list(METHODS),
    "repeats": 3,
    "mnist_repeats": 1,
    "mnist_rows": 10_000,
}
METRICS = {"accuracy": "accuracy", "nll": "NLL", "ece": "ECE", "ood_auroc": "OOD AUROC"}
DROPOUT = 0.2


def wine(options):
    train, test = bk.datasets.wine()
    generator = torch.Generator().manual_seed(0)
    shuffled = test[0].gather(0, torch.rand(test[0].shape, generator=generator).argsort(0))
    about = "13-20-20-3 with tanh. OOD: the test rows with each feature shuffled on its own."
    about += " About a quarter of the test rows also occur in training, which favours a close fit."
    shape = {"inputs": 13, "outputs": 3, "width": 20, "activation": "tanh"}
    return "Wine Quality", about, shape, (train, test, shuffled), options.repeats


def mnist(options):
    (train, test, title), (_, (ood, _), other) = map(common.load, ("mnist", "fashion_mnist"))
    train = common.first(train, options.mnist_rows)
    about = f"784-100-100-10 with ReLU, on the first {len(train[1]):,} training rows. OOD: {other}."
    return title, about, {}, (train, test, ood), options.mnist_repeats


def timed(fit, folder):
    """A sweep stores wall time, which depends on what else runs. This stores CPU time beside it."""
    folder.mkdir(parents=True, exist_ok=True)

    def timed_fit(bnn, data, seed):
        start = time.process_time()
        posterior = fit(bnn, data, seed)
        (folder / f"{seed}.txt").write_text(str(time.process_time() - start))
        return posterior

    return timed_fit


def cells_of(name, method, shape, data, repeats, options):
    train, test, ood = data
    times = options.out / "seconds" / f"{name}-{len(train[1])}" / method
    torch.manual_seed(0)  # Guides and SWAG start at the net's weights.
    net = bk.nets.fcnn(**shape, dropout=DROPOUT * (method == "MC dropout"))
    study = bk.sweep(
        *(net, train, test),
        priors={"Auto": bk.priors.Auto()},
        method=timed(METHODS[method], times),
        repeats=repeats,
        ood=ood,
        baseline=False,
        out=options.out,
        workers=options.workers,
    )
    seconds = {int(file.stem): float(file.read_text()) for file in times.glob("*.txt")}
    cells = study.table
    return cells.assign(
        method=method, accuracy=1 - cells["error"], seconds=cells["seed"].map(seconds)
    )


def table(cells):
    rows = [
        {"method": method}
        | {title: common.mean_and_error(group[metric], 3) for metric, title in METRICS.items()}
        | {"seconds": f"{group['seconds'].median():.3g}", "verdicts": common.count_verdicts(group)}
        for method, group in cells.groupby("method", sort=False)
    ]
    return common.markdown(pd.DataFrame(rows))


def draw(cells, axes, title):
    groups = cells.groupby("method", sort=False)
    for ax, (metric, label) in zip(axes, (METRICS | {"seconds": "seconds"}).items(), strict=True):
        points = groups[metric].agg(["mean", "sem"])
        ax.errorbar(points["mean"], points.index, xerr=points["sem"].fillna(0), fmt="o")
        ax.locator_params(axis="x", nbins=4)
        ax.set_xlabel(label)
        ax.tick_params(labelleft=ax is axes[0])
        ax.grid(axis="y", alpha=0.3)
        ax.invert_yaxis()
    axes[-1].set_xscale("log")
    axes[0].set_title(title, loc="left")


def main():
    options = common.parse(__doc__, __file__, SIZE)
    figure, grid = common.panels(len(options.data), len(METRICS) + 1, width=2.6)
    parts = [
        "Each method has its default settings and the prior `Auto()`. Only SG-MCMC, mean-field and "
        "low-rank infer its scales, and the others keep He's. MC dropout's net also has dropout of "
        f"{DROPOUT}. Scores are on the test rows, as means ± standard errors over seeds. Seconds "
        "are the median CPU time of a fit on one thread."
    ]
    for name, axes in zip(options.data, grid, strict=True):
        title, about, *problem, repeats = {"wine": wine, "mnist": mnist}[name](options)
        cells = pd.concat(cells_of(name, m, *problem, repeats, options) for m in options.methods)
        parts += [f"## {title}", f"{about} Seeds: {repeats}.", table(cells)]
        draw(cells, axes, title)
    common.write_page(options, "Every method on the same net", parts, figure)


if __name__ == "__main__":
    main()
