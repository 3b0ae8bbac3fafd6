"""Watch the torch functions that a net calls with its weights.

Module hooks would miss layers that are used through `torch.nn.functional`, and could not tell
that a weight is also used somewhere else.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bnnkit.likelihoods.fisher import Fisher, in_runs
from bnnkit.model import watcher
from bnnkit.torch_internals import keeping_activations

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_STATISTICS_NORM = ("input", "running_mean", "running_var", "weight", "bias")
# The leading arguments of each function, and the dimension that holds its channels.
_MATRICES: dict[Callable[..., Tensor], tuple[tuple[str, ...], int]] = {
    functional.linear: (("input", "weight", "bias"), -1),
    functional.conv1d: (_CONVOLUTION, 1),
    functional.conv2d: (_CONVOLUTION, 1),
    functional.conv3d: (_CONVOLUTION, 1),
}
_NORMS: dict[Callable[..., Tensor], tuple[tuple[str, ...], int]] = {
    functional.batch_norm: (_STATISTICS_NORM, 1),
    functional.instance_norm: (_STATISTICS_NORM, 1),
    functional.group_norm: (("input", "num_groups", "weight", "bias"), 1),
    functional.layer_norm: (("input", "normalized_shape", "weight", "bias"), -1),
    functional.rms_norm: (("input", "normalized_shape", "weight"), -1),
}
_LAYERS = _MATRICES | _NORMS
_SQUASHES = ("softmax", "log_softmax", "sigmoid")


class Jacobian(NamedTuple):
    """J[k, row] = Σ over positions of grads ⊗ inputs, for a site seen as [groups, out, in].

    k counts backward passes. If those start from the roots of Λ, Σ J'J is the curvature.
    """

    grads: Tensor  # [k, rows, positions, groups, out]
    inputs: Tensor  # [rows, positions, groups, in]

    @classmethod
    def of_dense(cls, dense: Tensor) -> "Jacobian":
        """From [k, rows, weights]."""
        return cls(dense[:, :, None, None], dense.new_ones(dense.shape[1], 1, 1, 1))

    @classmethod
    def of_uses(cls, uses: Sequence["Jacobian"]) -> "Jacobian":
        """A layer that runs twice has twice the positions."""
        if len(uses) == 1:
            return uses[0]
        return cls(torch.cat([u.grads for u in uses], 2), torch.cat([u.inputs for u in uses], 1))

    @property
    def is_shared(self) -> bool:
        return self.inputs.shape[1] > 1

    def dense(self) -> Tensor:
        """[k, rows, weights]."""
        return torch.einsum("kblgo,blgi->kbgoi", self.grads, self.inputs).flatten(2)

    def output_gram(self) -> Tensor:
        return gram(self.grads)

    def squares(self) -> Tensor:
        """The diagonal of Σ J'J, as [groups, out, in]."""
        if self.is_shared:
            return self.dense().square().sum((0, 1)).view(*self.grads.shape[3:], -1)
        return torch.einsum("blgo,blgi->goi", self.grads.square().sum(0), self.inputs.square())

    def footprint(self) -> int:
        """About how many numbers working with it takes."""
        dense = self.grads[:, :, 0].numel() * self.inputs.shape[-1] if self.is_shared else 0
        return self.grads.numel() + self.inputs.numel() + dense


class HeadJacobian(NamedTuple):
    """For a layer whose outputs are the net's. Its `grads` are the identity, times √Λ."""

    grads: Fisher | None
    inputs: Tensor  # [rows, positions, 1, in]

    def output_gram(self) -> Tensor:
        assert self.grads is not None
        return self.grads.total().unsqueeze(0)

    def squares(self) -> Tensor:
        assert self.grads is not None
        inputs = self.inputs.flatten(0, 2)
        return (self.grads.diagonal().to(inputs).T @ inputs.square()).unsqueeze(0)

    def footprint(self) -> int:
        return self.inputs.numel()


def gram(vectors: Tensor) -> Tensor:
    """Σ v v' for each group: [..., groups, n] to [groups, n, n]."""
    stacked = vectors.flatten(0, -3).transpose(0, 1)
    return stacked.mT @ stacked


@dataclass
class Call:
    """One run of a dense, convolution or norm layer."""

    function: Callable[..., Tensor]
    sites: dict[str, str]  # "weight" or "bias": the site in that role
    arguments: dict[str, Any]
    inputs: Tensor  # what the weight multiplies
    output: Tensor  # safe from in-place operations, which get `returned`
    returned: Tensor
    history: Any = field(init=False)

    def __post_init__(self) -> None:
        self.history = self.returned.grad_fn

    @property
    def is_norm(self) -> bool:
        return self.function in _NORMS

    def fits(self, rows: int) -> bool:
        """Whether its first dimension can be the rows, or the rows times something."""
        is_batched = _LAYERS[self.function][1] == -1 or self.output.ndim >= self._weight.ndim
        size = self.output.numel() // self._channels
        return is_batched and size > 0 and size % rows == 0

    def gives(self, outputs: Tensor, dim: int) -> bool:
        """Whether `outputs` are this layer's but for their layout, with its channels in `dim`."""
        if self.is_norm or self.arguments.get("groups", 1) > 1:
            return False
        own, runs = in_runs(self.returned, _LAYERS[self.function][1]), in_runs(outputs, dim)
        return (
            self.returned.grad_fn is self.history
            and outputs.data_ptr() == self.returned.data_ptr()
            and own.shape[2] == runs.shape[2]
            and own.flatten().equal(runs.flatten())
        )

    def features(self, role: str, rows: int) -> Tensor:
        """What the weight or the bias multiplies, as [rows, positions, groups, in]."""
        if self.function is functional.linear:
            features = self.inputs.reshape(rows, -1, 1, self.inputs.shape[-1])
            return features if role == "weight" else torch.ones_like(features[..., :1])
        if role == "bias":
            return self.inputs.new_ones(rows, self.output.numel() // self._channels // rows, 1, 1)
        patches = _patches(self.inputs, self._weight.shape[2:], self.arguments)
        return patches.reshape(rows, -1, self.arguments.get("groups", 1), self._weight[0].numel())

    def jacobians(self, grads: Tensor, rows: int) -> Iterator[tuple[str, Jacobian]]:
        """From the derivatives by its output, as [k, *output.shape]."""
        grads = self._channels_last(grads, rows)
        for role, site in self.sites.items():
            if role == "weight" and self.is_norm:
                normalised = self._channels_last(self.inputs.unsqueeze(0), rows)
                yield site, Jacobian.of_dense((grads * normalised).sum((2, 3)))
            elif role == "weight":
                inputs = self.features(role, rows)
                is_grouped = inputs.shape[2] > 1
                split = grads.view(*grads.shape[:3], inputs.shape[2], -1) if is_grouped else grads
                yield site, Jacobian(split, inputs)
            else:
                summed = grads.sum(2, keepdim=True) if grads.shape[2] > 1 else grads
                yield site, Jacobian(summed, grads.new_ones(rows, 1, 1, 1))

    @property
    def _weight(self) -> Tensor:
        weight = self.arguments.get("weight")
        return self.arguments["bias"] if weight is None else weight

    @property
    def _channels(self) -> int:
        return self._weight.numel() if self.is_norm else len(self._weight)

    def _channels_last(self, values: Tensor, rows: int) -> Tensor:
        """[k, *output.shape] to [k, rows, positions, 1, channels]."""
        moved = values.movedim(2, -1) if _LAYERS[self.function][1] == 1 else values
        return moved.reshape(len(values), rows, -1, 1, self._channels)


class Taps(watcher.Watcher):
    """While it is active, layers that use `weights` are recorded, and cut off from them.

    Attributes:
        calls: The layers that ran.
        uses: The sites given to each function, known as a layer or not, in the order of the calls.
    """

    def __init__(self, weights: Mapping[str, Tensor], *, record_layers: bool = True) -> None:
        super().__init__(self._follow)
        self._names = {id(tensor): name for name, tensor in weights.items()}
        self._layers = _LAYERS if record_layers else {}
        self._squashed: tuple[Tensor, Tensor] | None = None
        self.calls: list[Call] = []
        self.uses: list[list[str]] = []

    def logits_of(self, outputs: Tensor) -> Tensor | None:
        """What went into the softmax or sigmoid that gave `outputs`, if one did."""
        return self._squashed[0] if self._squashed and self._squashed[1] is outputs else None

    def _follow(self, call: watcher.Call) -> Any:
        if not (self._names and self._layers):
            return self._run(call)
        with keeping_activations():  # No watcher would see the second pass of a checkpoint.
            return self._run(call)

    def _run(self, call: watcher.Call) -> Any:
        if call.function in self._layers:
            arguments = call.arguments(*self._layers[call.function][0])
            roles = {role: self._names.get(id(arguments.get(role))) for role in ("weight", "bias")}
            sites = {role: site for role, site in roles.items() if site is not None}
            if sites and (call.function in _NORMS or arguments["weight"].ndim > 1):
                return self._record(call.function, arguments, sites)
        result = call.run()
        if self._names and watcher.tensors_in(result):
            given = map(id, watcher.tensors_in((call.args, call.kwargs)))
            if used := [self._names[tensor] for tensor in given if tensor in self._names]:
                self.uses.append(used)
        if call.args and call.name in _SQUASHES:
            self._squashed = (call.args[0], result)
        return result

    def _record(self, function: Any, arguments: dict[str, Any], sites: dict[str, str]) -> Tensor:
        arguments |= {role: arguments[role].detach() for role in sites}
        output = function(**arguments)
        with torch.no_grad():
            if function in _NORMS:
                affine = {role: None for role in ("weight", "bias") if role in arguments}
                inputs = function(**(arguments | affine))
            else:
                inputs = arguments["input"].clone()
        if torch.is_grad_enabled():
            output.requires_grad_()
        self.calls.append(Call(function, sites, arguments, inputs, output, output.clone()))
        return self.calls[-1].returned


def _patches(x: Tensor, kernel: Sequence[int], options: Mapping[str, Any]) -> Tensor:
    """What a convolution's filters meet, as [batch, *positions, channels, *kernel]."""
    count = len(kernel)

    def per_dimension(value: Any) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (count // len(values))

    strides, dilations = (per_dimension(options.get(name, 1)) for name in ("stride", "dilation"))
    spans = [dilation * (size - 1) + 1 for dilation, size in zip(dilations, kernel, strict=True)]
    padding = options.get("padding", 0)
    if padding == "same":
        pads = [((span - 1) // 2, math.ceil((span - 1) / 2)) for span in spans]
    else:
        pads = [(pad, pad) for pad in per_dimension(0 if padding == "valid" else padding)]
    x = functional.pad(x, [side for pad in reversed(pads) for side in pad])
    for dimension in range(count):
        x = x.unfold(2 + dimension, spans[dimension], strides[dimension])
        x = x[..., :: dilations[dimension]]
    return x.movedim(1, 1 + count)
