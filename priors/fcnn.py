"""Do heavy-tailed priors help a dense net, and do they remove its cold-posterior effect?

"fitted" is `bk.fit_priors` of nets that SGD trained on the same rows.
"""

import math
from dataclasses import replace

import common
import protocol

import bnnkit as bk

SMALL = {
    "data": ["mnist", "fashion_mnist"],
    "rows": 60_000,
    "priors": ["Gaussian", "Laplace", "Student-t", "fitted"],
    "scales": "paper",
    "variance": 1.0,
    "depth": 3,
    "activation": "relu",
    "temperatures": [0.01, 0.1, 1.0],
    "repeats": 2,
    "chains": 2,
    "cycles": 7,
    "burn_in": 1,
    "epochs": 8,
    "explore": 0.0,
    "draws": 1,
    "lr": 0.005,
    "momentum": 0.994,
    "sgd_members": 3,
    "sgd_epochs": 20,
}
PAPER = protocol.PAPER | {"sgd_members": 5, "sgd_epochs": 450}


def fitted(net, name, train, options):
    shape = options.depth, options.activation
    kind = "fcnn" if shape == (3, "relu") else "fcnn-{}-{}".format(*shape)
    size = {"members": options.sgd_members, "epochs": options.sgd_epochs}
    rules = bk.fit_priors(common.train_by_sgd(net, train, options, f"{kind}-{name}", **size))
    gain = math.sqrt(options.variance)
    return {key: replace(p, gain=gain) if "weight" in key else p for key, p in rules.items()}


def main():
    options = common.parse(__doc__, __file__, SMALL, PAPER, is_trial=True)
    net = bk.nets.fcnn(depth=options.depth, activation=options.activation)

    def priors_for(name, train):
        return {
            label: fitted(net, name, train, options)
            if label == "fitted"
            else protocol.prior(label, net, options)
            for label in options.priors
        }

    title = f"A dense net of {options.depth} layers, 100 wide, with {options.activation}"
    protocol.temper_on_digits_and_clothes(title, net, priors_for, options)


if __name__ == "__main__":
    main()
