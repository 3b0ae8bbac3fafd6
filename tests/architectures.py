"""Small nets of every kind, each with inputs that suit it and three outputs."""

from types import SimpleNamespace

import torch
from torch import nn


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.rnn = kind(2, 3, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 8, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.layer(self.embed(x)).mean(1))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(3, 4)
        self.head = nn.Linear(4, 3, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.embed(x).tanh().mean(1))


class Residual(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.blocks = nn.ModuleDict({"inner": nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 3)])})

    def forward(self, x):
        first, second = self.blocks["inner"]
        x = nn.functional.relu(x, inplace=self.in_place)
        hidden = first(x)
        return second(hidden.add_(x).relu_() if self.in_place else (hidden + x).relu())


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x):
        return self.layer(x) * (2 if self.layer.bias.sum() > 0 else 1)


class SeveralInputs(nn.Module):
    """With the habits of Hugging Face models."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 2)
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(4, 3)

    def forward(self, ids, mask, counts):
        mask = mask.to(next(self.parameters()).dtype)
        pooled = (self.embed(ids) * mask.unsqueeze(-1)).sum(1)
        return SimpleNamespace(logits=self.head(torch.cat([pooled, counts], dim=1)))


def dense():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def with_dropout(outputs=3):
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Dropout(), nn.Linear(5, outputs))


def normalised():
    layers = nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.LayerNorm(5), nn.Linear(5, 3)
    return nn.Sequential(*layers)


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 4, (3, 1)),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 2, stride=2, groups=4),
        nn.ConvTranspose2d(4, 2, 2),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(2, 3),
    )


def used_twice():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(4, 3))


def _vectors(rows):
    return torch.randn(rows, 4)


def _several(rows):
    return {
        "ids": torch.randint(5, (rows, 6)),
        "mask": torch.rand(rows, 6) > 0.3,
        "counts": torch.randint(3, (rows, 2)).float(),
    }


ARCHITECTURES = {
    "dense": (dense, _vectors),
    "normalised": (normalised, _vectors),
    "convolutional": (convolutional, lambda rows: torch.randn(rows, 2, 5, 4)),
    "lstm": (Recurrent, lambda rows: torch.randn(rows, 4, 2)),
    "gru": (lambda: Recurrent(nn.GRU), lambda rows: torch.randn(rows, 4, 2)),
    "attention": (Attention, lambda rows: torch.randint(7, (rows, 5))),
    "tied": (Tied, lambda rows: torch.randint(3, (rows, 5))),
    "used twice": (used_twice, _vectors),
    "in place": (lambda: Residual(in_place=True), _vectors),
    "branching": (Branching, _vectors),
    "several inputs": (SeveralInputs, _several),
}


def example(name, rows=12):
    """A net, its inputs, and labels."""
    build, inputs = ARCHITECTURES[name]
    return build(), inputs(rows), torch.arange(rows) % 3


def call(net, x):
    result = net(**x) if isinstance(x, dict) else net(x.clone())
    return getattr(result, "logits", result)
