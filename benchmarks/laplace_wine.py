"""Laplace on Wine Quality, around a 13-20-20-3 tanh net that Adam has trained for 1,000 epochs.

    BNNKIT_DATA=folder python benchmarks/laplace_wine.py

Each seed has its own split and start. Over-training flatters any calibration, so a net that is
stopped early, by a tenth of the training rows, stands beside it.
"""

import argparse
import copy
import math
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

import bnnkit as bk

Pair = tuple[Tensor, Tensor]

EPOCHS = 1000
PATIENCE = 30
VARIANTS: dict[str, dict[str, Any]] = {
    "Laplace, defaults": {},
    "Laplace, adjust=False": {"adjust": False},
    "Laplace, last layer": {"subset": "last_layer"},
    "Laplace, last layer, probit, adjust=False": {
        "subset": "last_layer",
        "link": "probit",
        "adjust": False,
    },
}


def train(data: Pair, seed: int, validation: Pair | None = None) -> nn.Module:
    torch.manual_seed(seed)
    net = nn.Sequential(
        nn.Linear(13, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 3)
    )
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3, fused=True)
    best, best_loss, best_epoch = net, math.inf, 0
    for epoch in range(EPOCHS):
        for batch in torch.randperm(len(data[0])).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(data[0][batch]), data[1][batch]).backward()
            optimizer.step()
        if validation is not None:
            loss = nn.functional.cross_entropy(net(validation[0]), validation[1]).item()
            if loss < best_loss:
                best, best_loss, best_epoch = copy.deepcopy(net), loss, epoch
            elif epoch - best_epoch >= PATIENCE:
                break
    return best


def compare(seed: int, download: bool) -> pd.DataFrame:
    (x, y), (x_test, y_test) = bk.datasets.wine(download=download, seed=seed)

    def scores(probs: Tensor) -> dict[str, float]:
        metrics = (bk.metrics.accuracy, bk.metrics.nll, bk.metrics.ece)
        return {metric.__name__: metric(probs, y_test) for metric in metrics}

    def laplace(net: nn.Module, data: Pair, **options: Any) -> dict[str, float]:
        bnn = bk.lift(nn.Sequential(net, nn.Softmax(-1)), likelihood=likelihood)
        return scores(bk.guides.laplace(bnn, data, **options).predict(x_test, seed=0).probs)

    likelihood = bk.likelihoods.Categorical(outputs="probs")
    net = train((x, y), seed)
    rows = {"plain, 1,000 epochs": scores(net(x_test).detach().softmax(-1))}
    rows |= {name: laplace(net, (x, y), **options) for name, options in VARIANTS.items()}
    held = len(x) // 10
    early = train((x[held:], y[held:]), seed, validation=(x[:held], y[:held]))
    rows["plain, stopped early"] = scores(early(x_test).detach().softmax(-1))
    rows["Laplace around it, defaults"] = laplace(early, (x[held:], y[held:]))
    return pd.DataFrame(rows).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--download", action="store_true", help="fetch the data if it is missing")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tables = []
    for seed in range(options.seeds):
        tables.append(compare(seed, options.download))
        print(f"Seed {seed}\n{tables[-1].round(3)}\n", flush=True)
    print(f"Mean of {len(tables)} seeds\n{(sum(tables) / len(tables)).round(3)}")


if __name__ == "__main__":
    main()
