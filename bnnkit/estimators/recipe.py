"""The recipe for tables: the net, prior, likelihood and sampler that need no settings."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from bnnkit import likelihoods, nets, priors
from bnnkit.likelihoods.base import Likelihood
from bnnkit.mcmc import sgmcmc
from bnnkit.model import lift
from bnnkit.posterior.samples import Samples
from bnnkit.runtime import choose_seed, seeded

Task = Literal["regression", "classification"]


def fit_table(
    x: Tensor,
    y: Tensor,
    *,
    task: Task,
    weights: Tensor | None = None,
    net: nn.Module | None = None,
    prior: Any = None,
    likelihood: Likelihood | None = None,
    seed: int | None = None,
    progress: bool = False,
    **options: Any,
) -> Samples:
    """Sample a net for standardised inputs, and y in its own units or as class indices.

    What is given replaces the recipe's own choice. A `likelihood` comes with a `net` that suits it.
    `weights` are those of the rows, and `options` go to `sgmcmc`.
    """
    seed = choose_seed(seed)
    if net is None:
        with seeded(seed, torch.device("cpu")):
            net = default_net(x.shape[1], 1 if task == "regression" else int(y.max()) + 1)
    bnn = lift(net, prior or default_prior(), likelihood or default_likelihood(task, y))
    data = (x, y) if weights is None else (x, y, weights)
    return sgmcmc(bnn, data, seed=seed, progress=progress, **options)


def default_net(inputs: int, outputs: int) -> nn.Module:
    return nets.fcnn(inputs, outputs, width=30, depth=2, activation="tanh")


def default_prior() -> priors.Prior:
    return priors.Hierarchical(priors.Gaussian())


def default_likelihood(task: Task, y: Tensor) -> Likelihood:
    if task == "regression":
        return likelihoods.Gaussian(standardize=y)
    return likelihoods.Categorical()
