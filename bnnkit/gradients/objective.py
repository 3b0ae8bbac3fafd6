"""An objective as a function of flat lists of tensors, and its gradient by plain autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bnnkit.model.watcher import Call, Watcher
from bnnkit.runtime import vmap_fallback
from bnnkit.torch_internals import pytree, version_of

# A scalar for one chain, from its parameters and its batch: any nest of tensors.
Objective = Callable[[dict[str, Tensor], Any], Tensor]
_FORMATS: dict[Any, tuple[int, torch.memory_format]] = {
    torch.conv2d: (4, torch.channels_last),
    torch.conv_transpose2d: (4, torch.channels_last),
    torch.conv3d: (5, torch.channels_last_3d),
}


@dataclass(frozen=True)
class FlatObjective:
    """Each method takes the parameters and then the leaves of a batch."""

    objective: Objective
    names: Sequence[str]
    structure: Any  # of a batch
    in_bf16: bool = False
    channels_last: bool = False

    def value(self, *tensors: Tensor) -> Tensor:
        parameters = dict(zip(self.names, tensors, strict=False))
        leaves = [leaf.clone() for leaf in tensors[len(self.names) :]]  # A net may overwrite them.
        batch = pytree.tree_unflatten(leaves, self.structure)
        with ExitStack() as modes:
            if self.in_bf16:
                device = tensors[0].device.type
                modes.enter_context(torch.autocast(device, torch.bfloat16, cache_enabled=False))
            if self.channels_last:
                modes.enter_context(channels_last())
            return self.objective(parameters, batch)

    def one_chain(self, *tensors: Tensor) -> list[Tensor]:
        """The value, then the gradients."""
        return self._by_autograd(self.value, tensors)

    def all_chains(self, *tensors: Tensor) -> list[Tensor]:
        """As `one_chain`, but every tensor has the chains first."""
        return self._by_autograd(_over_chains(self.value), tensors)

    def in_functorch(self, *tensors: Tensor) -> list[Tensor]:
        """As `all_chains`. It takes recurrent layers too, but its first use costs seconds."""
        differentiate = torch.func.grad_and_value(self.value, tuple(range(len(self.names))))
        gradients, values = _over_chains(differentiate)(*tensors)
        return [values, *gradients]

    def _by_autograd(self, value: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        own = [tensor.detach().requires_grad_() for tensor in tensors[: len(self.names)]]
        with torch.enable_grad():
            values = value(*own, *tensors[len(own) :])
            total = values.sum() if values.ndim else values
        return [values.detach(), *torch.autograd.grad(total, own, materialize_grads=True)]


def _over_chains(function: Callable[..., Any]) -> Callable[..., Any]:
    def mapped(*tensors: Tensor) -> Any:
        # Fused attention kernels have no batching rule. Where vmap would itself loop, it warns.
        with vmap_fallback("error"), sdpa_kernel(SDPBackend.MATH):
            return torch.vmap(function, randomness="different")(*tensors)

    return mapped


def leaves_of(batch: Any) -> list[Tensor]:
    """As `pytree.tree_leaves`, which is too slow for the step of a small net."""
    if isinstance(batch, Tensor):
        return [batch]
    parts = batch.values() if isinstance(batch, dict) else batch
    return [leaf for part in parts for leaf in leaves_of(part)]


@contextmanager
def channels_last() -> Iterator[None]:
    """Shapes and values stay as they are. The layers after a convolution inherit its layout."""
    parted: list[tuple[Tensor, object]] = []  # tensors that should share their memory

    def run(call: Call) -> Any:
        function, args, kwargs = call
        if function in _FORMATS and args and args[0].ndim == _FORMATS[function][0]:
            return function(args[0].to(memory_format=_FORMATS[function][1]), *args[1:], **kwargs)
        try:
            return call.run()
        except RuntimeError:
            if function is not Tensor.view:
                raise
        copy = args[0].contiguous().view(*args[1:], **kwargs)  # the usual x.view(len(x), -1)
        parted.extend((tensor, version_of(tensor)) for tensor in (args[0], copy))
        return copy

    with Watcher(run):
        yield
    if any(version_of(tensor) != version for tensor, version in parted):
        raise RuntimeError(
            "The net writes to a view that channels_last cannot give. Pass compile=False."
        )
