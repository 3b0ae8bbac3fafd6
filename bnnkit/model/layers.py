"""What the kind of a layer says about each of its tensors."""

import contextlib
import copy
import math

import torch
from torch import Tensor, nn

from bnnkit.errors import warn
from bnnkit.priors.base import Role
from bnnkit.torch_internals import CONVOLUTIONS, DROPOUTS

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def role_of(layer: nn.Module, attribute: str, tensor: Tensor, needs_centre: bool = True) -> Role:
    # By name, so that the norm layers of other libraries count too.
    if any("Norm" in kind.__name__ for kind in type(layer).__mro__) and not any(layer.children()):
        centre = _neutral_value(layer, attribute, tensor) if needs_centre else 0.0
        return Role(tensor.shape, centre=centre)
    if tensor.ndim < 2 or "bias" in attribute:
        return Role(tensor.shape)
    if isinstance(layer, _EMBEDDINGS):
        return Role(tensor.shape, input_axis=0, padding_row=layer.padding_idx)
    if tensor.ndim == 2 and _has_inputs_first(layer, tensor):
        return Role(tensor.shape, math.sqrt(2 / len(tensor)), input_axis=0)
    fan_in: float = math.prod(tensor.shape[1:])
    kernel, axis = None, 1
    if isinstance(layer, CONVOLUTIONS) and tensor.ndim > 2:
        kernel = tuple(tensor.shape[2:])
        if layer.transposed:  # stored as (in, out / groups, ...), and strides thin the taps out
            fan_in = layer.in_channels / layer.groups * math.prod(kernel) / math.prod(layer.stride)
            axis = 0
    return Role(tensor.shape, math.sqrt(2 / fan_in), input_axis=axis, kernel=kernel)


def is_first_dense(net: nn.Module, name: str) -> bool:
    """Whether the parameter is the first matrix that the net declares, and a dense layer's."""
    first = next((name for name, tensor in net.named_parameters() if tensor.ndim > 1), None)
    return name == first and isinstance(net.get_submodule(name.rpartition(".")[0]), nn.Linear)


def _has_inputs_first(layer: nn.Module, tensor: Tensor) -> bool:
    """Whether a layer computes x W, as GPT-2's Conv1D does, where torch's own compute x W'."""
    if _is_torchs(layer) or sum(p.ndim > 1 for p in layer.parameters(recurse=False)) > 1:
        return False
    inputs, outputs = tensor.shape
    if inputs == outputs:
        return getattr(layer, "nf", None) == outputs
    biases = {len(p) for p in layer.parameters(recurse=False) if p.ndim == 1}
    return getattr(layer, "out_features", None) == outputs or biases == {outputs}


def _neutral_value(layer: nn.Module, attribute: str, tensor: Tensor) -> float:
    """The value at which a norm layer's tensor changes nothing: 1 for a scale, else 0.

    Some layers multiply by 1 + weight, and their names do not tell. So other libraries' are run.
    """
    by_name = float(attribute in ("weight", "gamma", "scale"))
    if _is_torchs(layer) or tensor.is_meta:
        return by_name
    probe = copy.deepcopy(layer).requires_grad_(False).eval()
    for shape in [(2, *tensor.shape), (2, 1, *tensor.shape), (2, tensor.numel(), 2, 2)]:
        x = torch.arange(math.prod(shape), device=tensor.device).to(tensor).sin().view(shape)
        passes = []
        with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            for value in (0.0, 1.0):
                for name, parameter in probe.named_parameters():
                    parameter.fill_(value * (name == attribute))
                passes.append(not torch.allclose(probe(x.clone()), probe(x.cos()), equal_nan=True))
            return float(passes == [False, True])
    if by_name and not bool((tensor == 1).all()):
        warn(
            f"It is unknown whether {type(layer).__name__} multiplies by its {attribute} or by "
            f"1 + {attribute}, so its default centre of 1 may be wrong. To be safe, give such "
            'layers a prior with center="net".'
        )
    return by_name


def _is_torchs(layer: nn.Module) -> bool:
    module = getattr(type(layer).forward, "__module__", "")
    return module.startswith("torch.") and type(layer).forward is not nn.Module.forward


def dropout_rates(net: nn.Module) -> dict[str, float]:
    """The rate of each layer that applies dropout itself."""
    rates = {}
    for name, layer in net.named_modules():
        if isinstance(layer, DROPOUTS):
            rates[name] = float(layer.p)
        elif isinstance(layer, nn.MultiheadAttention) or (
            isinstance(layer, nn.RNNBase) and layer.num_layers > 1  # it acts between layers
        ):
            rates[name] = float(layer.dropout)
    return rates


def last_width(net: nn.Module) -> int:
    """The outputs of the dense layer that is declared last: a guess at the number of targets."""
    widths = [layer.out_features for layer in net.modules() if isinstance(layer, nn.Linear)]
    return widths[-1] if widths else 1
