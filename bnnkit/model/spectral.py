"""Spectral normalisation as a pure function of the weights.

Torch estimates the top singular vectors by a power iteration that follows one slowly moving
matrix. Draws jump, so each gets the exact vectors of its own matrix.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from bnnkit.torch_internals import (
    buffers_of,
    is_spectral_parametrization,
    parameters_of,
    pre_hooks_of,
)


def is_normalised(layer: nn.Module) -> bool:
    """Whether the layer holds a matrix under either of torch's two spectral norms."""
    if isinstance(layer, ParametrizationList):
        return any(is_spectral_parametrization(step) for step in layer)
    return any(_hooks(layer))


def iterates_in_training(layer: nn.Module) -> bool:
    return is_spectral_parametrization(layer) or (any(_hooks(layer)) and not any(layer.children()))


@torch.no_grad()
def set_singular_vectors(layer: Any) -> None:
    for hook in _hooks(layer):
        matrix = hook.reshape_weight_to_matrix(getattr(layer, f"{hook.name}_orig"))
        buffers = buffers_of(layer)
        buffers[f"{hook.name}_u"], buffers[f"{hook.name}_v"] = _top_vectors(matrix)
        setattr(layer, hook.name, hook.compute_weight(layer, do_power_iteration=False))
    if isinstance(layer, ParametrizationList):
        inputs = list(parameters_of(layer).values())
        for step in layer:
            if is_spectral_parametrization(step) and inputs[0].ndim > 1:
                matrix = inputs[0].movedim(step.dim, 0).flatten(1)
                buffers_of(step)["_u"], buffers_of(step)["_v"] = _top_vectors(matrix)
            inputs = [step(*inputs)]


def _hooks(layer: nn.Module) -> Iterator[Any]:
    return (hook for hook in pre_hooks_of(layer).values() if isinstance(hook, SpectralNorm))


def _top_vectors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    # A chain that has blown up must give NaN outputs, and not an error from the factorisation.
    finite = matrix.detach().nan_to_num(0.0, 0.0, 0.0)
    left, _, right = torch.linalg.svd(finite, full_matrices=False)
    return left[:, 0], right[0]
