"""Penalty strengths by cross-validation."""

from functools import cache

import torch
from torch import Tensor

from bnnkit.calibration.fitting import LinearMap

_FOLDS = 5
# A penalty is a Gaussian prior. Its grid is the prior spread that it leaves to a logit, so that
# it means the same for any number of rows and classes, and for any scale of log-probabilities.
_LOGIT_SPREADS = tuple(10 ** (exponent / 2) for exponent in range(-4, 5))
_WORTHWHILE = 0.05  # nats over all held-out rows; a smaller gain is no reason to loosen further

Levels = tuple[int, ...]  # one place in the grid for each penalty


def choose_strengths(problem: LinearMap) -> dict[str, float]:
    """Loosen all penalties together while the held-out NLL falls, then move one at a time."""
    fold = _stratified_folds(problem.truth)
    folds = [fold == k for k in fold.unique()]
    latest: list[Tensor | None] = [None] * len(folds)

    @cache
    def held_out_nll(levels: Levels) -> float:
        total = 0.0
        for k, held_out in enumerate(folds):
            theta = problem.solve(_strengths(problem, levels), ~held_out, latest[k], 1e-4)
            latest[k] = theta
            total += problem.total_nll(theta, held_out)
        return total

    def walk(levels: Levels, move: Levels) -> Levels:
        """The best point along a line, which is given up once it is clearly getting worse."""
        best = levels
        while True:
            levels = tuple(level + step for level, step in zip(levels, move, strict=True))
            if min(levels) < 0 or max(levels) >= len(_LOGIT_SPREADS):
                return best
            gain = held_out_nll(best) - held_out_nll(levels)
            if gain > _WORTHWHILE:
                best = levels
            elif gain < -10 * _WORTHWHILE:
                return best

    count = len(problem.penalties)
    levels = walk((0,) * count, (1,) * count)
    for _ in range(2):
        for axis in range(count):
            for step in (-1, 1):
                levels = walk(levels, tuple(step * (other == axis) for other in range(count)))
    return _strengths(problem, levels)


def _stratified_folds(truth: Tensor) -> Tensor:
    """Deal the rows out class by class, like cards. It needs no random numbers."""
    fold = torch.empty_like(truth)
    fold[truth.argsort(stable=True)] = torch.arange(len(truth)) % _FOLDS
    return fold


def _strengths(problem: LinearMap, levels: Levels) -> dict[str, float]:
    classes, rows = problem.z.shape
    mean_square = float(problem.z.square().mean())
    strengths = {}
    for name, level in zip(problem.penalties, levels, strict=True):
        count = int(problem.masks[name].sum())
        reach = 1.0 if name == "bias" else mean_square * count / classes
        prior_variance = _LOGIT_SPREADS[level] ** 2 / reach
        strengths[name] = count / (2 * rows * prior_variance)
    return strengths
