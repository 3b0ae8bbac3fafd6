"""Dense and conv layers whose weight is W ∘ r s', computed as r ∘ W (s ∘ x)."""

import weakref
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bnnkit.data.inputs import Inputs
from bnnkit.model.bnn import BNN
from bnnkit.model.instances import Layers
from bnnkit.model.network import Network
from bnnkit.torch_internals import convolve

_FORWARDS = [kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)]


class Factored(NamedTuple):
    weight: Tensor
    r: Tensor  # one per output feature or channel
    s: Tensor  # one per input feature or channel


def layer_of(bnn: BNN, name: str) -> Any:
    return bnn.net.get_submodule(name.rpartition(".")[0])


def factorable(bnn: BNN) -> list[str]:
    """The random weights that, by the look of the net, only their own plain layer uses."""
    holders = Counter(
        id(tensor) for layer in bnn.net.modules() for tensor in layer.parameters(recurse=False)
    )
    attention = (layer for layer in bnn.net.modules() if isinstance(layer, nn.MultiheadAttention))
    never_called = [layer.out_proj for layer in attention]
    return [
        name
        for name in bnn.sites
        if name.rpartition(".")[2] == "weight"
        and getattr((layer := layer_of(bnn, name)).forward, "__func__", None) in _FORWARDS
        and layer not in never_called
        and holders[id(layer.weight)] == 1
    ]


def read_directly(bnn: BNN, names: list[str], x: Inputs) -> list[str]:
    """Those of `names` that reach the outputs other than through a call of their layer."""
    own = bnn.net_weights()
    decoys = {name: own[name].detach().requires_grad_() for name in names}
    one = next(iter(own.values())).new_ones(1)
    factored = {name: Factored(own[name], one, one) for name in names}
    with torch.enable_grad():
        outputs = acting_on_activations(bnn, factored)(own | decoys, x)
        if not outputs.requires_grad:
            return []
        gradients = torch.autograd.grad(outputs.sum(), list(decoys.values()), allow_unused=True)
    return [name for name, gradient in zip(names, gradients, strict=True) if gradient is not None]


def widths(layer: Any) -> tuple[int, int]:
    """The lengths of r and s."""
    return layer.weight.shape[0], layer.weight.shape[1] * getattr(layer, "groups", 1)


def multiplied_out(layer: Any, weight: Tensor, r: Tensor, s: Tensor) -> Tensor:
    """W ∘ r s', where an output channel meets the inputs of its group. Leading dimensions stay."""
    groups = getattr(layer, "groups", 1)
    outer = r.unflatten(-1, (groups, -1, 1)) * s.unflatten(-1, (groups, 1, -1))
    return weight * _per_channel(layer, outer.flatten(-3, -2))


def acting_on_activations(bnn: BNN, factored: Mapping[str, Factored]) -> Network:
    """The model's net, but the layers of these weights apply their factors."""

    def prepare(layers: Layers) -> None:
        for name, each in factored.items():
            layer = layers[name.rpartition(".")[0]]
            layer.forward = partial(_forward, weakref.proxy(layer), each)  # no cycle of references

    return bnn.network.around(prepare)


def _forward(layer: Any, factored: Factored, input: Tensor) -> Tensor:  # torch's name for x
    apply = functional.linear if isinstance(layer, nn.Linear) else partial(convolve, layer)
    outputs = apply(input * _per_channel(layer, factored.s), factored.weight, None)
    outputs = outputs * _per_channel(layer, factored.r)
    return outputs if layer.bias is None else outputs + _per_channel(layer, layer.bias)


def _per_channel(layer: Any, values: Tensor) -> Tensor:
    """`values`, with a dimension of one for each that the layer's kernel has."""
    return values[(..., *[None] * len(getattr(layer, "kernel_size", ())))]
