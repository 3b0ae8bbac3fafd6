"""bnnkit, through its public calls only."""

import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import bnnkit as bk
from timing.problems import BATCH, MOMENTUM, Problem
from timing.stepping import summary
from timing.turns import Result, Turns

_BATCHES_BEFORE_STEPS = 3  # that bk.sgmcmc reads to check the start
_EPOCHS_TO_CAPTURE = 10  # by when a GPU has its graphs


def time_sgmcmc(problem: Problem, turns: Turns, **options: Any) -> Result:
    return _slope(lambda epochs: _sgmcmc(problem, epochs, **options), problem, turns)


def time_svi(problem: Problem, turns: Turns, **options: Any) -> Result:
    def fit(epochs: int) -> bk.Posterior:
        guide, schedule = bk.guides.mean_field(problem.bnn), bk.schedules.Cyclical(1, epochs)
        return bk.svi(guide, problem.data, schedule=schedule, **_shared(problem), **options)

    return _slope(fit, problem, turns)


def time_sgmcmc_beside_busy_core(problem: Problem, turns: Turns, **options: Any) -> Result:
    def disturbed(epochs: int) -> bk.Samples:
        spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
        with subprocess.Popen([sys.executable, "-S", "-c", spin]) as busy:
            try:
                os.sched_setaffinity(busy.pid, {min(os.sched_getaffinity(0))})
                return _sgmcmc(problem, epochs, **options)
            finally:
                busy.kill()

    return _slope(disturbed, problem, turns)


def time_slow_sgmcmc(problem: Problem, turns: Turns, **options: Any) -> Result:
    """For steps too slow for a slope: `augment` sees each batch, so it can hold the stopwatch."""
    rounds, seconds = turns.effort.rounds, []
    seen, start_up, began = 0, math.nan, turns.now()

    def stopwatch(x: Tensor, _: Any) -> Tensor:
        nonlocal seen, start_up, began
        step, seen = seen - _BATCHES_BEFORE_STEPS, seen + 1
        if step == 0:
            start_up = turns.now() - began
        elif 0 < step <= rounds:
            seconds.append((turns.now() - began) / problem.chains)
        if 0 <= step < rounds:
            turns.wait()
            began = turns.now()
        return x

    epochs = math.ceil((rounds + 1) / problem.per_epoch)
    samples = _sgmcmc(problem, epochs, augment=stopwatch, **options)
    return summary(seconds) | {"start_up": start_up, "path": _path(samples)}


def time_whole_call(problem: Problem, turns: Turns, *, draws: int) -> Result:
    """A run that keeps one draw an epoch."""
    _sgmcmc(problem, 1, compile=True, data_rows=2 * BATCH)
    seconds = [
        turns.time(lambda: _sgmcmc(problem, draws, draws=draws, compile=True))
        for _ in turns.rounds()
    ]
    one_draw = sum(weight.nbytes for weight in problem.start().values())
    held = sum(part.nbytes for part in problem.data) + problem.chains * draws * one_draw
    return {"seconds": statistics.median(seconds), "held_mb": held / 1e6}


def sample(
    problem: Problem, turns: Turns, *, draws: int, epochs_apart: int, **options: Any
) -> Result:
    _sgmcmc(problem, 1, compile=True, **options)
    began = turns.now()
    samples = _sgmcmc(problem, draws * epochs_apart, draws=draws, init="net", **options)
    seconds = turns.now() - began
    weights = {name: weight.numpy() for name, weight in samples.weights.items()}
    return {"weights": weights, "seconds": seconds, "path": _path(samples)}


def _shared(problem: Problem) -> dict[str, Any]:
    return {
        "chains": problem.chains,
        "batch_size": BATCH,
        "device": problem.device,
        "seed": 0,
        "progress": False,
    }


def _sgmcmc(
    problem: Problem, epochs: int, *, draws: int = 1, data_rows: int | None = None, **options: Any
) -> bk.Samples:
    return bk.sgmcmc(
        problem.bnn,
        tuple(part[:data_rows] for part in problem.data),
        schedule=bk.schedules.Constant(epochs, draws=draws, burn_in=0),
        lr=problem.lr,
        momentum=MOMENTUM,
        mass=1.0,
        **_shared(problem),
        **options,
    )


def _path(result: bk.Posterior) -> str:
    refresh = result.settings.get("refresh")
    return result.settings["gradient"] + (f", refresh={refresh}" if refresh else "")


def _slope(run: Callable[[int], bk.Posterior], problem: Problem, turns: Turns) -> Result:
    """The cost of the steps that a long call takes beyond those of a short one."""
    paths = set()
    short = 1 if problem.device == "cpu" else _EPOCHS_TO_CAPTURE

    def call(epochs: int) -> float:
        return turns.time(lambda: paths.add(_path(run(epochs))))

    def cost_of(extra: int) -> float:
        return call(short + extra) - call(short)

    first = call(short)
    extra, wanted = 1, 2 * turns.effort.seconds  # A difference is noisier than a plain time.
    wanted *= torch.get_num_threads() ** 2  # and noisier still where threads share the work
    while (cost := cost_of(extra)) < wanted / 4 or (cost := min(cost, cost_of(extra))) < wanted / 4:
        extra *= 4  # A cost is taken twice, so that one hiccup cannot end the search.
    extra = math.ceil(extra * wanted / cost)
    work = problem.per_epoch * problem.chains
    seconds = [cost_of(extra) / extra / work for _ in turns.rounds()]
    if min(seconds) <= 0 and not turns.effort.quick:
        raise ValueError("A long call was quicker than a short one. The machine is not quiet.")
    if len(paths) > 1:
        raise ValueError(f"The short and the long call took different paths: {sorted(paths)}.")
    start_up = max(0.0, first - short * work * statistics.median(seconds))
    return summary(seconds) | {"start_up": start_up, "path": paths.pop()}
