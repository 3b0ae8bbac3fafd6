"""Least NLL of a linear map of log-probabilities z [N, C] in float64, and its cross-validation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

_LOG_BOUND = math.log(1e4)  # 1e-4 <= t <= 1e4
_FOLDS = 5
# A penalty is a Gaussian prior. Its grid is the prior spread that it leaves to a logit, so that
# it means the same for any number of rows and classes, and for any scale of log-probabilities.
_LOGIT_SPREADS = tuple(10 ** (exponent / 2) for exponent in range(-4, 5))
_WORTHWHILE = 0.05  # nats over all held-out rows; a smaller gain is no reason to loosen further

Levels = tuple[int, ...]  # one place in the grid for each penalty


def fit_inverse_temperature(z: Tensor, truth: Tensor) -> float:
    """The β of least NLL for softmax(β z). The NLL is convex in β, so its slope has one root."""
    ahead = z - z.gather(1, truth[:, None])  # of the true class

    def slope(beta: float) -> float:
        return float(((beta * ahead).softmax(1) * ahead).sum())

    def excess_confidence(beta: float) -> float:
        return len(z) / (len(z) + 2) - float((beta * ahead).softmax(1)[ahead < 0].sum())

    if ahead.max() > 0:
        return _increasing_root(slope)
    # No row is wrong, so the NLL falls for ever as β grows. Sharpen only as far as the rule of
    # succession allows: after N successes, the next has probability (N + 1) / (N + 2).
    return max(1.0, _increasing_root(excess_confidence))


def _increasing_root(function: Callable[[float], float]) -> float:
    from scipy.optimize import brentq

    def on_log_scale(u: float) -> float:
        return function(math.exp(u))

    if on_log_scale(-_LOG_BOUND) >= 0:
        return math.exp(-_LOG_BOUND)
    if on_log_scale(_LOG_BOUND) <= 0:
        return math.exp(_LOG_BOUND)
    return math.exp(brentq(on_log_scale, -_LOG_BOUND, _LOG_BOUND, xtol=1e-10))


class LinearMap(ABC):
    """Penalised multinomial regression in which class c has F coefficients θ[c], the bias last.

    The penalties pull θ towards `anchor`, which is temperature scaling. Arrays hold the rows in
    their last dimension, where a softmax over few classes runs fastest.
    """

    penalties: ClassVar[tuple[str, ...]]
    shared_features: ClassVar[bool]  # whether all classes read the same numbers

    def __init__(self, z: Tensor, truth: Tensor) -> None:
        self.z, self.truth = z.T.contiguous(), truth
        self.masks = self._masks(len(self.z))
        self.anchor = self.masks["diagonal"].double() * fit_inverse_temperature(z, truth)
        probs = self._logits(self.anchor, self.z).softmax(0)
        # The floor keeps saturated classes from looking flat.
        self._curvature = self._gram((probs * (1 - probs) + 1e-4) / len(truth))

    def solve(
        self,
        strengths: Mapping[str, float],
        rows: Tensor | slice = slice(None),
        start: Tensor | None = None,
        tolerance: float = 1e-7,
    ) -> Tensor:
        """θ [C, F] by L-BFGS, which needs few steps once each class's curvature is whitened."""
        from scipy.optimize import minimize

        z, truth = self.z[:, rows], self.truth[None, rows]
        stiffness = torch.zeros_like(self.anchor)
        for name, mask in self.masks.items():
            stiffness[mask] = 2 * strengths[name] / int(mask.sum())
        whitener = self._whitener(stiffness)
        origin = self.anchor if start is None else start
        # Adding one vector to every class changes only the penalty. L-BFGS would crawl along that
        # flat valley, so its lowest point, a weighted mean, is taken in closed form.
        share = (stiffness / stiffness.sum(0)).nan_to_num() * self.shared_features

        def coefficients(u: np.ndarray) -> Tensor:
            theta = origin + (torch.from_numpy(u).view(len(z), 1, -1) @ whitener)[:, 0]
            return theta - (share * (theta - self.anchor)).sum(0)

        def loss_and_gradient(u: np.ndarray) -> tuple[float, np.ndarray]:
            theta = coefficients(u)
            log_probs = self._logits(theta, z).log_softmax(0)
            pull = stiffness * (theta - self.anchor)
            loss = (pull * (theta - self.anchor)).sum() / 2 - log_probs.gather(0, truth).mean()
            residual = log_probs.exp_().scatter_add_(0, truth, z.new_tensor(-1).expand(truth.shape))
            gradient = self._backward(residual, z) / z.shape[1] + pull
            return float(loss), (whitener @ gradient[..., None]).flatten().numpy()

        options = {"gtol": tolerance, "ftol": tolerance**2, "maxiter": 1000}
        zero = np.zeros(origin.numel())
        return coefficients(
            minimize(loss_and_gradient, zero, jac=True, method="L-BFGS-B", options=options).x
        )

    def total_nll(self, theta: Tensor, rows: Tensor) -> float:
        log_probs = self._logits(theta, self.z[:, rows]).log_softmax(0)
        return float(-log_probs.gather(0, self.truth[None, rows]).sum())

    def slope_and_bias(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        return theta[:, :-1].squeeze(1).clone(), theta[:, -1].clone()

    def _whitener(self, stiffness: Tensor) -> Tensor:
        """L⁻¹ for each class's block L L' of the Hessian at the anchor."""
        # Columns of z can be collinear, hence the jitter.
        jitter = 1e-8 * self._curvature.diagonal(dim1=1, dim2=2) + 1e-12
        factor = torch.linalg.cholesky(self._curvature + (stiffness + jitter).diag_embed())
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype)
        return torch.linalg.solve_triangular(factor, identity, upper=False)

    @abstractmethod
    def _masks(self, num_classes: int) -> dict[str, Tensor]:
        """Which entries of θ each penalty covers."""

    @abstractmethod
    def _logits(self, theta: Tensor, z: Tensor) -> Tensor:
        """[C, N]"""

    @abstractmethod
    def _backward(self, residual: Tensor, z: Tensor) -> Tensor:
        """The gradient in θ, from the gradient in the logits."""

    @abstractmethod
    def _gram(self, weights: Tensor) -> Tensor:
        """[C, F, F]: each class's features times themselves, summed with `weights` [C, N]."""


class FullMap(LinearMap):
    """W z + b"""

    penalties = ("off_diagonal", "diagonal", "bias")
    shared_features = True

    def _masks(self, num_classes: int) -> dict[str, Tensor]:
        diagonal = torch.eye(num_classes, num_classes + 1, dtype=torch.bool)
        bias = (torch.arange(num_classes + 1) == num_classes).expand_as(diagonal)
        return {"off_diagonal": ~(diagonal | bias), "diagonal": diagonal, "bias": bias}

    def _logits(self, theta: Tensor, z: Tensor) -> Tensor:
        return torch.addmm(theta[:, -1:], theta[:, :-1], z)

    def _backward(self, residual: Tensor, z: Tensor) -> Tensor:
        return torch.cat([residual @ z.T, residual.sum(1, keepdim=True)], 1)

    def _gram(self, weights: Tensor) -> Tensor:
        features = torch.cat([self.z, torch.ones_like(self.z[:1])])
        return torch.stack([(features * row) @ features.T for row in weights])


class DiagonalMap(LinearMap):
    """v * z + b"""

    penalties = ("diagonal", "bias")
    shared_features = False

    def _masks(self, num_classes: int) -> dict[str, Tensor]:
        diagonal = torch.tensor([True, False]).expand(num_classes, 2)
        return {"diagonal": diagonal, "bias": ~diagonal}

    def _logits(self, theta: Tensor, z: Tensor) -> Tensor:
        return torch.addcmul(theta[:, 1:], theta[:, :1], z)

    def _backward(self, residual: Tensor, z: Tensor) -> Tensor:
        return torch.stack([(residual * z).sum(1), residual.sum(1)], 1)

    def _gram(self, weights: Tensor) -> Tensor:
        return torch.stack([self._backward(w, self.z) for w in (weights * self.z, weights)], 1)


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
