"""An estimator's options to a fitted posterior."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bnnkit import guides, nets, priors
from bnnkit.baselines import mc_dropout, swag, train
from bnnkit.checks import check_choice
from bnnkit.estimators import recipe
from bnnkit.likelihoods.base import Likelihood
from bnnkit.model import BNN, lift
from bnnkit.posterior.base import Posterior
from bnnkit.runtime import seeded
from bnnkit.variational import svi

Method = Callable[..., Posterior]


def _svi(guide: Callable[[BNN], Any], bnn: BNN, data: Any, **options: Any) -> Posterior:
    return svi(guide(bnn), data, **options)


def _laplace(bnn: BNN, data: Any, seed: int, progress: bool, **options: Any) -> Posterior:
    centre = train(bnn, data, seed=seed, progress=progress, **options)
    return guides.laplace(bnn, data, at=centre, seed=seed, device=options.get("device"))


def _mc_dropout(bnn: BNN, data: Any, **options: Any) -> Posterior:
    return mc_dropout(train(bnn, data, **options))


_OTHER_METHODS: dict[str, Method] = {
    "mean-field": partial(_svi, guides.mean_field),
    "low-rank": partial(_svi, guides.low_rank),
    "rank1": partial(_svi, guides.rank1),
    "laplace": _laplace,
    "swag": swag,
    "map": train,
    "ensemble": partial(train, members=5),
    "mc-dropout": _mc_dropout,
}


def check_method(method: str | Method, likelihood: Any, task: recipe.Task) -> None:
    if not callable(method):
        check_choice("method", method, ["sgmcmc", *_OTHER_METHODS])
    if likelihood is not None and not isinstance(likelihood, Likelihood):
        raise TypeError(f"likelihood must be one of bk.likelihoods, got {likelihood!r}.")
    if likelihood is not None and likelihood.task != task:
        other = "BNNClassifier" if task == "regression" else "BNNRegressor"
        raise ValueError(f"{likelihood} is a likelihood for {likelihood.task}. Use bk.{other}.")


def fit_posterior(
    x: Tensor,
    y: Tensor,
    weights: Tensor | None,
    task: recipe.Task,
    *,
    net: Any,
    prior: Any,
    likelihood: Likelihood | None,
    method: str | Method,
    seed: int,
    **options: Any,
) -> Posterior:
    if likelihood is not None and likelihood.is_unscaled:
        likelihood = dataclasses.replace(likelihood, standardize=y)  # type: ignore[type-var]
    init = options.get("init")
    if likelihood is None and isinstance(init, Posterior) and init.bnn.likelihood.task == task:
        likelihood = init.bnn.likelihood  # The recipe chose it, and the net's outputs with it.
    if net is not None or likelihood is not None or method != "sgmcmc":
        likelihood = likelihood or recipe.default_likelihood(task, y)
        with seeded(seed, torch.device("cpu")):
            net = _build(net, method, x.shape[1], _outputs(likelihood, y))
    if method == "sgmcmc":
        model = {"net": net, "prior": prior, "likelihood": likelihood}
        return recipe.fit_table(x, y, task=task, weights=weights, **model, seed=seed, **options)
    assert likelihood is not None
    # The other methods cannot infer a prior's scales, or underfit when they try.
    default = recipe.default_prior() if callable(method) else priors.Gaussian()
    fit = method if callable(method) else _OTHER_METHODS[method]
    data = (x, y) if weights is None else (x, y, weights)
    return fit(lift(net, prior or default, likelihood), data, seed=seed, **options)


def _outputs(likelihood: Likelihood, y: Tensor) -> int:
    """The width of the outputs from which the likelihood explains one target."""
    if likelihood.task == "regression":
        return next((k for k in range(1, 9) if likelihood.target_shape((1, k))[1:] == (1,)), 1)
    classes = int(y.max()) + 1
    return 1 if likelihood.log_probs(torch.zeros(1, 1)).shape == (1, classes) else classes


def _build(net: Any, method: str | Method, inputs: int, outputs: int) -> nn.Module:
    if net is None and method == "mc-dropout":
        return nets.fcnn(inputs, outputs, width=50, dropout=0.1)
    if net is None:
        return recipe.default_net(inputs, outputs)
    if not callable(net):
        raise TypeError(f"net must be a module, or a function of (inputs, outputs), got {net!r}.")
    if not isinstance(net, nn.Module):
        return net(inputs, outputs)
    first = next((layer for layer in net.modules() if not any(layer.children())), None)
    if (
        isinstance(net, nn.Sequential | nn.Linear)
        and getattr(first, "in_features", inputs) != inputs
    ):
        raise ValueError(
            f"The encoded table has {inputs} inputs, and the net starts with {first}. Pass a "
            "function that builds it: net=lambda inputs, outputs: nn.Sequential(...)."
        )
    return net
