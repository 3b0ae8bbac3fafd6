"""The SWAG example of probly: a 784-256-256-10 net on MNIST.

    BNNKIT_DATA=folder python benchmarks/swag_example.py

SGD at 0.05 with momentum 0.9 and no weight decay, batches of 256, 10 epochs, a snapshot after each
of the last 5, and 30 draws. The example publishes 98.0% for both SWAG and SWA.
"""

import argparse

import pandas as pd
import torch
from torch import nn

import bnnkit as bk


def fresh_net(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 256),
        nn.ReLU(),
        nn.Linear(256, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--download", action="store_true", help="fetch MNIST if it is missing")
    train, (x_test, y_test) = bk.datasets.mnist(download=parser.parse_args().download)
    tables = []
    for seed in range(3):
        swag = bk.swag(
            bk.lift(fresh_net(seed)),
            train,
            epochs=10,
            burn_in=5,
            lr=0.05,
            batch_size=256,
            prior_weight=0,
            seed=seed,
        )
        fits = {"last iterate": swag.last, "SWA": swag.swa, "SWAG": swag}
        scores = {k: bk.evaluate(fit.predict(x_test, seed=seed), y_test) for k, fit in fits.items()}
        tables.append(pd.DataFrame(scores).T)
        print(f"Seed {seed}\n{tables[-1].round(4)}\n", flush=True)
    print(f"Mean of {len(tables)} seeds\n{(sum(tables) / len(tables)).round(4)}")


if __name__ == "__main__":
    main()
