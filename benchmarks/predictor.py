"""The predictor's time for one row, beside a hand-written batched module and `predict`.

OMP_NUM_THREADS=1 python benchmarks/predictor.py
"""

import statistics
import time

import torch
from torch import nn

import bnnkit as bk

DRAWS, INPUTS, WIDTH = 80, 13, 50  # 751 weights
CALLS, ROUNDS = 200, 9


class ByHand(nn.Module):
    def __init__(self, weights, y):
        super().__init__()
        self.w1, self.w2 = (weights[f"{layer}.weight"].mT.contiguous() for layer in (0, 2))
        self.b1, self.b2 = (weights[f"{layer}.bias"][:, None] for layer in (0, 2))
        self.noise, self.centre, self.scale = weights["log_noise"].exp(), y.mean(), y.std(False)

    def forward(self, x):
        hidden = torch.baddbmm(self.b1, x.expand(DRAWS, -1, -1), self.w1).relu()
        return torch.baddbmm(self.b2, hidden, self.w2) * self.scale + self.centre

    def moments(self, x):
        means = self(x)
        return means.mean(0), (means.var(0, correction=0) + self.noise.square().mean()).sqrt()


def milliseconds(function, x):
    start = time.process_time()
    for _ in range(CALLS):
        function(x)
    return 1000 * (time.process_time() - start) / CALLS


def main():
    torch.manual_seed(0)
    x, y = torch.randn(1, INPUTS), 5 + 3 * torch.randn(100)
    net = nn.Sequential(nn.Linear(INPUTS, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
    bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian(standardize=y))
    samples = bk.Samples(bnn, {name: site.sample((1, DRAWS)) for name, site in bnn.sites.items()})
    predictor = samples.predictor()

    def predict(x):
        prediction = samples.predict(x)
        return prediction.mean, prediction.std

    by_hand = ByHand(samples.to_pyro(), y)
    compare({"draws by hand": by_hand, "predictor(x)": predictor}, x)
    moments = {"predictor.moments(x)": lambda x: predictor.moments(x), "predict(x)": predict}
    compare({"moments by hand": by_hand.moments, **moments}, x)


def compare(ways, x):
    first, *others = (function(x) for function in ways.values())
    for result in others:
        torch.testing.assert_close(result, first)
    rounds = [[milliseconds(function, x) for function in ways.values()] for _ in range(ROUNDS)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, taken in zip(ways, times, strict=True):
        print(f"{name:22} {taken:.3f} ms, {taken / times[0]:.1f} times")


if __name__ == "__main__":
    main()
