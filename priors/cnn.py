"""Do priors with correlated taps help a small CNN?"""

import common
import protocol

import bnnkit as bk

SMALL = {
    "data": ["fashion_mnist"],
    "rows": 10_000,
    "priors": ["Gaussian", "Matern"],
    # The paper's scales grow as a net narrows, and a short chain would never fill them.
    "scales": "he",
    "variance": 1.0,
    "channels": 8,
    "depth": 3,
    "activation": "relu",
    "temperatures": [0.1, 1.0],
    "repeats": 3,
    "chains": 2,
    "cycles": 4,
    "burn_in": 1,
    "epochs": 5,
    "explore": 0.0,
    "draws": 1,
    "lr": 0.01,
    "momentum": 0.98,
    "sgd_epochs": 10,
}
PAPER = protocol.PAPER | {
    "data": ["mnist", "fashion_mnist"],
    "rows": 60_000,
    "priors": list(protocol.FAMILIES),
    "channels": 64,
    "sgd_epochs": 450,
}


def main():
    options = common.parse(__doc__, __file__, SMALL, PAPER, is_trial=True)
    net = bk.nets.cnn(channels=options.channels, depth=options.depth, activation=options.activation)
    priors = {label: protocol.prior(label, net, options) for label in options.priors}
    title = f"A CNN of {options.depth} layers, {options.channels} wide, with {options.activation}"
    protocol.temper_on_digits_and_clothes(title, net, lambda *_: priors, options)


if __name__ == "__main__":
    main()
