"""Rank-1 beside a plain net, MC dropout and a deep ensemble, on clean and corrupted CIFAR-10.

The comparison is that of Dusenberry et al. (2020). --paper has their net and number of epochs.
"""

import pandas as pd
import torch
from shared import common

import bnnkit as bk

SMALL = {
    "depth": 10,
    "width": 1,
    "rows": 10_000,
    "epochs": 20,
    "members": 4,
    "draws": 8,
    "test_rows": 5000,
    "corrupted_rows": 1000,
    "severities": [1, 3, 5],
}
PAPER = {
    "depth": 28,
    "width": 10,
    "rows": 50_000,
    "epochs": 250,
    "draws": 32,
    "test_rows": 10_000,
    "corrupted_rows": 10_000,
    "severities": [1, 2, 3, 4, 5],
}
L2, DROPOUT = 1e-4, 0.1
METRICS = {"accuracy": "accuracy", "nll": "NLL", "ece": "ECE"}


def fits(train, options):
    """Each method's posterior. A rerun goes on from the checkpoints."""
    prior = bk.priors.Gaussian((2 * L2 * len(train[1])) ** -0.5)  # L2 × |w|² on the mean loss

    def lifted(dropout=0.0):
        torch.manual_seed(0)
        shape = {"depth": options.depth, "width": options.width}
        return bk.lift(bk.nets.wide_resnet(**shape, dropout=dropout), prior)

    def shared(name):
        path = options.out / f"{options.page.stem}-{name}.safetensors"
        return {"augment": bk.augment.flip_and_crop, "seed": 0, "checkpoint": path}

    def trained(name, bnn, **more):
        return bk.train(bnn, train, epochs=options.epochs, **shared(name), **more)

    ensemble = trained("ensemble", lifted(), members=options.members)
    yield "plain", ensemble, 1
    yield "MC dropout", bk.mc_dropout(trained("dropout", lifted(DROPOUT))), options.draws
    guide = bk.guides.rank1(lifted(), components=options.members)
    schedule = bk.schedules.Cyclical(1, options.epochs, draws=options.draws, burn_in=0)
    yield "rank-1", bk.svi(guide, train, schedule=schedule, **shared("rank1")), options.draws
    yield f"ensemble of {options.members}", ensemble, options.members


def scored_sets(test, options):
    """(severity, x, y). Severity 0 is the clean images."""
    yield 0, *common.first(test, options.test_rows)
    x, y = common.first(test, options.corrupted_rows)
    for severity in options.severities:
        for kind in bk.augment.CORRUPTIONS:
            yield severity, bk.augment.corrupt(x, kind, severity), y


def main():
    options = common.parse(__doc__, __file__, SMALL, PAPER)
    train, test, title = common.load("cifar10")
    images, labels = common.first(train, options.rows)
    train = common.standardised(images, images), labels
    rows = []
    for method, posterior, draws in fits(train, options):
        for severity, x, y in scored_sets(test, options):
            prediction = posterior.predict(common.standardised(x, images), draws=draws, seed=0)
            rows.append({"method": method, "severity": severity} | bk.evaluate(prediction, y))
    scores = pd.DataFrame(rows)

    figure, (axes,) = common.panels(1, len(METRICS))
    figure.suptitle(title)
    for ax, (metric, label) in zip(axes, METRICS.items(), strict=True):
        for method, group in scores.groupby("method", sort=False):
            group.groupby("severity")[metric].mean().plot(ax=ax, marker="o", label=method)
        ax.set_ylabel(label)
    axes[0].legend(frameon=False)
    clean, corrupted = (
        part.groupby("method", sort=False)[list(METRICS)].mean().rename(columns=METRICS)
        for _, part in scores.groupby(scores["severity"] > 0)
    )
    table = clean.join(corrupted.add_prefix("corrupted: ")).map("{:.3f}".format)
    parts = [
        f"WRN-{options.depth}-{options.width} on {title}: {options.epochs} epochs of "
        f"{len(train[1]):,} rows with flips and crops, and one seed. All methods have an L2 "
        f"penalty of {L2:g}, and bnnkit's default Adam with a cosine, where the paper has SGD with "
        f"steps. The plain net is one member of the ensemble. MC dropout (p = {DROPOUT}) and "
        f"rank-1 ({options.members} components) average {options.draws} draws.",
        f"Clean scores are on {options.test_rows:,} test images. Corrupted ones are means over "
        f"`bk.augment.CORRUPTIONS` at severities {options.severities}, on "
        f"{options.corrupted_rows:,} images. They are not comparable with CIFAR-10-C.",
        common.markdown(table.reset_index()),
    ]
    common.write_page(options, "Rank-1 on clean and corrupted images", parts, figure)


if __name__ == "__main__":
    main()
