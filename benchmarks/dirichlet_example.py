"""The Dirichlet calibration example of probly: an overconfident residual MLP on 4,096 MNIST images.

    BNNKIT_DATA=folder python benchmarks/dirichlet_example.py

Each method is fitted on the first half of the test set and scored on the second. The example
publishes NLL 0.1645 -> 0.1418, classwise ECE 0.0052 -> 0.0046 and Brier 0.0558 -> 0.0605.
"""

import argparse
import time

import pandas as pd
import torch
from torch import Tensor, nn

from bnnkit import calibration, datasets, metrics

SCORES = (metrics.accuracy, metrics.nll, metrics.brier, metrics.ece, metrics.classwise_ece)
METHODS = (calibration.temperature, calibration.vector, calibration.dirichlet)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def train(x: Tensor, y: Tensor, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    blocks = [Block(256) for _ in range(12)]
    net = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), *blocks, nn.Linear(256, 10))
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
    for _ in range(30):
        for batch in torch.randperm(len(x)).split(256):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
            optimizer.step()
    return net.requires_grad_(False)


def compare(probs: Tensor, y: Tensor) -> pd.DataFrame:
    (probs_fit, probs_test), (y_fit, y_test) = probs.chunk(2), y.chunk(2)

    def scores(p: Tensor) -> dict[str, float]:
        return {score.__name__: score(p, y_test) for score in SCORES}

    rows = {"none": scores(probs_test)}
    for method in METHODS:
        start = time.perf_counter()
        calibrator = method(probs_fit, y_fit)
        seconds = time.perf_counter() - start
        rows[method.__name__] = scores(calibrator(probs_test)) | {"seconds": seconds}
    return pd.DataFrame(rows).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--download", action="store_true", help="fetch MNIST if it is missing")
    (x, y), (x_test, y_test) = datasets.mnist(download=parser.parse_args().download)
    tables = []
    for seed in range(3):
        net = train(x[:4096], y[:4096], seed)
        tables.append(compare(net(x_test).double().softmax(-1), y_test))
        print(f"Seed {seed}\n{tables[-1].round(4).to_string(na_rep='')}\n", flush=True)
    mean = sum(tables) / len(tables)
    mean["nll change %"] = 100 * (mean["nll"] / mean.loc["none", "nll"] - 1)
    print(f"Mean of {len(tables)} seeds\n{mean.round(4).to_string(na_rep='')}")


if __name__ == "__main__":
    main()
