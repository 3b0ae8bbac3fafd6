"""Scores a sampler's draws on the digits: how soon they predict well, and how well they mix."""

from functools import partial

import numpy as np
import torch

from bnnkit import datasets
from bnnkit.diagnostics.mixing import arviz_statistic
from timing.problems import Problem
from timing.turns import Result

# A much longer step lets minibatch noise heat the chains.
PROBLEM = Problem("digits", per_epoch=11, lr=0.03, prior_std=0.2)
DRAWS, EPOCHS_APART = 200, 4
GOAL_NLL = 0.2

_PROBE_ROWS = 40


def score(run: Result, epochs_apart: int, draws_for_ess: int) -> Result:
    """`run` with its "weights", {name: [chains, draws, ...]}, replaced by figures."""
    weights = {name: torch.from_numpy(value) for name, value in run["weights"].items()}
    x, y = datasets.digits().test
    forward = torch.vmap(partial(torch.func.functional_call, PROBLEM.net, args=x))
    log_probs = torch.vmap(forward)(weights).log_softmax(-1)  # [chains, draws, rows, classes]
    chains, draws = log_probs.shape[:2]
    probs = log_probs[:, :, torch.arange(len(y)), y].exp().mean(0)

    def nll_after(count: int) -> float:
        return float(-probs[count // 2 : count].mean(0).log().mean())

    reached = next((n for n in range(1, draws + 1) if nll_after(n) <= GOAL_NLL), None)
    burn_in, steps_apart = draws // 3, epochs_apart * PROBLEM.per_epoch
    probes = log_probs[:, burn_in:, :_PROBE_ROWS].flatten(2).numpy()
    ess = float(np.median(arviz_statistic("ess", probes, method="bulk")))
    ess_per_draw, seconds_per_draw = ess / (draws - burn_in), run["seconds"] / draws
    size = sum(site.size for site in PROBLEM.bnn.sites.values())
    figures = {key: value for key, value in run.items() if key != "weights"} | {
        "steps": draws * steps_apart,
        "steps_to_goal": reached and reached * steps_apart,
        "seconds_to_goal": reached and reached * seconds_per_draw,
        "nll": nll_after(draws),
        "log_prior": float(PROBLEM.bnn.log_prior(weights)[:, draws // 2 :].mean()) / size,
    }
    if draws < draws_for_ess:  # A shorter run would show a higher ESS per step.
        return figures
    return figures | {
        "ess": ess,
        "ess_per_1000_steps": 1000 * ess_per_draw / steps_apart / chains,
        "ess_per_second": ess_per_draw / seconds_per_draw,
    }
