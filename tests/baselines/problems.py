"""Small problems with known answers."""

import torch
from torch import nn

import bnnkit as bk


def line(rows=60, noise=0.5):
    x = torch.randn(rows, 3, dtype=torch.float64)
    return x, x @ x.new_tensor([1.0, -2.0, 0.5]) + noise * torch.randn(rows, dtype=x.dtype)


def linear_model(prior_std=1.0, **likelihood):
    net = nn.Linear(3, 1, bias=False).double()
    return bk.lift(net, bk.priors.Gaussian(prior_std), bk.likelihoods.Gaussian(**likelihood))


def spirals(rows):
    """Three arms, which no linear net separates."""
    y, radius = torch.arange(rows) % 3, 0.3 + 1.7 * torch.rand(rows)
    angle = 2.094 * y + 2 * radius + 0.2 * torch.randn(rows)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), y


def mlp(inputs=2, outputs=3, width=32):
    layers = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def accuracy(posterior, x, y):
    return bk.evaluate(posterior.predict(x, seed=0), y)["accuracy"]
