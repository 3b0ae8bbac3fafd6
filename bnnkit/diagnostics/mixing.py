"""R-hat, its limits and effective sample sizes, of quantities that equivalent nets share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from bnnkit.likelihoods.base import Quantity
from bnnkit.posterior.arviz_bridge import import_arviz, to_dataset
from bnnkit.posterior.prediction import Prediction
from bnnkit.posterior.samples import Samples

GLOBALS = ("log_likelihood", "log_prior", "potential")
COLUMNS = ["mean", "sd", "r_hat", "ess_bulk", "ess_tail"]
MIN_DRAWS = 20  # per chain, for a verdict
MIN_DRAWS_FOR_ARVIZ = 4

_FALSE_ALARM_RATE = 2e-4
_ROUNDING_STEPS = 16  # how many units in the last place a constant may wander
# ArviZ takes about 3 ms for each quantity, and neighbouring rows add little.
MOST_ROWS = 250
MOST_PROBES = 1000


class Quantities(NamedTuple):
    """Scalar functions of the weights, followed along each chain."""

    names: Sequence[str]
    values: np.ndarray  # [chains, draws, quantities]
    resolution: np.ndarray  # [quantities]: the size of one rounding error


class Limits(NamedTuple):
    typical: float  # for the 95th percentile of R-hat, and for each global
    worst: float  # for the largest R-hat


@dataclass(frozen=True, eq=False, repr=False)
class Mixing:
    """How well the chains agree. Quantities that never vary are left out of `summary`."""

    summary: pd.DataFrame  # a row of COLUMNS per quantity
    traces: dict[str, np.ndarray]  # [chains, draws] per quantity, constants included
    stuck_chains: list[int]
    chains: int
    draws: int

    @property
    def constants(self) -> int:
        return len(self.traces) - len(self.summary)

    @property
    def obstacle(self) -> str | None:
        """What keeps R-hat from judging: "chains", "draws", "constants" or nothing."""
        if self.chains < 2:
            return "chains"
        if self.draws < MIN_DRAWS:
            return "draws"
        return "constants" if self.summary.empty else None

    @property
    def limits(self) -> Limits:
        return rhat_limits(self.chains, self.draws, len(self.summary))

    @property
    def typical_rhat(self) -> float:
        """The 95th percentile. It is one of the values, since infinity cannot be interpolated."""
        return float(np.quantile(self.summary["r_hat"], 0.95, method="inverted_cdf"))

    @property
    def excess(self) -> float:
        """R-hat² - 1 as a multiple of its limit, in the test that fares worst. Up to 1 passes."""
        rhat, limits = self.summary["r_hat"], self.limits
        typical = max(self.typical_rhat, *(rhat.get(name, 1.0) for name in GLOBALS))
        pairs = (typical, limits.typical), (rhat.max(), limits.worst)
        return float(max((value**2 - 1) / (limit**2 - 1) for value, limit in pairs))

    @property
    def worst(self) -> str:
        """The quantity with the largest R-hat."""
        return str(self.summary["r_hat"].idxmax())

    def has(self, column: str) -> bool:
        """Whether there were enough chains and draws to fill a column of `summary`."""
        return bool(self.summary[column].notna().any())

    def drifts(self, name: str) -> bool:
        """Whether the chains move the same way over time by more than they differ."""
        first, second = (half.mean(1) for half in np.array_split(self.traces[name], 2, axis=1))
        return bool(abs((second - first).mean()) / 2 > ((first + second) / 2).std(ddof=1))

    def __repr__(self) -> str:
        return f"Mixing(chains={self.chains}, draws={self.draws}, quantities={len(self.summary)})"


def measure_mixing(quantities: Quantities, with_ess: bool = True) -> Mixing:
    """Rank-normalised split-R-hat and bulk and tail ESS (Vehtari et al., 2021), from ArviZ.

    The values must be finite. What too few chains or draws cannot give is NaN.
    """
    values = np.asarray(quantities.values, dtype=np.float64)
    chains, draws, _ = values.shape
    noise = _ROUNDING_STEPS * quantities.resolution
    varies = np.ptp(values, axis=(0, 1)) > noise
    frozen = (np.ptp(values, axis=1) <= noise)[:, varies]
    varying = values[..., varies]

    summary = pd.DataFrame(
        np.nan,
        index=pd.Index(quantities.names, name="quantity")[varies],
        columns=COLUMNS,
    )
    summary["mean"], summary["sd"] = varying.mean((0, 1)), varying.std((0, 1))
    if draws >= MIN_DRAWS_FOR_ARVIZ and varies.any():
        if with_ess:
            summary["ess_bulk"] = arviz_statistic("ess", varying, method="bulk")
            summary["ess_tail"] = arviz_statistic("ess", varying, method="tail", prob=(0.05, 0.95))
        if chains > 1:
            rhat = arviz_statistic("rhat", varying, method="rank")
            # Chains frozen at different values give 1e15, infinity or NaN, by rounding.
            summary["r_hat"] = np.where(frozen.all(0) | np.isnan(rhat), np.inf, rhat)
    return Mixing(
        summary=summary,
        traces=dict(zip(quantities.names, np.moveaxis(values, -1, 0), strict=True)),
        stuck_chains=np.flatnonzero(frozen.all(1) & varies.any()).tolist(),
        chains=chains,
        draws=draws,
    )


def rhat_limits(chains: int, draws: int, quantities: int) -> Limits:
    """What R-hat may reach by chance, and never less than the customary 1.05 and 1.10.

    For independent draws in half-chains of m, R-hat² = 1 + (F - 1) / m, where F is the
    F-statistic of an analysis of variance between the halves.
    """
    m = draws // 2

    def exceeded_with(probability: float) -> float:
        f = stats.f.isf(probability, 2 * chains - 1, 2 * chains * (m - 1))
        return math.sqrt(1 + (f - 1) / m)

    return Limits(
        typical=max(1.05, exceeded_with(_FALSE_ALARM_RATE)),
        worst=max(1.10, exceeded_with(_FALSE_ALARM_RATE / quantities)),
    )


def arviz_statistic(function: str, values: np.ndarray, **options: object) -> np.ndarray:
    """ArviZ's "rhat" or "ess" of each quantity in `values` [chains, draws, quantities]."""
    compute = getattr(import_arviz(), function)
    with np.errstate(divide="ignore", invalid="ignore"):  # A frozen chain has no variance.
        return compute(to_dataset({"values": values}), **options)["values"].to_numpy()


class _Probe(NamedTuple):
    name: str
    values: Tensor  # one per draw, chain after chain
    magnitude: Tensor  # of the numbers that it was computed from, which sets its rounding error


def probe_quantities(
    samples: Samples,
    prediction: Prediction | None,
    global_values: Mapping[str, Tensor],
    *,
    with_noise: bool = True,
) -> Quantities:
    """The globals [chains, draws], then outputs on evenly spread rows of any prediction.

    A cyclical run gives the last draw of each cycle, since draws of one cycle are near-copies.
    """
    dtype = samples.bnn.dtype if prediction is None else prediction.draws.dtype
    precision = torch.finfo(torch.promote_types(dtype, torch.float32))
    probes = [_Probe(name, v.flatten(), v.abs().max()) for name, v in global_values.items()]
    if prediction is not None:
        probes += _output_probes(samples, prediction, with_noise)
    values = torch.stack([probe.values.cpu().double() for probe in probes], dim=-1)
    by_cycle = values.reshape(samples.chains, -1, samples.draws_per_cycle, len(probes))
    return Quantities(
        names=[probe.name for probe in probes],
        values=by_cycle[:, :, -1].numpy(),
        resolution=precision.eps * np.array([float(probe.magnitude) for probe in probes]),
    )


def _output_probes(samples: Samples, prediction: Prediction, with_noise: bool) -> Iterator[_Probe]:
    rows = np.linspace(0, len(prediction) - 1, min(len(prediction), MOST_ROWS)).round().astype(int)
    quantities, most = samples.bnn.likelihood.quantities, MOST_PROBES // len(rows)
    for position, row in enumerate(rows):
        yield from _probes(quantities(prediction, row), (row,), position, most)
        if with_noise and position == 0:
            yield from _probes(quantities(prediction, None), (), position, most)


def _probes(
    quantities: Mapping[str, Quantity], row: tuple[int, ...], position: int, most: int
) -> Iterator[_Probe]:
    """At most `most` for the row at `position`. Rows take turns, so all outputs are looked at."""
    for kind, (values, magnitude, first) in quantities.items():
        places = torch.ones_like(values[0], dtype=torch.bool).nonzero()
        places = places[places[:, -1] >= first] if first else places
        count = min(len(places), max(1, most // len(quantities)))
        chosen = sorted((i * len(places) // count + position) % len(places) for i in range(count))
        for index in places[chosen].tolist():
            label = ", ".join(map(str, (*row, *index) if values[0].numel() > 1 else row))
            name = f"{kind}[{label}]" if label else kind
            yield _Probe(name, values[:, *index], magnitude.expand_as(values[0])[*index])
