"""A net under all its draws at once, as a module: x to outputs [draws, rows, ...]."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bnnkit.data.inputs import Inputs, map_inputs, named_inputs
from bnnkit.model.bnn import BNN
from bnnkit.model.instances import copy_of
from bnnkit.model.network import Network
from bnnkit.posterior.over_draws import Draw, agree
from bnnkit.runtime import seeded, vmap_fallback
from bnnkit.torch_internals import (
    hooks_of,
    pre_hooks_of,
)

_ELEMENTWISE = (
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Identity),
)
_PIECE_ACTIVATIONS = 2**20  # of one layer, over all draws
_BLOCK_INPUTS = 2**18  # values of x, times the draws that run together


class Tensors(nn.Module):
    """Buffers, so that they move and are saved with their module, under any names."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {name: f"tensor{place}" for place, name in enumerate(tensors)}
        for name, tensor in tensors.items():
            self.register_buffer(self._names[name], tensor.detach())

    def forward(self) -> dict[str, Tensor]:
        return {name: getattr(self, key) for name, key in self._names.items()}


class DenseStack(nn.Module):
    """Dense layers and elementwise activations, as one batched product for each layer."""

    def __init__(self, bnn: BNN, layers: list[nn.Module], draws: Draw) -> None:
        super().__init__()
        self.count = len(next(iter(draws.weights.values())))
        self.flattens = type(layers[0]) is nn.Flatten
        given = {id(t): draws.weights.get(name, t) for name, t in bnn.net.named_parameters()}
        self.layers = nn.ModuleList()
        for layer in layers:
            if type(layer) is nn.Linear:
                weight, bias = given[id(layer.weight)], given.get(id(layer.bias))
                self.layers.append(_Dense(weight, bias, self.count))
            elif type(layer) in _ELEMENTWISE:
                self.layers.append(copy_of(layer))
        self.inputs = next(layer for layer in layers if type(layer) is nn.Linear).in_features
        self.width = max(max(t.shape[1:]) for t in self.buffers())

    @staticmethod
    def layers_of(net: nn.Module) -> list[nn.Module] | None:
        """The net's layers in order, if it is such a stack."""
        layers = list(_in_order(net))
        kinds = [type(layer) for layer in layers if type(layer) is not nn.Dropout]
        first: Any = layers[0]
        if type(first) is nn.Flatten and (first.start_dim, first.end_dim) == (1, -1):
            kinds = kinds[1:]
        is_altered = any(
            hooks_of(m) or pre_hooks_of(m) or "forward" in vars(m) for m in net.modules()
        )
        is_stack = kinds[:1] == [nn.Linear] and set(kinds) <= {nn.Linear, *_ELEMENTWISE}
        return layers if is_stack and not is_altered else None

    def forward(self, x: Inputs) -> Tensor:
        (x,) = named_inputs(x).values()
        if x.ndim < 2:
            raise ValueError(f"x has shape {tuple(x.shape)}. Give [rows, features], even for one.")
        x = x.flatten(1) if self.flattens else x
        if x.shape[-1] != self.inputs:
            raise ValueError(f"x has {x.shape[-1]} features, and the net takes {self.inputs}.")
        rows, most = x.flatten(0, -2), max(1, _PIECE_ACTIVATIONS // (self.count * self.width))
        if torch.compiler.is_compiling() or rows.shape[0] <= most:
            outputs = self._run(rows)
        else:
            outputs = torch.cat([self._run(piece) for piece in rows.split(most)], 1)
        return outputs if x.ndim == 2 else outputs.unflatten(1, x.shape[:-1])

    def _run(self, rows: Tensor) -> Tensor:
        values = rows.expand(self.count, -1, -1)
        for layer in self.layers:
            values = layer.forward(values)
        return values


class _Dense(nn.Module):
    weight: Tensor  # [draws, inputs, outputs]
    bias: Tensor  # [draws, 1, outputs]

    def __init__(self, weight: Tensor, bias: Tensor | None, count: int) -> None:
        super().__init__()
        bias = weight.new_zeros(weight.shape[-2]) if bias is None else bias
        for name, tensor in (("weight", weight.mT), ("bias", bias.unsqueeze(-2))):
            self.register_buffer(name, tensor.detach().expand(count, -1, -1).contiguous())

    def forward(self, values: Tensor) -> Tensor:
        bias, weight = self.bias, self.weight
        if values.dtype != weight.dtype:
            bias, weight = bias.to(values.dtype), weight.to(values.dtype)
        return torch.baddbmm(bias, values, weight)


class AnyNet(nn.Module):
    """Any net: under `vmap` if a trial shows that this gives the same, and else draw by draw.

    Args:
        each: Tensors with the draws first: weights, and what stands in for the net's state.
        shared: Those that all draws have in common, beside the net's own.
    """

    def __init__(
        self, bnn: BNN, each: Mapping[str, Tensor], shared: Mapping[str, Tensor] | None = None
    ) -> None:
        super().__init__()
        net = bnn.net
        self.count = len(next(iter(each.values())))
        # It is given every tensor, so it follows this module to another device or dtype.
        self.network = Network(net, dict(net.named_parameters()), {})
        self.network.behaviours = bnn.network.behaviours
        own = dict((*net.named_parameters(), *net.named_buffers()))
        self._parameter_names = {name for name, _ in net.named_parameters()}
        self.each = Tensors(each)
        self.shared = Tensors({n: t for n, t in own.items() if n not in each} | dict(shared or {}))
        self.is_vectorised = False
        if (example := bnn.schema.example) is not None:
            with seeded(0, bnn.device):
                self.try_on(bnn.conversion(example)(example))

    def try_on(self, x: Inputs) -> None:
        """Settle how to run, once and for all."""
        self.is_vectorised = self.count > 1 and self._suits_vmap(x)

    def forward(self, x: Inputs) -> Tensor:
        # In an export, vmap would fix the number of rows of a convolution.
        if not self.is_vectorised or torch.compiler.is_compiling():
            return self._one_by_one(x, range(self.count))
        size = max(1, _BLOCK_INPUTS // max(1, sum(t.numel() for t in named_inputs(x).values())))
        blocks = [slice(start, start + size) for start in range(0, self.count, size)]
        return torch.cat([self._together(x, block) for block in blocks])

    def one(self, each: dict[str, Tensor], shared: dict[str, Tensor], x: Inputs) -> Tensor:
        """The outputs of one draw."""
        given = shared | each
        state = {name: t for name, t in given.items() if name not in self._parameter_names}
        return self.network(given, map_inputs(Tensor.clone, x), "eval", state)

    def _one_by_one(self, x: Inputs, places: range) -> Tensor:
        each, shared = self.each(), self.shared()
        draws = ({name: tensor[place] for name, tensor in each.items()} for place in places)
        return torch.stack([self.one(draw, shared, x) for draw in draws])

    def _together(self, x: Inputs, places: slice) -> Tensor:
        block, shared = {name: t[places] for name, t in self.each().items()}, self.shared()
        return torch.vmap(lambda draw: self.one(draw, shared, x))(block)

    def _suits_vmap(self, x: Inputs) -> bool:
        try:
            with vmap_fallback("error"), torch.enable_grad():
                together = self._together(x, slice(2))
        except (RuntimeError, UserWarning):
            return False
        return agree(together.detach(), self._one_by_one(x, range(2)).detach())


def batched(bnn: BNN, draws: Draw) -> nn.Module:
    """`draws` has a leading dimension."""
    if layers := DenseStack.layers_of(bnn.net):
        return DenseStack(bnn, layers, draws)
    return AnyNet(bnn, net_tensors(bnn, draws))


def net_tensors(bnn: BNN, draws: Draw) -> dict[str, Tensor]:
    return {name: draws.weights[name] for name in bnn.net_sites} | dict(draws.statistics or {})


def _in_order(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for layer in module:
            yield from _in_order(layer)
    else:
        yield module
