"""The recipe for tables: the net, prior, likelihood and schedule that need no settings."""

import math
import time
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bnnkit import likelihoods, nets, priors
from bnnkit.likelihoods.base import Likelihood
from bnnkit.mcmc import sgmcmc
from bnnkit.mcmc.defaults import step_work
from bnnkit.model import BNN, lift
from bnnkit.posterior.samples import Samples
from bnnkit.runtime import choose_seed, seeded
from bnnkit.schedules import Cyclical

Task = Literal["regression", "classification"]

_CHAINS, _CYCLES, _BURN_IN, _DRAWS = 8, 22, 2, 3
_STEPS_PER_ROW, _MOST_STEPS = 100, 30_000  # of one chain
_FEWEST_STEPS = 10 * _CYCLES
_WORK = 2e12  # of all chains, in multiplications: about two CPU minutes
_FEWEST_AFFORDED = 5000  # full-batch steps. If the work buys fewer, minibatches get further.
_FEWEST_ROWS_FOR_NOISE_MODEL = 250
_MOST_TIES = 0.1  # the share of the rows that have the commonest target
_OF_ONE_RUN = {"schedule", "cycles", "until", "init", "lr", "mass"}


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

    Real targets take two runs. A net that predicts its own noise can call a hard region noisy and
    never learn it, so the first run fits the mean under one noise level, and the second goes on
    from there with a noise that varies.
    """
    seed, began = choose_seed(seed), time.monotonic()
    data = (x, y) if weights is None else (x, y, weights)

    def model(net: nn.Module | None, outputs: int, likelihood: Likelihood) -> BNN:
        with seeded(seed, torch.device("cpu")):
            net = default_net(x.shape[1], outputs) if net is None else net
        return lift(net, prior or default_prior(), likelihood)

    outputs = 1 if task == "regression" else int(y.max()) + 1
    bnn = model(net, outputs, likelihood or default_likelihood(task, y))
    options = {"seed": seed, "progress": progress} | options
    steps = _steps(bnn, len(x)) if net is None and not _OF_ONE_RUN & options.keys() else None
    if steps is None:
        return sgmcmc(bnn, data, **options)
    options = {"chains": _CHAINS, "batch_size": None} | options
    seconds = options.pop("max_time", None)
    if task != "regression" or not _may_vary_noise(y):
        return sgmcmc(bnn, data, **_length(steps, seconds, _CYCLES // 2), **options)

    half = {"schedule": Cyclical(_CYCLES, math.ceil(steps / 2 / _CYCLES), burn_in=_CYCLES - 1)}
    first = sgmcmc(bnn, data, **({"max_time": seconds / 2} if seconds else half), **_apart(options))
    if first.interrupted:
        return first
    varying = model(None, 2, likelihoods.Heteroscedastic(standardize=y))
    left = seconds and max(seconds - (time.monotonic() - began), 1e-3)
    start = _with_noise_output(first, varying, float(y.std(correction=0)))
    return sgmcmc(varying, data, init=start, **_length(steps / 2, left), **options)


def default_net(inputs: int, outputs: int) -> nn.Module:
    return nets.tabular(inputs, outputs)


def default_prior() -> priors.Prior:
    return priors.Auto(std=1.0)  # At He's scale, a deep net of tanh units starts nearly linear.


def default_likelihood(task: Task, y: Tensor) -> Likelihood:
    if task == "regression":
        return likelihoods.Gaussian(standardize=y)
    return likelihoods.Categorical()


def _steps(bnn: BNN, rows: int) -> int | None:
    """Of each chain, on all rows. None for a table that needs minibatches."""
    afforded = _WORK / (_CHAINS * step_work(bnn, rows))
    if afforded < _FEWEST_AFFORDED:
        return None
    return int(min(afforded, _STEPS_PER_ROW * rows, _MOST_STEPS))


def _length(steps: float, seconds: float | None, burn_in: int = _BURN_IN) -> dict[str, Any]:
    if seconds is not None:
        return {"max_time": seconds}
    cycles = _CYCLES - _BURN_IN + burn_in
    epochs = math.ceil(max(steps, _FEWEST_STEPS) / cycles)
    return {"schedule": Cyclical(cycles, epochs, burn_in=burn_in, draws=_DRAWS)}


def _may_vary_noise(y: Tensor) -> bool:
    """Few rows cannot tell how the noise varies, and on repeated targets it would shrink to 0."""
    commonest = int(y.unique(return_counts=True)[1].max())
    return len(y) >= _FEWEST_ROWS_FOR_NOISE_MODEL and commonest <= _MOST_TIES * len(y)


def _apart(options: dict[str, Any]) -> dict[str, Any]:
    """The first run's checkpoint lies beside the second's."""
    if options.get("checkpoint") is None:
        return options
    path = Path(options["checkpoint"])
    return options | {"checkpoint": path.with_stem(f"{path.stem}.start")}


def _with_noise_output(first: Samples, varying: BNN, y_std: float) -> Samples:
    """Each chain's last draw, with a second output that gives every row the noise of that draw."""
    last = {name: draws[:, -1:] for name, draws in first.weights.items()}
    noise = last.pop("log_noise").exp() / y_std
    weight, bias = last["head.weight"], last["head.bias"]
    last["head.weight"] = torch.cat([weight, torch.zeros_like(weight)], dim=2)
    last["head.bias"] = torch.cat([bias, noise + (-(-noise).expm1()).log()], dim=2)
    shapes = {name: site.shape for name, site in varying.sites.items()}
    # A prior may have a scale for each weight of the head.
    return Samples(varying, {n: w.expand(-1, -1, *shapes[n]) for n, w in last.items()})
