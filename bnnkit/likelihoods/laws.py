"""Any torch distribution as a likelihood: its moments and its Fisher information."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from bnnkit.data.weights import per_term
from bnnkit.runtime import seeded
from bnnkit.torch_internals import stop_validating, validates_by_default

_HERMITE_NODES = 8  # More would reach quantiles that float32 cannot tell from 1.
_SAMPLES = 128
_LOCK = threading.Lock()
_VALIDATING: list[bool] = []  # torch's setting to go back to, once for each call under way


def unvalidated(build: Callable[..., Distribution], *parameters: Tensor) -> Any:
    """The law without torch's checks of its values. They rule out tracing, stall a GPU, and would
    turn a blow-up, which a sampler recovers from, into an error.
    """
    with _LOCK:
        _VALIDATING.append(_VALIDATING[0] if _VALIDATING else validates_by_default())
        Distribution.set_default_validate_args(False)
    try:
        law = build(*parameters)
    finally:
        with _LOCK:
            Distribution.set_default_validate_args(_VALIDATING.pop() and not _VALIDATING)
    for part in _parts(law):
        stop_validating(part)
    return law


def validate(law: Distribution) -> None:
    """Torch's own check of the parameters, which torch.compile and torch.export turn off."""
    for part in _parts(law):
        Distribution.__init__(part, part.batch_shape, part.event_shape, validate_args=True)


def needs_gradient(law: Distribution) -> bool:
    values = (value for part in _parts(law) for value in vars(part).values())
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _parts(law: Distribution) -> list[Distribution]:
    parts = [law]
    for part in parts:
        parts += [inner for inner in vars(part).values() if isinstance(inner, Distribution)]
    return parts


def nodes(law: Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    """Values [n, *y.shape] and their probabilities [n, ...]: all of them, a quadrature or draws."""
    column = (-1, *[1] * len(law.batch_shape))
    with suppress(NotImplementedError):
        if law.has_enumerate_support and len(law.enumerate_support(False)) <= _SAMPLES:
            values = law.enumerate_support()
            return values, law.log_prob(values).exp()
    with suppress(NotImplementedError):
        if not law.event_shape:
            z, mass = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(_HERMITE_NODES))
            levels, mass = (t.to(like).view(column) for t in (torch.special.ndtr(z), mass))
            return law.icdf(levels), mass / math.sqrt(2 * math.pi)
    with seeded(0, like.device):
        return law.sample((_SAMPLES,)), like.new_full((_SAMPLES,), 1 / _SAMPLES).view(column)


def mean_and_sd(law: Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    """A law with no mean, such as Cauchy's, gives its centre and an infinite sd."""
    is_unbounded = False
    with suppress(NotImplementedError):
        mean, sd = law.mean, law.stddev
        if torch.compiler.is_exporting() or not mean.isnan().any():  # An export has no values.
            return mean, sd
        is_unbounded = not law.has_enumerate_support
    values, mass = nodes(law, like)
    mass = mass.view(*mass.shape, *[1] * len(law.event_shape))
    mean = (mass * values).sum(0)
    sd = (mass * (values - mean).square()).sum(0).sqrt()
    return mean, torch.full_like(sd, math.inf) if is_unbounded else sd


def scores(
    law_of: Callable[[Tensor], Distribution], outputs: Tensor, weights: Tensor
) -> Iterator[Tensor]:
    """Derivatives s by the outputs, in float64, with Σ s s' the weighted Fisher information."""
    with torch.enable_grad():
        leaf = outputs.detach().to(weights.dtype).requires_grad_()
        law = law_of(leaf)
    with torch.no_grad():
        values, mass = nodes(law, leaf)
    weights = per_term(weights, len(law.batch_shape))
    columns = torch.arange(weights.shape[-1] if weights.ndim > 1 else 1, device=leaf.device)
    generator = torch.Generator().manual_seed(0)
    for value, share in zip(values, mass, strict=True):
        with torch.enable_grad():
            terms = law.log_prob(value)
        # Each column of targets has its own pass. Random signs part any others that share a run.
        signs = torch.randint(2, weights.shape, generator=generator).to(weights) * 2 - 1
        seed = signs * (weights * share).sqrt()
        for column in columns:
            (score,) = torch.autograd.grad(terms, leaf, seed * (columns == column), True)
            yield score.nan_to_num(0.0, 0.0, 0.0).double()  # A node may round to an edge of y.
