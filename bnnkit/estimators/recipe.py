"""The recipe for tables: the net, prior, likelihood and schedule that need no settings."""

import math
import time
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bnnkit import likelihoods, nets, priors
from bnnkit.evaluation import evaluate
from bnnkit.files import Stored, read_stored, write_stored
from bnnkit.likelihoods.base import Likelihood
from bnnkit.mcmc import sgmcmc
from bnnkit.mcmc.defaults import step_work
from bnnkit.model import BNN, lift
from bnnkit.posterior.samples import Samples
from bnnkit.runtime import choose_seed, seeded
from bnnkit.schedules import Cyclical

Task = Literal["regression", "classification"]

_CHAINS, _KEPT_CYCLES, _DRAWS, _SHORTEST_CYCLE = 8, 20, 3, 10
_STEPS_PER_ROW, _MOST_STEPS = 70, 24_000  # of one chain
_WORK = 1.2e12  # of all chains, in multiplications: about two CPU minutes
_FEWEST_AFFORDED = 5000  # full-batch steps. If the work buys fewer, minibatches get further.
_FEWEST_ROWS_FOR_NOISE_MODEL, _FEWEST_SECONDS_FOR_PILOTS = 150, 15
_HELD_OUT = 0.15
_PILOT, _PILOT_TIME = 1 / 3, 0.2  # the shares of the steps, or of max_time, that each pilot takes
_MARGIN = 0.05  # nats a row that varying noise must gain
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

    No noise model is best everywhere: a net that predicts its own noise can call a hard region
    noisy and never learn it. So both models get a pilot run, and the one that better predicts some
    held-out rows goes on with all rows. If that is the varying noise, half its chains start from
    the other pilot, which has had to fit the hard regions.
    """
    seed, began = choose_seed(seed), time.monotonic()
    data = (x, y) if weights is None else (x, y, weights)

    def model(outputs: int, likelihood: Likelihood) -> BNN:
        with seeded(seed, torch.device("cpu")):
            module = default_net(x.shape[1], outputs) if net is None else net
        return lift(module, prior or default_prior(), likelihood)

    outputs = 1 if task == "regression" else int(y.max()) + 1
    bnn = model(outputs, likelihood or default_likelihood(task, y))
    options = {"seed": seed, "progress": progress} | options
    options = {n: v for n, v in options.items() if v is not None or n not in _OF_ONE_RUN}
    steps = _steps(bnn, len(x)) if net is None and not _OF_ONE_RUN & options.keys() else None
    if steps is None:
        return sgmcmc(bnn, data, **options)
    options = {"chains": _CHAINS, "batch_size": None} | options
    seconds = options.pop("max_time", None)
    is_hurried = seconds is not None and seconds < _FEWEST_SECONDS_FOR_PILOTS
    has_random_head = {"head.weight", "head.bias"} <= bnn.sites.keys()  # to predict noise with
    checkpoint = options.get("checkpoint")
    is_resumed = checkpoint is not None and Path(checkpoint).expanduser().exists()

    def main_run(best: dict[str, Tensor], spent: float) -> Samples:
        start = Samples.of_run(bnn if "log_noise" in best else varying(), best, "pilot runs", {})
        length = _length((1 - _PILOT) * steps, seconds and max(seconds - spent, 1e-3))
        return sgmcmc(start.bnn, data, init=start, **length, **options)

    def varying() -> BNN:
        return model(2, likelihoods.Heteroscedastic(standardize=y))

    shapes = {name: list(site.shape) for name, site in bnn.sites.items()}
    if is_resumed and _beside(checkpoint, "start").exists():
        stored = read_stored(_beside(checkpoint, "start"))
        if stored.header["shapes"] == shapes:  # Else the checkpoint will say what differs.
            return main_run(stored.tensors, stored.header["seconds"])
    has_pilots = task == "regression" and has_random_head and _may_vary_noise(y)
    if is_resumed or is_hurried or not has_pilots:
        return sgmcmc(bnn, data, **_length(steps, seconds, burn_in=_KEPT_CYCLES // 2), **options)

    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    held, used = order.tensor_split([round(_HELD_OUT * len(x))])
    length = _length(_PILOT * steps, seconds and _PILOT_TIME * seconds, burn_in=6, kept=2)
    starts, losses, held_weights = [], [], None if weights is None else weights[held]
    for number, candidate in enumerate([bnn, varying()]):
        rows = tuple(each[used] for each in data)
        pilot = sgmcmc(candidate, rows, **length, **_of_pilot(options, number))
        if pilot.interrupted:
            return pilot
        losses.append(evaluate(pilot.predict(x[held]), y[held], weights=held_weights)["nll"])
        starts.append(_better_half(pilot))
    if losses[1] + _MARGIN < losses[0]:
        starts[0] = _with_noise_output(starts[0], pilot.bnn, float(y.std(correction=0)))
    else:
        starts[1] = starts[0]
    best = {name: torch.cat([each[name] for each in starts]) for name in starts[0]}
    spent = time.monotonic() - began
    if checkpoint is not None:  # Under max_time, the pilots would not end in the same place twice.
        header = {"seconds": spent, "shapes": shapes}
        write_stored(_beside(checkpoint, "start"), Stored("checkpoint-start", best, header))
    return main_run(best, spent)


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


def _length(
    steps: float, seconds: float | None, burn_in: int = 2, kept: int = _KEPT_CYCLES
) -> dict[str, Any]:
    if seconds is not None:
        return {"max_time": seconds}
    epochs = max(_SHORTEST_CYCLE, math.ceil(steps / (burn_in + kept)))
    return {"schedule": Cyclical(burn_in + kept, epochs, burn_in=burn_in, draws=_DRAWS)}


def _may_vary_noise(y: Tensor) -> bool:
    """Few rows cannot tell how the noise varies, and on repeated targets it would shrink to 0."""
    commonest = int(y.unique(return_counts=True)[1].max())
    return len(y) >= _FEWEST_ROWS_FOR_NOISE_MODEL and commonest <= _MOST_TIES * len(y)


def _of_pilot(options: dict[str, Any], number: int) -> dict[str, Any]:
    """A pilot run has starts and a checkpoint of its own."""
    own = options | {"seed": options["seed"] ^ (number + 1)}
    if options.get("checkpoint") is not None:
        own["checkpoint"] = _beside(options["checkpoint"], f"pilot{number}")
    return own


def _beside(checkpoint: Any, name: str) -> Path:
    path = Path(checkpoint).expanduser()
    return path.with_stem(f"{path.stem}.{name}")


def _better_half(pilot: Samples) -> dict[str, Tensor]:
    """The last draws of the chains that fit best, as some are slow to find the fine structure."""
    fits = pilot.stats.get("log_likelihood", torch.zeros(pilot.chains, 1)).mean(1)
    kept = min(pilot.chains, max(2, math.ceil(pilot.chains / 2)))  # R-hat needs starts that differ.
    best = fits.topk(kept).indices.tolist()
    return {name: draws[best, -1:] for name, draws in pilot.weights.items()}


def _with_noise_output(last: dict[str, Tensor], varying: BNN, y_std: float) -> dict[str, Tensor]:
    """With a second output, whose softplus gives every row the noise of the draw."""
    noise, weight = last["log_noise"].exp() / y_std, last["head.weight"]
    last = last | {
        "head.weight": torch.cat([weight, torch.zeros_like(weight)], dim=2),
        "head.bias": torch.cat([last["head.bias"], noise + (-(-noise).expm1()).log()], dim=2),
    }
    # A prior may have a scale for each weight of the head.
    return {name: last[name].expand(-1, -1, *site.shape) for name, site in varying.sites.items()}
