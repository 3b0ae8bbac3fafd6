"""An equal mixture of any law per predicted value. Its quantiles are exact if the law has a CDF."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from bnnkit.metrics.mixture import PIECE, Mixture, solve_cdf
from bnnkit.runtime import seeded

_QUANTILE_SAMPLES = 4096  # per value. The level of a 90% interval then errs by 0.005.
_CRPS_SAMPLES = 2**22  # over all values, whose mean is what gets reported
_MOST_DOUBLINGS = 200


class LawMixture(Mixture):
    """The mixture over draws s of `law(*(argument[s] for argument in arguments))`.

    `law` always gets tensors with one leading dimension of rows, as in training.
    """

    def __init__(
        self,
        draws: Tensor,
        noise: Tensor,
        law: Callable[..., Distribution],
        arguments: Sequence[Tensor],
        dtype: torch.dtype,
    ) -> None:
        super().__init__(draws, noise)
        self.law = law
        self.arguments = list(arguments)
        self.dtype = dtype  # that the law works in

    def of_draws(self, kept: Tensor) -> Self:
        part = super().of_draws(kept)
        part.arguments = [argument[kept] for argument in self.arguments]
        return part

    @property
    def is_discrete(self) -> bool:
        support = self.law(*(argument[0, :1] for argument in self.arguments)).support
        return bool(support and support.is_discrete)

    def quantile(self, p: float, *, upper: bool = False) -> Tensor:
        p = 1 - p if upper else p
        if self._has_cdf:
            return self._per_piece(lambda piece: piece.quantile(p))
        rounding = "higher" if upper else "lower"
        return self._per_piece(
            lambda piece: piece.sample(_QUANTILE_SAMPLES).quantile(p, 0, interpolation=rounding),
            samples=_QUANTILE_SAMPLES,
        )

    def covers(self, y: Tensor, level: float) -> Tensor:
        if not self._has_cdf:
            low, high = self.interval(level, noise=True)
            return (low <= y) & (y <= high)

        def is_inside(piece: _Piece, y: Tensor) -> Tensor:
            upto = piece.cdf(y)
            below = piece.cdf(y - 1) if piece.is_discrete else upto
            return (upto >= (1 - level) / 2) & (below < (1 + level) / 2)

        return self._per_piece(is_inside, y)

    def log_density(self, y: Tensor) -> Tensor:
        return self._per_piece(_Piece.log_density, y)

    def crps(self, y: Tensor) -> Tensor:
        """E|X - y| - E|X - X'| / 2, from samples. Sorting gives the mean over all their pairs."""
        count = min(_QUANTILE_SAMPLES, max(64, _CRPS_SAMPLES // y.numel()))

        def of_piece(piece: _Piece, y: Tensor) -> Tensor:
            gaps = (piece.sample(count) - y).movedim(0, -1).contiguous().sort().values
            n = gaps.shape[-1]
            ranks = torch.arange(1 - n, n, 2, dtype=torch.float64)
            return gaps.abs().mean(-1) - gaps @ ranks / (n * (n - 1))

        return self._per_piece(of_piece, y, samples=count)

    @cached_property
    def _has_cdf(self) -> bool:
        piece = _Piece(self, slice(1))
        try:
            piece.cdf(piece.means[0])
        except NotImplementedError:
            return False
        return True

    def _per_piece(
        self, function: Callable[..., Tensor], *targets: Tensor, samples: int = 0
    ) -> Tensor:
        step = max(1, PIECE // (max(samples, len(self.draws)) * self.draws[0, 0].numel()))
        parts = [slice(start, start + step) for start in range(0, self.shape[0], step)]
        with seeded(0, torch.device("cpu")):  # Samples, and so scores, are the same on each call.
            return torch.cat(
                [function(_Piece(self, at), *(t[at].double() for t in targets)) for at in parts]
            )


class _Piece:
    """The mixture for a few rows."""

    def __init__(self, mixture: LawMixture, rows: slice) -> None:
        self.means, self.sds = mixture.draws[:, rows].double(), mixture.noise[:, rows].double()
        self.dtype = mixture.dtype
        arguments = (argument[:, rows].flatten(0, 1) for argument in mixture.arguments)
        self.law: Any = mixture.law(*(argument.to(self.dtype) for argument in arguments))
        self.is_discrete = bool(self.law.support and self.law.support.is_discrete)

    def log_density(self, y: Tensor) -> Tensor:
        terms = self.law.log_prob(self._for_each_draw(y)).double()
        return self._by_draw(terms).logsumexp(0) - math.log(len(self.means))

    def cdf(self, x: Tensor) -> Tensor:
        x, support = self._for_each_draw(x), self.law.support
        below = self.law.cdf(x).double()
        below = below.masked_fill(x < getattr(support, "lower_bound", -math.inf), 0)
        below = below.masked_fill(x > getattr(support, "upper_bound", math.inf), 1)
        return self._by_draw(below.nan_to_num(0.0)).mean(0)

    def sample(self, count: int) -> Tensor:
        """At least `count` values, as many from each draw."""
        values = self.law.sample((-(-count // len(self.means)),)).double()
        return values.reshape(-1, *self.means.shape[1:])

    def quantile(self, p: float) -> Tensor:
        """The least x with F(x) >= p."""
        centre = self.means.median(0).values.nan_to_num(0.0, 0.0, 0.0)
        reach = (self.means.std(0, correction=0) + self.sds.mean(0)).nan_to_num(1.0, 1.0)
        reach = reach.clamp(min=torch.finfo(self.dtype).tiny)
        if self.is_discrete:
            centre, reach = centre.round(), reach.ceil().clamp(min=1)
        for _ in range(_MOST_DOUBLINGS):
            reach = 2 * reach
            low, high = centre - reach, centre + reach
            if ((self.cdf(low) < p) & (self.cdf(high) >= p)).all():
                break
        if not self.is_discrete:
            tolerance = 100 * torch.finfo(self.dtype).eps * min(p, 1 - p) + 1e-10
            return solve_cdf(
                lambda x: (self.cdf(x) - p, self.log_density(x).exp()), low, high, centre, tolerance
            )
        for _ in range(int((high - low).max().log2().ceil())):
            middle = ((low + high) / 2).ceil()
            is_below = self.cdf(middle) < p
            low, high = middle.where(is_below, low), high.where(is_below, middle)
        return high + 0.0  # never -0.0

    def _for_each_draw(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).expand_as(self.means).flatten(0, 1)

    def _by_draw(self, values: Tensor) -> Tensor:
        return values.unflatten(0, self.means.shape[:2])
