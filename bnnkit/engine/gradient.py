"""The gradient of one objective for all chains at once."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from bnnkit.engine.layout import Layout
from bnnkit.engine.tracing import UntraceableError, trace

# A scalar for one chain, from its parameters and its batch: any nest of tensors.
Objective = Callable[[dict[str, Tensor], Any], Tensor]

# add_gradient(out, batch, alpha) does out += alpha * gradient, and returns each chain's value.
AddGradient = Callable[[Tensor, Any, float], Tensor]

# Parameters to the values and the gradients, both with the chains first.
_Replay = Callable[..., tuple[Tensor, Sequence[Tensor]]]

_MOST_TRACES = 4  # Batches of ever new shapes, such as padded text, never repay a trace.


class Gradient:
    """Differentiates `objective` at `position`, a [chains, size] buffer that is updated in place.

    The plain way is a loop over chains with autograd. With `vectorise`, each shape of batch is
    also traced under `vmap`, and the trace takes over once it has agreed with the loop.
    """

    def __init__(
        self, objective: Objective, layout: Layout, position: Tensor, *, vectorise: bool
    ) -> None:
        self.objective = objective
        self.layout = layout
        self.why_looping = None if vectorise else "convolutions, or compile=False"
        self._parameters = layout.views(position)
        self._replays: dict[tuple[torch.Size, ...], _Replay] = {}
        self._target: tuple[Tensor, list[Tensor]] | None = None

    def add_to(self, out: Tensor, batch: Any, alpha: float) -> Tensor:
        """Add `alpha` times each chain's gradient to `out`, and return each chain's value.

        Every tensor in `batch` has the chains first.
        """
        if self._target is None or self._target[0] is not out:
            self._target = out, list(self.layout.views(out).values())
        leaves = _leaves(batch)
        shapes = tuple([leaf.shape for leaf in leaves])
        if self.why_looping is None and shapes not in self._replays:
            self._try_trace(shapes, batch)
        replay = self._replays.get(shapes)
        values, gradients = self._loop(batch) if replay is None else replay(*leaves)
        torch._foreach_add_(self._target[1], list(gradients), alpha=alpha)
        return values

    def describe(self) -> str:
        """Which way was taken, for the record of a run."""
        return "traced" if self.why_looping is None else f"loop ({self.why_looping})"

    def _loop(self, batch: Any) -> tuple[Tensor, list[Tensor]]:
        values, gradients = [], []
        for chain in range(len(next(iter(self._parameters.values())))):
            own = {name: p[chain].detach().requires_grad_() for name, p in self._parameters.items()}
            rows = pytree.tree_map(lambda tensor, chain=chain: tensor[chain].clone(), batch)
            with torch.enable_grad():
                value = self.objective(own, rows)
            gradients.append(torch.autograd.grad(value, list(own.values()), materialize_grads=True))
            values.append(value.detach())
        return torch.stack(values), [torch.stack(each) for each in zip(*gradients, strict=True)]

    def _try_trace(self, shapes: tuple[torch.Size, ...], batch: Any) -> None:
        if len(self._replays) == _MOST_TRACES:
            self.why_looping = "the batches keep changing shape"
            return
        try:
            self._replays[shapes] = self._checked_trace(batch)
        except Exception as error:  # Whatever vmap cannot do, the loop does or reports.
            self.why_looping = str(error).partition("\n")[0]

    def _checked_trace(self, batch: Any) -> _Replay:
        names = list(self._parameters)
        leaves, structure = pytree.tree_flatten(batch)
        differentiate = torch.func.grad_and_value(self.objective)

        def for_all_chains(*tensors: Tensor) -> tuple[Tensor, list[Tensor]]:
            parameters = dict(zip(names, tensors, strict=False))
            rows = pytree.tree_unflatten(tensors[len(names) :], structure)
            gradients, values = torch.vmap(differentiate, randomness="different")(parameters, rows)
            return values, [gradients[name] for name in names]

        def copies() -> list[Tensor]:  # A net may overwrite its input.
            return [leaf.clone() for leaf in leaves]

        # Fused attention kernels have no batching rule. Where vmap would itself loop, it warns.
        with warnings.catch_warnings(), sdpa_kernel(SDPBackend.MATH):
            warnings.filterwarnings("error", "There is a performance drop")
            replay = trace(for_all_chains, list(self._parameters.values()), copies())
        first, second = replay(*copies()), replay(*copies())
        is_random = not torch.equal(first[0], second[0])
        if not is_random and not _agree(first, self._loop(batch)):
            raise UntraceableError("the trace disagrees with the loop")
        return replay


def _leaves(batch: Any) -> list[Tensor]:
    """As `pytree.tree_leaves`, which is too slow for the step of a small net."""
    if isinstance(batch, Tensor):
        return [batch]
    parts = batch.values() if isinstance(batch, dict) else batch
    return [leaf for part in parts for leaf in _leaves(part)]


def _agree(first: tuple[Tensor, Sequence[Tensor]], second: tuple[Tensor, Sequence[Tensor]]) -> bool:
    # Loose, because rounding can put a unit on the other side of a kink.
    a, b = (torch.cat([g.flatten() for g in gradients]) for _, gradients in (first, second))
    return bool((a - b).norm() <= 0.01 * b.norm())
