"""An equal mixture per predicted value: moments, quantiles, density and CRPS."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

PIECE = 2**18  # values worked on at once: small enough to stay in the cache

_NEWTON_STEPS = 12  # then plain bisection, which cannot cycle
_MOST_STEPS = 200
_TAIL = 6.0  # standard deviations; the mass beyond is 1e-9
_NODE_SPACING = 0.7  # of the smallest sd. The trapezoid rule errs by exp(-π² / 0.7²) = 2e-9.


class Mixture(ABC):
    """For each value of `draws[s]`, the mixture over s of laws of mean draws[s] and sd noise[s].

    Results are float64 and shaped like one draw. Memory beyond the result is bounded.
    """

    def __init__(self, draws: Tensor, noise: Tensor) -> None:
        self.draws = draws
        self.noise = noise.expand_as(draws)
        self.shape = tuple(draws.shape[1:])

    @property
    def is_discrete(self) -> bool:
        return False

    def of_draws(self, kept: Tensor) -> Self:
        """The mixture of some of the draws."""
        part = copy.copy(self)
        part.draws, part.noise = self.draws[kept], self.noise[kept]
        return part

    def mean(self) -> Tensor:
        return self._per_value(lambda mu, sd: mu.mean(0))

    def std(self) -> Tensor:
        return self._per_value(
            lambda mu, sd: ((mu - mu.mean(0)).square() + sd.square()).mean(0).sqrt()
        )

    def interval(self, level: float, *, noise: bool) -> tuple[Tensor, Tensor]:
        tail = (1 - level) / 2
        if noise:
            return self.quantile(tail), self.quantile(tail, upper=True)
        return (
            self._per_value(lambda mu, sd: mu.quantile(tail, dim=0)),
            self._per_value(lambda mu, sd: -(-mu).quantile(tail, dim=0)),
        )

    @abstractmethod
    def quantile(self, p: float, *, upper: bool = False) -> Tensor:
        """With `upper`, the quantile of 1 - p, without the digits that this would lose."""

    @abstractmethod
    def covers(self, y: Tensor, level: float) -> Tensor:
        """Whether y lies in the central interval."""

    @abstractmethod
    def log_density(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def crps(self, y: Tensor) -> Tensor: ...

    def _per_value(self, function: Callable[..., Tensor], *targets: Tensor) -> Tensor:
        """Apply `function(mu [S, M], sd [S, M], *targets [M])` to a few rows at a time."""
        result = torch.empty(self.shape, dtype=torch.float64)
        rows = max(1, PIECE // self.draws[:, 0].numel())
        for start in range(0, len(result), rows):
            part = slice(start, start + rows)
            mu, sd = (t[:, part].double().flatten(1) for t in (self.draws, self.noise))
            values = function(mu, sd, *(t[part].double().flatten() for t in targets))
            result[part] = values.view_as(result[part])
        return result


class GaussianMixture(Mixture):
    """The mixture of N(draws[s], noise[s]²). All of it is exact."""

    def quantile(self, p: float, *, upper: bool = False) -> Tensor:
        sign = -1 if upper else 1
        return self._per_value(lambda mu, sd: sign * _quantile(sign * mu, sd, p))

    def covers(self, y: Tensor, level: float) -> Tensor:
        return (self._per_value(_cdf, y) - 0.5).abs() <= level / 2

    def log_density(self, y: Tensor) -> Tensor:
        return self._per_value(_log_density, y)

    def crps(self, y: Tensor) -> Tensor:
        return self._per_value(_crps, y)


def check_level(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, like 0.9 for 90%, got {level}.")
    return float(level)


def _phi(z: Tensor) -> Tensor:
    return torch.exp(-z.square() / 2) / math.sqrt(2 * math.pi)


def _cdf(mu: Tensor, sd: Tensor, x: Tensor) -> Tensor:
    return ndtr((x - mu) / sd).mean(0)


def _log_density(mu: Tensor, sd: Tensor, x: Tensor) -> Tensor:
    per_draw = -((x - mu) / sd).square() / 2 - sd.log() - math.log(2 * math.pi) / 2
    return per_draw.logsumexp(0) - math.log(len(mu))


def _quantile(mu: Tensor, sd: Tensor, p: float) -> Tensor:
    """It lies between the components' quantiles."""

    def excess_and_slope(x: Tensor) -> tuple[Tensor, Tensor]:
        z = (x - mu) / sd
        return ndtr(z).mean(0) - p, (_phi(z) / sd).mean(0)

    each = mu + sd * ndtri(mu.new_tensor(p))
    return solve_cdf(excess_and_slope, each.amin(0), each.amax(0), each.mean(0), 1e-12 * p)


def solve_cdf(
    excess_and_slope: Callable[[Tensor], tuple[Tensor, Tensor]],
    low: Tensor,
    high: Tensor,
    x: Tensor,
    tolerance: float,
) -> Tensor:
    """Solve F(x) - p = 0 by Newton's method from `x`, inside the bracket."""
    for step in range(_MOST_STEPS):
        excess, slope = excess_and_slope(x)
        low, high = torch.where(excess < 0, x, low), torch.where(excess < 0, high, x)
        proposal = (low + high) / 2
        done = (excess.abs() <= tolerance) | (proposal == low) | (proposal == high)
        if done.all():
            break
        if step < _NEWTON_STEPS:
            newton = x - excess / slope
            proposal = torch.where((low <= newton) & (newton <= high), newton, proposal)
        x = torch.where(done, x, proposal)
    return x


def _mean_absolute(mu: Tensor, sd: Tensor) -> Tensor:
    """E|X| for X ~ N(mu, sd²)."""
    z = mu / sd
    return mu * torch.erf(z / math.sqrt(2)) + 2 * sd * _phi(z)


def _crps(mu: Tensor, sd: Tensor, y: Tensor) -> Tensor:
    """E|X - y| - E|X - X'| / 2.

    The closed form of the second term costs S² per value. It also equals ∫ F (1 - F), which
    usually needs a few dozen nodes, so each value takes the cheaper way.
    """
    mu = mu - y
    low, high = (mu - _TAIL * sd).amin(0), (mu + _TAIL * sd).amax(0)
    needed = (high - low) / (_NODE_SPACING * sd.amin(0))
    # Powers of two, so that the values fall into few groups.
    nodes = needed.log2().ceil().exp2().clamp(max=len(mu))
    spread = torch.empty_like(y)
    for count in nodes.unique().long().tolist():
        at = nodes == count
        if count == len(mu):
            spread[at] = _spread_by_pairs(mu[:, at], sd[:, at])
        else:
            spread[at] = _spread_by_nodes(mu[:, at], sd[:, at], low[at], high[at], count)
    return _mean_absolute(mu, sd).mean(0) - spread


def _spread_by_pairs(mu: Tensor, sd: Tensor) -> Tensor:
    variance = sd.square()
    total = sd.sum(0) / math.sqrt(math.pi)  # each draw with itself
    for s in range(1, len(mu)):
        total += _mean_absolute(mu[:s] - mu[s], (variance[:s] + variance[s]).sqrt()).sum(0)
    return total / len(mu) ** 2


def _spread_by_nodes(mu: Tensor, sd: Tensor, low: Tensor, high: Tensor, count: int) -> Tensor:
    spacing = (high - low) / count
    total = torch.zeros_like(low)
    for node in range(count + 1):
        below = _cdf(mu, sd, low + node * spacing)
        total += below * (1 - below)
    return total * spacing
