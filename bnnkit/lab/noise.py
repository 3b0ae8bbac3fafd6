"""The error of a paired difference in held-out NLL, from its three sources.

With s² the variance of the difference over the n held-out rows:

- The held-out rows give s² / n.
- The training rows give at most 2 s² / n_train. This is the correction of Nadeau and Bengio (2003),
  doubled: their factor of 1 fails for priors that are too wide, and 2 is the bound for a linear
  regression on many more rows than weights. With folds each row plays both parts, so the two
  errors can add up in full, to 4 s² / n in all.
- The seed gives the variance between repeats, or the jackknife's over chains.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from bnnkit.lab.held_out import HeldOut

Fits = Sequence[Sequence[HeldOut]]  # by repeat, then by fold

_TRAIN_FACTOR, _FOLDS_FACTOR = 2, 3  # the training rows' variance, in s² / n_train and in s² / n
_COUPLED_CHAINS_LEVEL = 0.01
_ROUNDING = 1e-6  # of float32 densities, as a share of their size


@dataclass(frozen=True)
class Noise:
    """Variances of the mean difference."""

    test: float
    train: float
    seed: float
    test_rows: float  # effective numbers
    train_rows: float
    repeats: int
    chain_df: float  # the degrees of freedom that the chains of one repeat add
    skewness: float  # of the mean over rows
    rounding: float  # a difference that float32 cannot resolve

    def margin(
        self, level: float, *, test: float = 1, train: float = 1, repeats: float | None = None
    ) -> float:
        """Half the interval with `level` in each tail, for `test` and `train` times the rows.

        Each variance gets its own t quantile (Banerjee, 1961). Welch's pooled degrees of freedom
        would be far too many whenever two or three repeats agree by chance.
        """
        repeats = self.repeats if repeats is None else repeats
        by_rows = -special.stdtrit(self.test_rows * test - 1, level)
        # Cornish and Fisher's first term: a few rows may hold most of the difference.
        by_test = by_rows + abs(self.skewness) / math.sqrt(test) * (2 * by_rows**2 + 1) / 6
        squares = by_test**2 * self.test / test + by_rows**2 * self.train / train
        if self.seed:
            by_seed = -special.stdtrit(repeats * (self.chain_df + 1) - 1, level)
            squares += by_seed**2 * self.seed * self.repeats / repeats
        return math.sqrt(squares) + self.rounding

    def margin_with_folds(self, level: float) -> float:
        """If the training and the test rows were cross-validated together."""
        rows = (self.train_rows + self.test_rows) / self.test_rows
        train = _TRAIN_FACTOR * rows * self.test_rows / (_FOLDS_FACTOR * self.train_rows)
        return self.margin(level, test=rows, train=train)


def paired(first: Fits, second: Fits) -> tuple[float, Noise | None]:
    """The NLL of `first` minus that of `second`, and its noise unless the seed's is unknown."""
    ours, theirs = (
        np.stack([np.concatenate([fit.log_density for fit in folds]) for folds in fits])
        for fits in (first, second)
    )
    gaps = theirs.astype(float) - ours  # [repeats, rows]
    weights = [fit.row_weights for fit in first[0]]
    shares = np.concatenate(weights) / sum(own.sum() for own in weights)
    by_repeat, by_row = gaps @ shares, gaps.mean(0)
    mean, repeats = float(by_repeat.mean()), len(gaps)
    fold_shares = np.array([own.sum() for own in weights])
    seed = _seed_variance(by_repeat, _jackknife(first, second, fold_shares / fold_shares.sum()))
    if seed is None:
        return mean, None
    rows = effective_count(shares)
    terms = shares * (by_row - mean)
    test = float(terms @ terms) * rows / (rows - 1)
    # What the seeds add to each row averages out, whatever the training rows are.
    jitter = shares * (gaps - by_row - (by_repeat - mean)[:, None])
    from_seeds = float((jitter**2).sum()) * rows / (rows - 1) / max(1, repeats * (repeats - 1))
    train_rows = min(fit.train_rows for fit in (*first[0], *second[0]))
    factor = _TRAIN_FACTOR * rows / train_rows
    if len(weights) > 1:  # The maximum matters only if the method left training rows out.
        factor = _FOLDS_FACTOR * max(1, rows * (1 - 1 / len(weights)) / (train_rows + 1))
    return mean, Noise(
        test=test,
        train=factor * max(0.0, test - from_seeds),
        seed=seed[0],
        test_rows=rows,
        train_rows=train_rows,
        repeats=repeats,
        chain_df=seed[1],
        skewness=float((terms**3).sum() / (terms @ terms) ** 1.5) if test else 0.0,
        rounding=_ROUNDING * float(np.maximum(np.abs(ours), np.abs(theirs)).mean(0) @ shares),
    )


def effective_count(weights: np.ndarray) -> float:
    """Kish's number of equal rows that would give a mean of the same variance."""
    return float(weights.sum() ** 2 / (weights @ weights))


def _seed_variance(
    by_repeat: np.ndarray, chains: tuple[float, float] | None
) -> tuple[float, float] | None:
    """That of the mean over repeats, and the degrees of freedom that each repeat's chains add."""
    repeats = len(by_repeat)
    between = float(by_repeat.var(ddof=1)) if repeats > 1 else 0.0
    if chains is None:
        return (between / repeats, 0.0) if repeats > 1 else None
    within, df = chains
    if np.ptp(by_repeat) == 0:  # There is one repeat, or the method ignored the seed.
        return within, (df / repeats + 1) / repeats - 1
    # Chains that share a trained start agree better than repeats do, and then tell nothing.
    if between > within * special.fdtri(repeats - 1, df, 1 - _COUPLED_CHAINS_LEVEL):
        return between / repeats, 0.0
    return max(between, within) / repeats, df / repeats


def _jackknife(first: Fits, second: Fits, fold_shares: np.ndarray) -> tuple[float, float] | None:
    """The variance of one repeat's difference, and Satterthwaite's degrees of freedom for it."""
    variances, dfs = [], []
    for own_folds, other_folds in zip(first, second, strict=True):
        for own, other, share in zip(own_folds, other_folds, fold_shares, strict=True):
            a, b = np.array(own.nll_without_chain), np.array(other.nll_without_chain)
            if not all(len(nll) and np.isfinite(nll).all() and np.ptp(nll) for nll in (a, b)):
                return None
            # The same seed may give chain j of both cells the same noise, so they leave together.
            parts = [a - b] if len(a) == len(b) else [a, b]
            variances += [share**2 * (len(part) - 1) * part.var() for part in parts]
            dfs += [len(part) - 1 for part in parts]
    each = np.array(variances)
    df = each.sum() ** 2 / (each**2 / dfs).sum() if each.any() else sum(dfs)
    return float(each.sum()) / len(first), float(df)
