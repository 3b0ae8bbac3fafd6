"""What the kind of a layer says about each of its tensors."""

import math

from torch import Tensor, nn

from bnnkit.priors.base import Role

CONVOLUTIONS = (nn.modules.conv._ConvNd,)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def role_of(layer: nn.Module, attribute: str, tensor: Tensor) -> Role:
    # By name, so that the norm layers of other libraries count too.
    if any("Norm" in kind.__name__ for kind in type(layer).__mro__) and not any(layer.children()):
        return Role(tensor.shape, centre=1.0 if attribute in ("weight", "gamma", "scale") else 0.0)
    if tensor.ndim < 2 or "bias" in attribute:
        return Role(tensor.shape)
    if isinstance(layer, _EMBEDDINGS):
        return Role(tensor.shape, is_matrix=True, padding_row=layer.padding_idx)
    fan_in: float = math.prod(tensor.shape[1:])
    kernel = None
    if isinstance(layer, CONVOLUTIONS) and tensor.ndim > 2:
        kernel = tuple(tensor.shape[2:])
        if layer.transposed:  # stored as (in, out / groups, ...), and strides thin the taps out
            fan_in = layer.in_channels / layer.groups * math.prod(kernel) / math.prod(layer.stride)
    return Role(tensor.shape, std=math.sqrt(2 / fan_in), is_matrix=True, kernel=kernel)


def dropout_rates(net: nn.Module) -> dict[str, float]:
    """The rate of each layer that applies dropout itself."""
    rates = {}
    for name, layer in net.named_modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd):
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
