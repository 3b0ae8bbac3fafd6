"""Do correlated priors help ResNet20 on CIFAR-10: with and without augmentation, and under VI?

The small size only proves that the script runs. --svhn names the folder of SVHN's test_32x32.mat,
the OOD set.
"""

from pathlib import Path

import common
import protocol
import scipy.io
import torch

import bnnkit as bk

SMALL = {
    "rows": 256,
    "test_rows": 200,
    "svhn": "",
    "priors": ["Gaussian", "Matern"],
    "scales": "paper",
    "variance": 1.0,
    "temperatures": [0.1, 1.0],
    "kl_weights": [0.1, 1.0],
    "repeats": 1,
    "chains": 1,
    "cycles": 2,
    "burn_in": 0,
    "epochs": 2,
    "explore": 0.0,
    "draws": 1,
    "lr": 0.01,
    "momentum": 0.9,
    "batch_size": 16,
    "vi_epochs": 4,
    "vi_draws": 4,
    "sgd_epochs": 4,
}
PAPER = protocol.PAPER | {
    "rows": 50_000,
    "test_rows": 10_000,
    "kl_weights": protocol.PAPER["temperatures"],
    "batch_size": 128,
    "vi_epochs": 450,
    "vi_draws": 30,
    "sgd_epochs": 450,
}
PROOF = (
    "**This run is only a proof that the script works.** It is far too short to say anything "
    "about priors, temperatures or augmentation."
)


def svhn(folder):
    path = Path(folder).expanduser() / "test_32x32.mat"
    if not path.is_file():
        raise SystemExit(f"There is no {path}. Save SVHN's test file there, or leave --svhn out.")
    return torch.from_numpy(scipy.io.loadmat(path)["X"]).permute(3, 2, 0, 1) / 255


def mean_field(options):
    schedule = bk.schedules.Cyclical(1, options.vi_epochs, draws=options.vi_draws, burn_in=0)
    fixed = {"schedule": schedule, "batch_size": options.batch_size}

    def fit(bnn, train, *, seed, kl_weight):
        guide = bk.guides.mean_field(bnn)
        augment = bk.augment.flip_and_crop
        return bk.svi(guide, train, seed=seed, kl_weight=kl_weight, augment=augment, **fixed)

    return fit


def main():
    options = common.parse(__doc__, __file__, SMALL, PAPER, is_trial=True)
    ood = svhn(options.svhn)[: options.test_rows] if options.svhn else None
    everything, test, title = common.load("cifar10")
    train, test = (
        (common.standardised(x, everything[0]), y)
        for x, y in (common.first(everything, options.rows), common.first(test, options.test_rows))
    )
    torch.manual_seed(0)  # A guide starts at the net's weights, so stored cells depend on them.
    net = bk.nets.resnet20()
    shared = {
        "priors": {label: protocol.prior(label, net, options) for label in options.priors},
        "repeats": options.repeats,
        "ood": None if ood is None else common.standardised(ood, everything[0]),
    }
    sampled = protocol.sweep(
        *(net, train, test, options, "sgmcmc"),
        grid={
            "augment": {"none": None, "flip and crop": bk.augment.flip_and_crop},
            "temperature": options.temperatures,
        },
        method=protocol.sampler(options, batch_size=options.batch_size),
        baseline={"epochs": options.sgd_epochs, "batch_size": options.batch_size},
        **shared,
    )
    variational = protocol.sweep(
        *(net, train, test, options, "mean-field"),
        grid={"kl_weight": options.kl_weights},
        method=mean_field(options),
        baseline=False,
        **shared,
    )

    figure, (top, bottom) = common.panels(2, len(protocol.METRICS))
    figure.suptitle(f"ResNet20 on {title}" + ". Only a proof that it runs" * (not options.paper))
    parts = [
        *[PROOF] * (not options.paper),
        f"{title}: {len(train[1]):,} training rows in batches of {options.batch_size}, and "
        f"{len(test[1]):,} test rows. Repeats: {options.repeats}. "
        + ("OOD was not run, since --svhn was not given." if ood is None else "OOD: SVHN."),
        "## SG-MCMC",
        f"{protocol.describe(options)} SGD is one net, trained for {options.sgd_epochs} epochs.",
        *protocol.report(sampled, ["augment", "temperature"], top, "SG-MCMC"),
        "## Mean-field",
        f"{options.vi_epochs} epochs with augmentation, and {options.vi_draws} draws. `kl_weight` "
        "is the paper's λ.",
        *protocol.report(variational, ["kl_weight"], bottom, "mean-field"),
    ]
    common.write_page(options, "ResNet20 on CIFAR-10", parts, figure)


if __name__ == "__main__":
    main()
