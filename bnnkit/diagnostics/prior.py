"""What the draws say about the prior: whether it is too narrow, and the scales it inferred."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from bnnkit.checks import listed
from bnnkit.data.inputs import as_inputs, in_pieces, map_inputs
from bnnkit.diagnostics.verdict import Finding, Status
from bnnkit.model.site import Site
from bnnkit.model.watcher import Call, Watcher
from bnnkit.posterior.over_draws import Draw
from bnnkit.posterior.samples import Samples
from bnnkit.runtime import seeded

_MOST_DRAWS = 100
_FALSE_ALARM_RATE = 0.02  # for all tensors together, if the data come from the prior
_SAMPLER_BIAS = 0.1  # the share by which a run that passes may be too hot
_SIMULATED_WEIGHTS = 5000
_MIXES_COLUMNS = re.compile(r"(bi)?linear|conv|embedding|lstm|gru|rnn|multi_head|_*matmul|einsum")


@dataclass(frozen=True, eq=False)
class InferredScales:
    """The posterior of a prior's latent scales.

    Attributes:
        gains: A row per tensor: the 5%, 50% and 95% quantiles of its typical factor on the std.
        relevance: Of each input of the first layer, from 1 down. None without a scale for each.
        lengthscales: The same quantiles, in pixels, for each tensor whose lengthscale is inferred.
    """

    gains: pd.DataFrame
    relevance: pd.Series | None
    lengthscales: pd.DataFrame


def check_prior(samples: Samples) -> Iterator[Finding]:
    """Warn if the data have pulled a tensor of fixed scale further out than its prior allows.

    The statistic is -z'∇ log p(z) / n, which is mean(z²) for a Gaussian. Less 1, its posterior
    mean is the slope of the log evidence in the log of the std, per weight. If the data come from
    the prior, each draw of z is a draw from the prior, so the prior's own spread bounds it.
    """
    sites = [site for site in samples.bnn.net_sites.values() if not site.scales]
    if not sites:
        return
    totals = np.mean([[_spread(site, draw) for site in sites] for draw in _draws(samples)], 0)
    excesses = {}
    for site, total in zip(sites, totals, strict=True):
        temperature = _temperature(samples, site.name)
        excess = (total - temperature) / max(1.0, temperature) - _SAMPLER_BIAS
        if excess > 0 and excess > _chance_excess(site, _FALSE_ALARM_RATE / len(sites)):
            excesses[site.name] = excess
    if excesses:
        names = sorted(excesses, key=excesses.__getitem__, reverse=True)
        yield Finding(
            Status.WARNING,
            f"The prior is too narrow for {listed(names, 3)}: the data pull those weights "
            "further out than it allows, so the predictions underfit. Lift the net with "
            "bk.priors.Auto(), which infers each scale, or raise the prior's gain.",
        )


def inferred_scales(samples: Samples, x: Any) -> InferredScales | None:
    """None if the prior has none. The rows `x` show how much each input varies."""
    sites = [site for site in samples.bnn.net_sites.values() if site.scales]
    lengths = {n: (s.lengthscale,) for n, s in samples.bnn.net_sites.items() if s.lengthscale}
    if not sites and not lengths:
        return None
    gains = _quantiles(samples, {site.name: site.scales for site in sites})
    first = next((name for name, w in samples.bnn.net.named_parameters() if w.ndim > 1), None)
    site = next((site for site in sites if site.name == first and len(site.shape) == 2), None)
    relevance = None
    if site is not None and any(scale.shape[-1:] == site.shape[-1:] for scale in site.scales):
        relevance = _relevance(samples, site, x)
    return InferredScales(gains, relevance, _quantiles(samples, lengths))


def _quantiles(samples: Samples, logs: Mapping[str, Sequence[Site]]) -> pd.DataFrame:
    """For each tensor, of the product of its latents' geometric means."""
    sums = [
        [sum(float(draw.weights[u.name].mean()) for u in own) for own in logs.values()]
        for draw in _draws(samples)
    ]
    quantiles = np.exp(np.quantile(sums, [0.05, 0.5, 0.95], axis=0)).T
    return pd.DataFrame(quantiles, list(logs), ["low", "median", "high"])


def _draws(samples: Samples) -> Iterator[Draw]:
    total = samples.chains * samples.draws
    return map(samples._draw, range(0, total, math.ceil(total / _MOST_DRAWS)))


def _spread(site: Site, draw: Draw) -> float:
    weights = site.transformed(draw.weights[site.name], None, site.root(draw.weights), -1)
    return float(_terms(site, (weights - site.loc) / site.std).mean())


def _terms(site: Site, z: Tensor) -> Tensor:
    score = torch.zeros_like(z)
    site.density.scorer(z.new_ones(()))(score, z, -1.0)
    return score * z


def _chance_excess(site: Site, rate: float) -> float:
    """What the statistic of one draw from the prior exceeds 1 by, at that rate.

    It has a gamma law for a Gaussian or a Laplace prior, and is given one for the others.
    """
    variance = 2.0  # of a Gaussian, however it is correlated
    if site.density.independent:
        with seeded(0, site.loc.device):
            z = site.density.sample(site.loc.new_empty(_SIMULATED_WEIGHTS))
        variance = float(_terms(site, z).var())
    shape = site.size / max(variance, 1e-6)
    return float(stats.gamma.isf(rate, shape, scale=1 / shape)) - 1


def _temperature(samples: Samples, name: str) -> float:
    """A run that is too hot spreads the weights too, and that is no fault of the prior."""
    readings = [samples.settings.get("temperature") or 1.0]
    for kind in ("kinetic", "configurational"):
        if (values := samples.stats.get(f"{kind}_temperature")) is not None:
            values = values[..., list(samples.bnn.sites).index(name)].double()
            readings.append(
                float(values.mean() - 2 * values.std(correction=0) / values.numel() ** 0.5)
            )
    return max(readings)


def _relevance(samples: Samples, site: Site, x: Any) -> pd.Series | None:
    """The sd of each input times the root mean square of its weights, over the largest such.

    A gain alone would depend on the input's unit, and would miss a few large weights.
    """
    sds = _input_sds(samples, site, x)
    if sds is None:
        return None
    sizes = [draw.weights[site.name].square().mean(0).sqrt() for draw in _draws(samples)]
    effects = (torch.stack(sizes).median(0).values * sds).double().numpy(force=True)
    columns = samples.bnn.schema.columns or ()
    index = pd.Index(columns if len(columns) == len(effects) else range(len(effects)), name="input")
    relevance = pd.Series(effects / effects.max(), index, name="relevance")
    return relevance.sort_values(ascending=False, kind="stable")


def _input_sds(samples: Samples, site: Site, x: Any) -> Tensor | None:
    """As the layer gets them, for the net may rescale x first.

    None if none of them varies, or if another layer runs first, so that they may be hidden units.
    """
    bnn, (weights, statistics) = samples.bnn, samples._draw(0)
    pieces: list[Tensor] = []
    earlier: list[str] = []

    def note(call: Call) -> Any:
        if call.name == "linear" and len(call.args) > 1 and call.args[1] is weights[site.name]:
            pieces.append(call.args[0].reshape(-1, site.shape[1]).clone())
        elif not pieces and _MIXES_COLUMNS.match(call.name):
            earlier.append(call.name)
        return call.run()

    inputs = as_inputs(x, bnn.schema.columns)
    convert = bnn.conversion(inputs)
    with torch.no_grad(), seeded(0, bnn.device), Watcher(note):
        for _, piece in in_pieces(inputs):
            bnn.network(weights, map_inputs(Tensor.clone, convert(piece)), "eval", statistics)
    sds = torch.cat(pieces).std(0, correction=0) if pieces and not earlier else None
    return sds if sds is not None and sds.any() else None
