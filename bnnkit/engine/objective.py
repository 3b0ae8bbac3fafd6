"""An objective as a function of flat lists of tensors, and its gradient by plain autograd."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from bnnkit.engine.channels import ChannelsLast

# A scalar for one chain, from its parameters and its batch: any nest of tensors.
Objective = Callable[[dict[str, Tensor], Any], Tensor]


@dataclass(frozen=True)
class FlatObjective:
    """Each method takes the parameters and then the leaves of a batch."""

    objective: Objective
    names: Sequence[str]
    structure: pytree.TreeSpec  # of a batch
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
                modes.enter_context(ChannelsLast())
            return self.objective(parameters, batch)

    def one_chain(self, *tensors: Tensor) -> list[Tensor]:
        """The value, then the gradients."""
        own = [tensor.detach().requires_grad_() for tensor in tensors[: len(self.names)]]
        with torch.enable_grad():
            value = self.value(*own, *tensors[len(own) :])
        return [value.detach(), *torch.autograd.grad(value, own, materialize_grads=True)]

    def all_chains(self, *tensors: Tensor) -> list[Tensor]:
        """As `one_chain`, under vmap: every tensor has the chains first."""
        count = len(self.names)

        def differentiate(*own: Tensor) -> list[Tensor]:
            # torch.func.grad would import dynamo, which takes seconds.
            value, pull = torch.func.vjp(lambda *p: self.value(*p, *own[count:]), *own[:count])[:2]
            return [value, *pull(torch.ones_like(value))]

        # Fused attention kernels have no batching rule. Where vmap would itself loop, it warns.
        with warnings.catch_warnings(), sdpa_kernel(SDPBackend.MATH):
            warnings.filterwarnings("error", "There is a performance drop")
            return torch.vmap(differentiate, randomness="different")(*tensors)


def leaves_of(batch: Any) -> list[Tensor]:
    """As `pytree.tree_leaves`, which is too slow for the step of a small net."""
    if isinstance(batch, Tensor):
        return [batch]
    parts = batch.values() if isinstance(batch, dict) else batch
    return [leaf for part in parts for leaf in leaves_of(part)]
