"""Λ, the expected curvature of each likelihood in the net's logits or raw outputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bnnkit.likelihoods import Bernoulli, Categorical, Gaussian, Heteroscedastic
from bnnkit.likelihoods.base import Likelihood


@dataclass(frozen=True)
class Fisher:
    """Λ = diag(d) for each run of outputs along the last dimension, or diag(d) - d d' (softmax)."""

    d: Tensor  # [rows, positions, width]
    is_softmax: bool = False

    def roots(self) -> Iterator[Tensor]:
        """One tensor r like `d` per output of a row, with Σ r r' = Λ."""
        sqrt = self.d.sqrt()
        for position in range(self.d.shape[1]):
            for column in range(self.d.shape[2]):
                root, scale = torch.zeros_like(self.d), sqrt[:, position, column]
                root[:, position, column] = scale
                if self.is_softmax:
                    root[:, position] -= scale.unsqueeze(1) * self.d[:, position]
                yield root

    def diagonal(self) -> Tensor:
        d = self.d.flatten(0, 1)
        return d * (1 - d) if self.is_softmax else d

    def total(self) -> Tensor:
        """Σ Λ over rows and positions."""
        d = self.d.flatten(0, 1)
        return d.sum(0).diag() - d.T @ d if self.is_softmax else d.sum(0).diag()


def on_logits(likelihood: Likelihood) -> Likelihood:
    """The same likelihood for the quantities that are linearised: never probabilities."""
    if isinstance(likelihood, Categorical | Bernoulli):
        return replace(likelihood, outputs="logits")
    if isinstance(likelihood, Gaussian | Heteroscedastic):
        return likelihood
    raise TypeError(
        f"Laplace needs the curvature of the likelihood, and knows none for "
        f"{type(likelihood).__name__}. Use one of bk.likelihoods."
    )


def fisher_of(likelihood: Likelihood, outputs: Tensor, log_noise: Tensor | None) -> Fisher:
    """In float64, because a confident net's 1 - p is lost in float32."""
    f = outputs.double()
    if isinstance(likelihood, Categorical):
        return Fisher(in_runs(f.softmax(-1)), is_softmax=True)
    if isinstance(likelihood, Bernoulli):
        return Fisher(in_runs(f.sigmoid() * (-f).sigmoid()))
    assert isinstance(likelihood, Gaussian | Heteroscedastic)
    mean, noise = likelihood.moments(f, log_noise)
    precision = (f.new_tensor(likelihood.scaling.std) / noise).square().expand_as(mean)
    if isinstance(likelihood, Heteroscedastic):
        slope = f.chunk(2, dim=-1)[1].sigmoid()  # of the softplus
        precision = torch.cat([precision, 2 * slope.square() * precision], dim=-1)
    return Fisher(in_runs(precision))


def in_runs(outputs: Tensor) -> Tensor:
    """Outputs of any shape as [rows, positions, width]."""
    return outputs.reshape(len(outputs), -1, outputs.shape[-1] if outputs.ndim > 1 else 1)
