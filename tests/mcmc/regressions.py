"""Badly conditioned regressions, and their posteriors by methods that share no code with bnnkit."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import nn

import bnnkit as bk


def columns(rows, count, condition, seed, scales=1.0, means=0.0):
    """Correlated columns whose X'X has about that condition number, then scaled and shifted."""
    random = np.random.default_rng(seed)
    rotation = np.linalg.qr(random.normal(size=(count, count)))[0]
    x = random.normal(size=(rows, count)) * np.geomspace(1, condition**-0.5, count) @ rotation
    return (x / x.std(0) * scales + means).astype(np.float32)


@dataclass
class Regression:
    """The coefficients are the weights, the bias, and then the log of any inferred noise."""

    x: np.ndarray
    y: np.ndarray
    family: str  # "Gaussian", "Bernoulli" or "Poisson"
    prior: str = "Gaussian"  # The others need the Gaussian family.
    std: float = 1.0

    @classmethod
    def simulated(cls, x, family, seed, noise=1.0, offset=0.0, active=None, **prior):
        random = np.random.default_rng(seed + 1000)
        effects = random.normal(size=x.shape[1])
        effects[active or len(effects) :] = 0
        signal = ((x - x.mean(0)) / x.std(0)).astype(float) @ effects
        signal /= signal.std()
        if family == "Gaussian":
            y = offset + noise * (2 * signal + random.normal(size=len(x)))
        elif family == "Bernoulli":
            y = random.binomial(1, special.expit(offset + 2 * signal))
        else:
            y = random.poisson(np.exp(offset + signal / 2))
        return cls(x, y.astype(np.float32), family, **prior)

    @property
    def data(self):
        return torch.from_numpy(self.x), torch.from_numpy(self.y)

    @property
    def design(self):
        return np.column_stack([self.x, np.ones(len(self.x))])

    def bnn(self):
        prior = getattr(bk.priors, self.prior)(std=self.std)
        return bk.lift(nn.Linear(self.x.shape[1], 1), prior, getattr(bk.likelihoods, self.family)())

    def reference(self, effort=1):
        """About 2,000 × `effort` independent draws, as [draws, coefficients]."""
        random = np.random.default_rng(0)
        if self.family == "Gaussian":
            return _by_collapsed_metropolis(self, 200, 40 * effort, random)
        return _by_importance_sampling(self, 2000 * effort, random)


def coefficients_of(samples):
    """[chains, draws, coefficients]."""
    names = [name for name in ("weight", "bias", "log_noise") if name in samples.weights]
    return torch.cat([samples.weights[name].flatten(2) for name in names], 2).double()


def _by_importance_sampling(problem, count, random):
    """Resamples a Student-t proposal around the mode."""
    x, y, is_binary = problem.design, problem.y, problem.family == "Bernoulli"
    size, mean_of = x.shape[1], special.expit if is_binary else np.exp
    mode = np.linalg.lstsq(x, 0 * y if is_binary else np.log(y + 0.5))[0]
    for _ in range(30):
        mean = mean_of(x @ mode)
        curvature = mean * (1 - mean) if is_binary else mean
        stacked = np.vstack([x * curvature[:, None] ** 0.5, np.eye(size) / problem.std])
        root = np.linalg.inv(np.linalg.qr(stacked, mode="r"))
        mode += root @ (root.T @ (x.T @ (y - mean) - mode / problem.std**2))
    df = 30
    z = random.normal(size=(4 * count, size)) / np.sqrt(random.chisquare(df, (4 * count, 1)) / df)
    draws = mode + z @ root.T
    log_weights = (df + size) / 2 * np.log1p((z**2).sum(1) / df)
    log_weights += draws @ (x.T @ y) - (draws**2).sum(1) / (2 * problem.std**2)
    for part in np.array_split(np.arange(len(draws)), 40):
        outputs = draws[part] @ x.T
        log_weights[part] -= (np.logaddexp(0, outputs) if is_binary else np.exp(outputs)).sum(1)
    weights = special.softmax(log_weights)
    assert 1 / (weights**2).sum() > count
    return draws[random.choice(len(draws), 4 * count, p=weights)]


def _log_half_cauchy(u):
    return -np.logaddexp(u, -u)


def _log_scales(problem):
    """For each latent u: its log density, and the coefficients whose sd it multiplies by exp(u)."""
    *each, bias = np.eye(problem.x.shape[1] + 1)
    if problem.prior == "Gaussian":
        return []
    if problem.prior == "Horseshoe":
        return [(_log_half_cauchy, mask) for mask in (sum(each), *each)]
    if problem.prior == "Laplace":  # an exponential variance of mean 1
        return [(lambda u: 2 * u - np.exp(2 * u), mask) for mask in (*each, bias)]
    # Student-t with 3 degrees of freedom: an inverse-gamma variance of mean 1
    scales = [(lambda u: -3 * u - np.exp(-2 * u) / 2, mask) for mask in (*each, bias)]
    if problem.prior == "Auto":
        scales += [(lambda u: -(u**2) / 2, mask) for mask in (sum(each), bias)]
        scales += [(_log_half_cauchy, mask) for mask in each]
    return scales


def _by_collapsed_metropolis(problem, chains, sweeps, random):
    """Given the noise and the scales, the coefficients are normal and can be integrated out."""
    rows, size = problem.design.shape
    reduced = np.linalg.qr(np.column_stack([problem.design, problem.y]), mode="r")
    scales = [(lambda u: -(((u + 1) / 2) ** 2) / 2, np.zeros(size)), *_log_scales(problem)]
    masks = np.stack([mask for _, mask in scales])

    def factorised(u):
        sds = problem.std * np.exp(u @ masks)
        top = reduced * np.pad(sds, [(0, 0), (0, 1)], constant_values=1)[:, None]
        prior = np.broadcast_to(np.eye(size, size + 1), (chains, size, size + 1))
        r = np.linalg.qr(np.hstack([top / np.exp(u[:, :1, None]), prior]), mode="r")
        diagonal = np.abs(r.diagonal(axis1=1, axis2=2))
        value = -rows * u[:, 0] - np.log(diagonal[:, :-1]).sum(1) - diagonal[:, -1] ** 2 / 2
        return value, r, sds

    u, draws = np.zeros((chains, len(scales))), []
    u[:, 0] = math.log(np.linalg.norm(reduced[size:, -1]) / math.sqrt(rows) or problem.y.std())
    value = factorised(u)[0]
    for sweep in range(-sweeps, sweeps):
        for place, (log_density, _) in enumerate(scales):
            proposed = u.copy()
            sizes = random.choice([0.7, 3.0] if place else [2 / rows**0.5, 0.3], chains)
            proposed[:, place] += sizes * random.normal(size=chains)
            trial = factorised(proposed)[0]
            gain = trial - value + log_density(proposed[:, place]) - log_density(u[:, place])
            accepted = np.log(random.random(chains)) < gain
            u[accepted], value[accepted] = proposed[accepted], trial[accepted]
        if sweep >= 0:
            _, r, sds = factorised(u)
            sides = r[:, :size, size:] + random.normal(size=(chains, size, 1))
            w = sds * np.linalg.solve(r[:, :size, :size], sides)[..., 0]
            draws.append(np.column_stack([w, u[:, 0]]))
    return np.concatenate(draws)
