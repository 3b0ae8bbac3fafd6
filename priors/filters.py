"""Do correlated taps help a convolution: on narrow and wide filters, on images and on signals?

The nets and the data are small enough for the chains to converge on one core.
"""

import common
import curves
import torch
from torch import nn

import bnnkit as bk

SIZE = {
    "data": "fashion_mnist",
    "nets": ["3x3", "7x7", "3", "9"],
    "rows": [200, 600],
    "test_rows": 10_000,
    "channels": 8,
    "repeats": 1,
    "steps": 120,
    "max_time": 240.0,
}
PRIORS = {
    "Gaussian": bk.priors.Hierarchical(bk.priors.Gaussian()),
    "Matérn": bk.priors.Hierarchical(bk.priors.Matern(nu=0.5, lengthscale=1)),
    "Matérn, inferred": bk.priors.Hierarchical(bk.priors.Matern(nu=0.5, lengthscale=None)),
}
PAIRS = [("Matérn", "Gaussian"), ("Matérn, inferred", "Gaussian"), ("Matérn, inferred", "Matérn")]


def profiles(images):
    """Two signals of 28 values: the mean of each column, and of each row."""
    return torch.cat([images.mean(2), images.mean(3)], dim=1)


def problem(name, channels):
    """(title, net, what it makes of an image), for a name such as "7x7" or "9"."""
    torch.manual_seed(0)  # Stored cells depend on the net's weights.
    taps = int(name.partition("x")[0])
    if "x" in name:
        title, prepare = f"Images, {taps} × {taps} filters", curves.halved
        conv = nn.Conv2d(1, channels, taps, stride=3, padding=1)
    else:
        title, prepare = f"Signals, filters of {taps} taps", profiles
        conv = nn.Conv1d(2, channels, taps, stride=2, padding=taps // 2)
    head = nn.Linear(conv(prepare(torch.zeros(1, 1, 28, 28))).numel(), 10)
    return title, nn.Sequential(conv, nn.ReLU(), nn.Flatten(), head), prepare


def lengthscales(studies):
    found = curves.scales(studies)
    found = found[found["scale"].str.contains("lengthscale")]
    each = (
        f"{row.median:.2f} [{row.low:.2f}, {row.high:.2f}] on {row.rows:,} rows"
        for row in found.itertuples()
    )
    return f"The inferred lengthscale, in taps, with its 95% interval: {'; '.join(each)}."


def main():
    options = common.parse(__doc__, __file__, SIZE)
    figure, grid = common.panels(1, len(options.nets), width=3.4, sharey=True)
    parts = [
        f"Each net is one convolution of {options.channels} channels, ReLU and a dense layer, on "
        f"{common.TITLES[options.data]} with {options.test_rows:,} test rows. Images have 14 × 14 "
        "pixels, and a stride of 3. Signals are the 28 column means and 28 row means of an image, "
        "with a stride of 2. Every tensor has an inferred gain, so the priors differ only in how "
        "the taps correlate: not at all, as exp(−distance), or as exp(−distance / lengthscale) "
        f"with the lengthscale inferred. {curves.METHOD}"
    ]
    for name, ax in zip(options.nets, grid[0], strict=True):
        title, net, prepare = problem(name, options.channels)
        studies = {}
        for rows in options.rows:
            data = curves.split(options.data, rows, options.test_rows, prepare)
            studies[rows] = curves.sweep(net, data, PRIORS, options, f"{name}-{rows}")
        parts += [f"## {title}", curves.table(studies, PAIRS), lengthscales(studies)]
        curves.draw_curve(ax, studies, title, "Gaussian", PRIORS)
    curves.add_legend(figure)
    common.write_page(options, "Correlated filters", parts, figure)


if __name__ == "__main__":
    main()
