"""What do the weights of nets trained by SGD look like?

The FCNN and the CNN on MNIST, and ResNet20 on CIFAR-10, trained with no prior and no weight decay.
"""

import common

import bnnkit as bk

SMALL = {
    "nets": ["fcnn", "cnn", "resnet20"],
    "fcnn_members": 3,
    "fcnn_epochs": 20,
    "cnn_members": 1,
    "cnn_epochs": 2,
    "resnet20_members": 1,
    "resnet20_epochs": 3,
    "resnet20_batch_size": 32,
    "mnist_rows": 60_000,
    "cifar10_rows": 10_000,
    "test_rows": 2000,
}
PAPER = {
    **{f"{net}_members": 5 for net in SMALL["nets"]},
    **{f"{net}_epochs": 450 for net in SMALL["nets"]},
    "resnet20_batch_size": 128,
    "cifar10_rows": 50_000,
    "test_rows": 10_000,
}
# The builder, the data, and the layer that the figure shows.
NETS = {
    "fcnn": (bk.nets.fcnn, "mnist", "dense1.weight"),
    "cnn": (bk.nets.cnn, "mnist", "conv2.weight"),
    "resnet20": (bk.nets.resnet20, "cifar10", "stage1.0.conv2.weight"),
}
COLUMNS = ["gain", "kurtosis", "df", "lengthscale", "tap_correlation", "input_correlation"]


def study(name, options, axes):
    build, data, layer = NETS[name]
    train, test, title = common.load(data)
    if data == "cifar10":
        train, test = ((common.standardised(x, train[0]), y) for x, y in (train, test))
    train = common.first(train, getattr(options, f"{data}_rows"))
    x, y = common.first(test, options.test_rows)
    size = {key: getattr(options, f"{name}_{key}") for key in ("members", "epochs")}
    if name == "resnet20":
        size |= {"batch_size": options.resnet20_batch_size, "augment": bk.augment.flip_and_crop}
    trained = common.train_by_sgd(build(), train, options, f"{name}-{data}", **size)
    accuracy = bk.evaluate(trained.predict(x), y)["accuracy"]

    table = bk.weight_statistics(trained)
    bk.plots.weight_histogram(trained, layer, ax=axes[0]).set_title(name, loc="left")
    bk.plots.weight_qq(trained, layer, ax=axes[1])
    bk.plots.degrees_of_freedom(table, ax=axes[2]).tick_params("x", labelsize="x-small")
    bk.plots.weight_covariance(trained, layer, ax=axes[3])
    if "JPEG" in title:
        axes[1].set_title("on a JPEG copy of CIFAR-10", fontsize="medium")
    shown = table[table["shape"].map(len) > 1][[*COLUMNS, "output_correlation", "family"]]
    return [
        f"## {name} on {title}",
        f"Nets: {size['members']}. Epochs: {size['epochs']}, of {len(train[1]):,} rows in batches "
        f"of {trained.settings['batch_size']}{', augmented' * ('augment' in size)}. Together the "
        f"nets get {accuracy:.1%} of {len(y):,} test rows right.",
        common.markdown(shown.round(2).reset_index()),
    ]


def main():
    options = common.parse(__doc__, __file__, SMALL, PAPER)
    figure, grid = common.panels(len(options.nets), 4)
    parts = [
        "Each net starts from Gaussian weights at He's scale, where `gain` is 1 and `df` 100. SGD "
        "has momentum 0.9 and a rate of 0.05 that falls along a cosine. The columns are those of "
        "[`bk.weight_statistics`](../docs/priors.md#fit-a-prior-to-trained-nets)."
    ]
    for name, axes in zip(options.nets, grid, strict=True):
        parts += study(name, options, axes)
    common.write_page(options, "Statistics of trained weights", parts, figure)


if __name__ == "__main__":
    main()
