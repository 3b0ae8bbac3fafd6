"""Which prior and temperature suit small regression tables?

The noise is inferred. At both sizes the sampler tunes its own step, and takes all rows at once.
"""

import common
import pandas as pd
import protocol

import bnnkit as bk

SMALL = {
    "data": ["yacht", "energy", "concrete"],
    "splits": 3,
    "priors": ["Gaussian", "Laplace", "Student-t"],
    "scales": "paper",
    "variance": 1.0,
    "width": 50,
    "depth": 2,
    "activation": "relu",
    "temperatures": [0.01, 0.1, 1.0],
    "chains": 2,
    "cycles": 12,
    "burn_in": 4,
    "epochs": 1000,
    "explore": 0.0,
    "draws": 3,
}
PAPER = {key: protocol.PAPER[key] for key in ("temperatures", "cycles", "burn_in", "draws")} | {
    "splits": 20,
    "width": 100,
    "depth": 3,
    "epochs": 5000,
}
METRICS = {"rmse": "RMSE", "nll": "NLL", "coverage": "coverage", "excess": "NLL over T = 1"}


def cells_of(name, split, options):
    train, test = bk.datasets.uci(name, split=split)
    shape = {key: getattr(options, key) for key in ("width", "depth", "activation")}
    net = bk.nets.fcnn(train[0].shape[1], 1, **shape)
    study = protocol.sweep(
        *(net, train, test, options, f"{name}-{split}"),
        priors={label: protocol.prior(label, net, options) for label in options.priors},
        grid={"temperature": options.temperatures},
        repeats=1,
        seed=split,
        method=protocol.sampler(options, batch_size=None),
        likelihood=bk.likelihoods.Gaussian(standardize=train[1]),
        baseline=False,
    )
    cells = study.table
    # Splits differ far more than temperatures do, so those are compared within a split.
    untempered = cells[cells["temperature"] == 1].set_index("prior")["nll"]
    return cells.assign(excess=cells["nll"] - cells["prior"].map(untempered))


def draw(cells, metric, ax):
    for label, group in cells.groupby("prior", sort=False):
        points = group.groupby("temperature")[metric].agg(["mean", "sem"])
        ax.errorbar(points.index, points["mean"], points["sem"], fmt="o-", capsize=2, label=label)
    ax.set(xscale="log", xlabel="temperature", ylabel=METRICS[metric])
    ax.legend(frameon=False)


def main():
    options = common.parse(__doc__, __file__, SMALL, PAPER, is_trial=True)
    figure, grid = common.panels(2, len(options.data))
    parts = [
        f"A dense net of {options.depth} layers, {options.width} wide, with {options.activation}. "
        f"{protocol.describe(options)} An epoch is one step on all rows. Scores are means ± "
        f"standard errors over the first {options.splits} standard splits, in the target's units. "
        "Coverage is that of the 90% interval."
    ]
    for name, axes in zip(options.data, grid.T, strict=True):
        cells = pd.concat(cells_of(name, split, options) for split in range(options.splits))
        parts += [f"## {name}", protocol.scores(cells, ["prior", "temperature"], METRICS)]
        for metric, ax in zip(("rmse", "nll"), axes, strict=True):
            draw(cells, metric, ax)
        axes[0].set_title(name)
    common.write_page(options, "UCI regression", parts, figure)


if __name__ == "__main__":
    main()
