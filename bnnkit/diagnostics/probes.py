"""Quantities that permuting, flipping or rescaling hidden units cannot change."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bnnkit.diagnostics.mixing import Quantities
from bnnkit.likelihoods.classification import Classification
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
    if isinstance(likelihood := samples.bnn.likelihood, Classification):
        probes += _class_probes(prediction, rows, likelihood, floor=math.log(precision.tiny))
    else:
        probes += _regression_probes(prediction, rows, with_noise)
    values = torch.stack([probe.values.cpu().double() for probe in probes], dim=-1)
    by_cycle = values.reshape(samples.chains, -1, samples.draws_per_cycle, len(probes))
    return Quantities(
        names=[probe.name for probe in probes],
        values=by_cycle[:, :, -1].numpy(),
        resolution=precision.eps * np.array([float(probe.magnitude) for probe in probes]),
    )


def _class_probes(
    prediction: Prediction, rows: np.ndarray, likelihood: Classification, floor: float
) -> Iterator[_Probe]:
    for position, row in enumerate(rows):
        outputs = prediction.draws[:, row].double()
        # Without the floor, a class masked by -inf or -1e9 would swamp the centring.
        log_probs = likelihood.log_probs(outputs).clamp(min=floor)
        magnitude = outputs.max().abs() + log_probs.abs().max()
        logits = log_probs - log_probs.mean(-1, keepdim=True)
        first = int(logits.shape[-1] == 2)  # Of two centred logits, one only mirrors the other.
        for *place, offset in _share(
            logits[0, ..., first:].shape, position, MOST_PROBES // len(rows)
        ):
            index = (*place, first + offset)
            yield _Probe(_name("logit", row, index), _series(logits, index), magnitude)


def _regression_probes(
    prediction: Prediction, rows: np.ndarray, with_noise: bool
) -> Iterator[_Probe]:
    means, noise = prediction.draws[:, rows], prediction.noise[:, rows]
    noise_per_row = bool((noise != noise[:, :1]).any())
    per_row = MOST_PROBES // len(rows) // (1 + noise_per_row)
    for position, row in enumerate(rows):
        for index in _share(means.shape[2:], position, per_row):
            label = index if means[0, 0].numel() > 1 else ()
            mean = _series(means[:, position], index)
            log_noise = _series(noise[:, position], index).double().log()
            yield _Probe(_name("mean", row, label), mean, mean.abs().max())
            varies = noise_per_row or (position == 0 and log_noise.min() < log_noise.max())
            if with_noise and varies:
                name = _name("log_noise", row if noise_per_row else None, label)
                yield _Probe(name, log_noise, log_noise.abs().max() + 1)


def _share(shape: torch.Size, position: int, most: int) -> list[tuple[int, ...]]:
    """At most `most` outputs for the row at `position`. Rows take turns, so all are looked at."""
    width = shape.numel()
    count = min(width, most)
    flat = sorted((np.arange(count) * width // count + position) % width)
    return [tuple(map(int, np.unravel_index(i, shape))) if shape else () for i in flat]


def _series(draws: Tensor, index: tuple[int, ...]) -> Tensor:
    return draws.movedim(0, -1)[index]


def _name(kind: str, row: int | None, index: tuple[int, ...]) -> str:
    place = index if row is None else (row, *index)
    return f"{kind}[{', '.join(map(str, place))}]" if place else kind
