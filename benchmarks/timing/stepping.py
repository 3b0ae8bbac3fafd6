"""Times or samples anything that can be advanced a few steps at a time."""

import statistics
from collections.abc import Callable
from typing import Protocol

import torch

from timing.problems import BATCH, Pair, Problem, Weights
from timing.turns import Result, Turns


class Stepper(Protocol):
    chains: int
    steps: int  # that one `advance` takes in each chain

    def advance(self) -> None: ...


class Sampler(Stepper, Protocol):
    def weights(self) -> Weights:
        """A copy of the positions, as {name: [chains, ...]}."""

    def gradient(self, weights: Weights, batch: Pair) -> Weights:
        """Of the log density that it samples."""


def summary(seconds: list[float]) -> Result:
    """The rounds' seconds per step and chain, as microseconds."""
    times = [1e6 * each for each in seconds]
    return {"us": statistics.median(times), "lowest_us": min(times), "highest_us": max(times)}


def time_steps(build: Callable[[], Stepper], turns: Turns) -> Result:
    began = turns.now()
    stepper = build()
    stepper.advance()
    first, work = turns.now() - began, stepper.chains * stepper.steps
    seconds = []
    for _ in turns.rounds():
        began, count = turns.now(), 0
        while (elapsed := turns.now() - began) < turns.effort.seconds:
            stepper.advance()
            count += 1
        seconds.append(elapsed / count / work)
    return summary(seconds) | {"start_up": max(0.0, first - work * statistics.median(seconds))}


def sample(
    build: Callable[[], Sampler], problem: Problem, turns: Turns, draws: int, epochs_apart: int
) -> Result:
    """A peer's draws and the seconds that they took, once it is warm."""
    sampler = build()
    error = _gradient_error(sampler, problem)
    kept = []

    def run() -> None:
        for _ in range(draws):
            for _ in range(epochs_apart * problem.per_epoch // sampler.steps):
                sampler.advance()
            kept.append(sampler.weights())

    seconds = turns.time(run)
    weights = {name: torch.stack([draw[name] for draw in kept], 1).numpy() for name in kept[0]}
    return {"weights": weights, "seconds": seconds, "gradient_error": error}


def _gradient_error(sampler: Sampler, problem: Problem) -> float:
    """How far a peer's gradient is from that of `log_joint`, in the tensor where it is furthest."""
    x, y = (part[:BATCH] for part in problem.data)
    weights = {name: site.sample() for name, site in problem.bnn.sites.items()}
    theirs = sampler.gradient(weights, (x, y))
    leaves = {name: weight.clone().requires_grad_() for name, weight in weights.items()}
    problem.bnn.log_joint(leaves, x, y, num_data=problem.rows).backward()
    error = max(float((theirs[n] - w.grad).norm() / w.grad.norm()) for n, w in leaves.items())
    if not error < 1e-4:  # a hundred times float32's rounding
        raise ValueError(f"This peer samples another target: its gradient is off by {error:.2g}.")
    return error
