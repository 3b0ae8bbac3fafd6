"""Quantities that permuting, flipping or rescaling hidden units cannot change."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bnnkit.diagnostics.mixing import Quantities
from bnnkit.likelihoods.base import Quantity
from bnnkit.posterior.prediction import Prediction
from bnnkit.posterior.samples import Samples

# ArviZ takes about 3 ms for each quantity, and neighbouring rows add little.
MOST_ROWS = 250
MOST_PROBES = 1000


class _Probe(NamedTuple):
    name: str
    values: Tensor  # one per draw, chain after chain
    magnitude: Tensor  # of the numbers that it was computed from, which sets its rounding error


def probe_quantities(
    samples: Samples,
    prediction: Prediction,
    global_values: Mapping[str, Tensor],
    *,
    with_noise: bool = True,
) -> Quantities:
    """The globals [chains, draws], then outputs on evenly spread rows of the prediction.

    A cyclical run gives the last draw of each cycle, since draws of one cycle are near-copies.
    """
    rows = np.linspace(0, len(prediction) - 1, min(len(prediction), MOST_ROWS)).round().astype(int)
    precision = torch.finfo(torch.promote_types(prediction.draws.dtype, torch.float32))
    probes = [_Probe(name, v.flatten(), v.abs().max()) for name, v in global_values.items()]
    quantities, most = samples.bnn.likelihood.quantities, MOST_PROBES // len(rows)
    for position, row in enumerate(rows):
        probes += _probes(quantities(prediction, row), (row,), position, most)
        if with_noise and position == 0:
            probes += _probes(quantities(prediction, None), (), position, most)
    values = torch.stack([probe.values.cpu().double() for probe in probes], dim=-1)
    by_cycle = values.reshape(samples.chains, -1, samples.draws_per_cycle, len(probes))
    return Quantities(
        names=[probe.name for probe in probes],
        values=by_cycle[:, :, -1].numpy(),
        resolution=precision.eps * np.array([float(probe.magnitude) for probe in probes]),
    )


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
