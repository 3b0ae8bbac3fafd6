"""Studies of conjugate linear regressions, in NumPy, so that a thousand of them take seconds."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

import bnnkit as bk
from bnnkit.lab.held_out import HeldOut
from bnnkit.lab.job import Outcome
from bnnkit.lab.plan import Cell
from bnnkit.lab.tables import Design, tabulate


def study_of(fits, priors, temperatures=None, repeats=1, folds=None, verdict="converged"):
    """`fits` are by prior, temperature, repeat and fold. None is one that diverged."""
    axes = {"temperature": list(temperatures)} if temperatures else {}
    design = Design(list(priors), axes, ["nll"], repeats, False, folds)
    labels = [
        {"prior": prior, "temperature": temperature, "repeat": repeat, "fold": fold}
        for prior in priors
        for temperature in temperatures or [1]
        for repeat in range(repeats)
        for fold in range(folds or 1)
    ]
    outcomes = [
        Outcome("diverged", "")
        if fit is None
        else Outcome(
            verdict, "", {"nll": -np.average(fit.log_density, weights=fit.weights)}, held_out=fit
        )
        for fit in fits
    ]
    cells = [Cell(each, None, None, {}, each["repeat"]) for each in labels]
    return bk.Study(tabulate(cells, outcomes, design), design, {}, [], outcomes)


@dataclass(frozen=True)
class Problem:
    """y = x·w + N(0, 1), where every weight is `weight` and the inputs are standard normal.

    Prior k has the sd `wide` on the k-th block of weights, and `narrow` on the rest. The blocks are
    interchangeable, so the priors are equally good. `planted` replaces the first prior's sds.
    """

    weight: float = 0.3
    narrow: float = 0.1
    wide: float = 0.5
    planted: float | None = None
    priors: int = 2
    inputs: int = 12
    train: int = 100
    test: int = 100
    folds: int | None = None
    repeats: int = 2
    chains: int = 0  # 0: the exact predictive. Else each chain is stuck at one exact draw.

    def sds(self):
        blocks = np.arange(self.inputs) * self.priors // self.inputs
        sds = np.where(blocks == np.arange(self.priors)[:, None], self.wide, self.narrow)
        sds[0] = self.planted or sds[0]
        return sds

    def rows(self, random):
        x = random.normal(size=(self.train + (0 if self.folds else self.test), self.inputs))
        return x, self.weight * x.sum(1) + random.normal(size=len(x))

    def study(self, random):
        x, y = self.rows(random)
        places = np.arange(len(x))
        masks = [places % self.folds == k for k in range(self.folds or 0)] or [places >= self.train]
        fits = [
            self._fit(x[~held], y[~held], x[held], y[held], sd, random)
            for sd in self.sds()
            for _ in range(self.repeats)
            for held in masks
        ]
        return study_of(fits, "ABCDEF"[: self.priors], repeats=self.repeats, folds=self.folds)

    def _fit(self, x, y, x_held, y_held, sd, random):
        mean, covariance = posterior(x, y, sd)
        if not self.chains:
            variance = 1 + ((x_held @ covariance) * x_held).sum(1)
            return HeldOut(log_normal(y_held - x_held @ mean, variance), None, [], len(x))
        draws = (
            mean + random.normal(size=(self.chains, len(mean))) @ np.linalg.cholesky(covariance).T
        )
        densities = np.exp(log_normal(y_held - draws @ x_held.T, 1.0))
        others = (1 - np.eye(self.chains)) @ densities / (self.chains - 1)
        return HeldOut(np.log(densities.mean(0)), None, list(-np.log(others).mean(1)), len(x))


class Logistic(Problem):
    """The same priors for a logistic regression, which predicts from its mode."""

    def rows(self, random):
        x, _ = super().rows(random)
        return x, np.where(random.random(len(x)) < special.expit(self.weight * x.sum(1)), 1, -1)

    def _fit(self, x, y, x_held, y_held, sd, random):
        mode = np.zeros(self.inputs)
        for _ in range(8):  # of Newton's method
            miss = special.expit(-y * (x @ mode))
            curvature = (x.T * miss * (1 - miss)) @ x + np.diag(sd**-2.0)
            mode += np.linalg.solve(curvature, x.T @ (y * miss) - mode / sd**2)
        return HeldOut(special.log_expit(y_held * (x_held @ mode)), None, [], len(x))


# The training rows matter most under these two: with folds, and with a test set.
TOO_NARROW = Problem(weight=1, narrow=0.01, wide=0.03)
TOO_WIDE = Problem(weight=0, narrow=0.3, wide=3)
PLANTED = Problem(planted=0.3, narrow=0.01, train=600, test=600)


@dataclass(frozen=True)
class RareErrors:
    """Two fixed classifiers that are wrong on the same rare rows, and tie in expected NLL.

    The bolder gains a little on every other row, so the differences are very skewed.
    """

    share: float = 0.05
    train: int = 10_000
    test: int = 100

    def study(self, random):
        def nll(p):
            return -special.xlogy(self.share, p) - special.xlog1py(1 - self.share, -p)

        bold = self.share / 2
        timid = optimize.brentq(lambda p: nll(p) - nll(bold), self.share, 0.999)
        wrong = random.random(self.test) < self.share
        fits = [
            HeldOut(np.log(np.where(wrong, p, 1 - p)), None, [], self.train) for p in (bold, timid)
        ]
        return study_of([fit for fit in fits for _ in range(2)], "AB", repeats=2)


def posterior(x, y, sd):
    covariance = np.linalg.inv(x.T @ x + np.diag(np.broadcast_to(sd, x.shape[1]) ** -2.0))
    return covariance @ x.T @ y, covariance


def log_normal(error, variance):
    return -0.5 * (error**2 / variance + np.log(2 * math.pi * variance))


def claim_rates(problem, trials, seed=0):
    """How often a pair is decided, A is the best, and a pair differs given the training rows."""
    random, counts = np.random.default_rng(seed), np.zeros(3)
    for _ in range(trials):
        study = problem.study(random)
        pairs = study._found.pairs
        counts += [
            any(pair.is_decided for pair in pairs),
            study._found.overall.wins and study._found.overall.group.prior == "A",
            any(abs(pair.difference) > pair.margin_given_train for pair in pairs),
        ]
    return counts / trials
