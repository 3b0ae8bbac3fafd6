"""A private copy of the user's net, as a pure function of its weights."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from bnnkit.data.inputs import Inputs, Nodes
from bnnkit.model.layers import dropout_rates

Weights = Mapping[str, Tensor]

# "eval": as the net predicts. "sample": the same, but norm layers that are random use the batch's
# statistics. "train": also dropout, and whatever else the net does in training.
# "dropout": as "eval", but with dropout on.
Mode = Literal["eval", "sample", "train", "dropout"]

_NORMS_WITH_STATISTICS = nn.modules.batchnorm._NormBase


class Network:
    """Runs `module` with the tensors named in `random` replaced. Its own state never changes."""

    def __init__(
        self, module: nn.Module, random: Collection[str], padding_rows: Mapping[str, int]
    ) -> None:
        self.module = module.eval()
        self._forward: Callable[..., Any] = module
        self._slots = {name: slots for name, slots in _slots_of(module).items() if name in random}
        self._padding_rows = padding_rows
        norms = {
            name: layer
            for name, layer in module.named_modules()
            if isinstance(layer, _NORMS_WITH_STATISTICS) and layer.running_mean is not None
        }
        held = [slot for slots in self._slots.values() for slot in slots]
        self._live_norms = {
            name: norm for name, norm in norms.items() if _is_live(name, norm, held)
        }
        fixed_norms = [norm for name, norm in norms.items() if name not in self._live_norms]
        # cuDNN differentiates recurrent layers only in training mode.
        self._recurrent = [layer for layer in module.modules() if isinstance(layer, nn.RNNBase)]
        self._training: dict[Mode, list[nn.Module]] = {
            "eval": [],
            "sample": [*self._live_norms.values(), *self._recurrent],
            "train": [layer for layer in module.modules() if layer not in fixed_norms],
            "dropout": [
                *map(module.get_submodule, dropout_rates(module)),
                # In eval mode, these take a fused path that skips their dropout layers.
                *(
                    part
                    for part in module.modules()
                    if isinstance(part, nn.TransformerEncoderLayer)
                ),
            ],
        }
        self._no_statistics = dict.fromkeys(self._own_statistics())

    @property
    def has_statistics(self) -> bool:
        """Whether each draw needs its own running statistics to predict."""
        return bool(self._live_norms)

    @property
    def live_norms(self) -> list[nn.Module]:
        """The layers that have those statistics."""
        return list(self._live_norms.values())

    def calling(self, forward: Callable[..., Any]) -> "Network":
        """The same net, but `forward` runs in its place while it holds a draw."""
        network = copy.copy(self)
        network._forward = forward
        return network

    def __call__(
        self, weights: Weights, x: Inputs, mode: Mode = "eval", statistics: Weights | None = None
    ) -> Tensor:
        """The outputs. In "eval", `statistics` stand in for the net's running statistics."""
        state: dict[str, Any] = self.state(weights)
        state.update(statistics or (self._no_statistics if mode in ("sample", "train") else {}))
        given = {k: t.clone() for k, t in x.graph.tensors.items()} if isinstance(x, Nodes) else x
        args, kwargs = ((), given) if isinstance(given, dict) else ((given,), {})
        silenced = {layer: layer.dropout for layer in self._recurrent if mode == "sample"}
        try:
            for layer in self._training[mode]:
                layer.training = True
            for layer in silenced:
                layer.dropout = 0.0
            # The inside of `functional_call`, which itself refuses to run under Pyro's JIT.
            with _reparametrize_module(self.module, state):
                result = self._forward(*args, **kwargs)
        finally:
            for layer in self._training[mode]:
                layer.training = False
            for layer, dropout in silenced.items():
                layer.dropout = dropout
        outputs = getattr(result, "logits", result)
        if not isinstance(outputs, Tensor):
            raise TypeError(
                f"The net returns a {type(result).__name__}. It must return one tensor, or an "
                "object with .logits. Wrap it in a module that picks the output."
            )
        if isinstance(x, Nodes):
            outputs = x.pick(outputs)
        # Under autocast, only the net works in bf16. The likelihood does not.
        is_cast = outputs.dtype == torch.bfloat16 and torch.is_autocast_enabled(outputs.device.type)
        return outputs.float() if is_cast else outputs

    def state(self, weights: Weights) -> dict[str, Tensor]:
        """Each weight under every name that holds it."""
        state = {}
        for name, slots in self._slots.items():
            value = self.pinned(name, weights[name])
            state.update(dict.fromkeys(slots, value))
        return state

    def pinned(self, name: str, value: Tensor) -> Tensor:
        """`value`, with any leading dimensions, and with the net's own padding row."""
        if name not in self._padding_rows:
            return value
        own = self.module.get_parameter(name).detach()
        is_padding = torch.arange(len(own), device=own.device) == self._padding_rows[name]
        return torch.where(is_padding.unsqueeze(1), own, value)

    @torch.no_grad()
    def statistics(self, weights: Weights, batches: Iterable[Inputs]) -> dict[str, Tensor]:
        """The running statistics that suit `weights`: the plain average over `batches`."""
        statistics = {name: torch.zeros_like(t) for name, t in self._own_statistics().items()}
        momenta = {norm: norm.momentum for norm in self._live_norms.values()}
        try:
            for count, x in enumerate(batches if statistics else (), start=1):
                for norm in momenta:
                    norm.momentum = 1 / count
                self(weights, x, "sample", statistics)
        finally:
            for norm, momentum in momenta.items():
                norm.momentum = momentum
        return statistics

    def plain(self, weights: Weights, statistics: Weights | None = None) -> nn.Module:
        """An ordinary copy of the net that holds one draw, in eval mode."""
        module = copy_of(self.module)
        with torch.no_grad():
            for name in self._slots:
                module.get_parameter(name).copy_(self.pinned(name, weights[name]))
            for name, value in (statistics or {}).items():
                module.get_buffer(name).copy_(value)
        return module

    @torch.inference_mode(False)
    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Network":
        """A copy on another device or in another dtype."""
        return Network(copy_of(self.module)._apply(convert), self._slots, self._padding_rows)

    def _own_statistics(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for prefix, norm in self._live_norms.items()
            for name, buffer in norm.named_buffers(prefix, recurse=False)
        }


@torch.inference_mode(False)  # Autograd could not use a copy that was made in it.
def copy_of(net: nn.Module) -> nn.Module:
    # deepcopy refuses tensors with a history, which weight norm and cached activations leave.
    computed = {
        id(value): value.detach().clone()
        for layer in net.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(net, computed)


def _slots_of(net: nn.Module) -> dict[str, list[str]]:
    """For each parameter, under its first name, every attribute that holds it."""
    holders: dict[int, list[str]] = {}
    for prefix, layer in net.named_modules():
        for name, tensor in layer.named_parameters(prefix, recurse=False, remove_duplicate=False):
            holders.setdefault(id(tensor), []).append(name)
    return {names[0]: names for names in holders.values()}


def _is_live(name: str, norm: nn.Module, random_slots: list[str]) -> bool:
    """A norm layer is fixed with its parameters or, if it has none, with the block around it."""
    owner = name if norm.affine else name.rpartition(".")[0]
    return any(slot.startswith(f"{owner}.") or not owner for slot in random_slots)
