"""The samplers of the `posteriors` package, in place, one chain after another."""

import copy
from types import ModuleType

import torch
from posteriors.sgmcmc import baoa, sghmc
from torch import Tensor
from torch.func import functional_call, replace_all_batch_norm_modules_
from torch.nn.functional import cross_entropy

from timing import stepping
from timing.problems import DF, Pair, Problem, Weights
from timing.turns import Result, Turns


class Chains:
    steps = 1

    def __init__(self, problem: Problem, method: ModuleType) -> None:
        self.chains, self._problem = problem.chains, problem
        # torch.func cannot update running statistics.
        self._net = replace_all_batch_norm_modules_(copy.deepcopy(problem.net))
        self._transform = method.build(
            self._log_posterior, lr=problem.step_size, alpha=problem.friction
        )
        self._states = [self._transform.init(problem.start()) for _ in range(self.chains)]
        self._batches = [problem.batches() for _ in range(self.chains)]

    def advance(self) -> None:
        for state, batches in zip(self._states, self._batches, strict=True):
            self._transform.update(state, next(batches), inplace=True)

    def weights(self) -> Weights:
        names = self._problem.prior
        return {name: torch.stack([s.params[name] for s in self._states]) for name in names}

    def gradient(self, weights: Weights, batch: Pair) -> Weights:
        return torch.func.grad(self._log_posterior, has_aux=True)(weights, batch)[0]

    def _log_posterior(self, weights: Weights, batch: Pair) -> tuple[Tensor, Tensor]:
        logits = functional_call(self._net, dict(weights), batch[0])
        penalty = 0.0
        for name, (centre, scale) in self._problem.prior.items():
            deviation = weights[name] - centre if centre else weights[name]
            penalty += torch.log1p(deviation.square() / (DF * scale**2)).sum()
        loss = cross_entropy(logits, batch[1])
        return -self._problem.rows * loss - (DF + 1) / 2 * penalty, logits


def time_sghmc(problem: Problem, turns: Turns) -> Result:
    return stepping.time_steps(lambda: Chains(problem, sghmc), turns)


def sample(problem: Problem, turns: Turns, *, draws: int, epochs_apart: int) -> Result:
    """With BAOA, since the Euler step of this SGHMC needs lr × curvature < 1 - momentum."""
    return stepping.sample(lambda: Chains(problem, baoa), problem, turns, draws, epochs_apart)
