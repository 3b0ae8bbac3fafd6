"""The ways to get every chain's gradient for one shape of batch."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bnnkit.gradients.objective import FlatObjective
from bnnkit.gradients.traced.replay import Replay, Trace
from bnnkit.run.chain_state import ChainStates
from bnnkit.torch_internals import add_each

Chains = int | slice  # one chain, or a group under vmap

_ROUNDING = 2e-5


class Target:
    """Where gradients are added: a tensor for each parameter, with the chains first."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = list(tensors)
        self._parts: dict[object, list[Tensor]] = {}

    def of(self, chains: Chains) -> list[Tensor]:
        key = chains if isinstance(chains, int) else (chains.start, chains.stop)
        if key not in self._parts:
            self._parts[key] = [tensor[chains] for tensor in self.tensors]
        return self._parts[key]


@dataclass(frozen=True)
class Loop:
    """Plain autograd, chain by chain: the oracle of the other paths."""

    objective: FlatObjective
    parameters: Sequence[Tensor]
    reason: str = ""
    states: ChainStates | None = None

    def add_to(self, target: Target, leaves: Sequence[Tensor], alpha: float) -> Tensor:
        """Add `alpha` times the gradients to `target`, and return the values."""
        values = []
        for chain in range(len(leaves[0])):
            value, *gradients = self._differentiate(chain, leaves)
            add_each(target.of(chain), gradients, alpha)
            values.append(value)
        return torch.stack(values)

    def first_chain(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """Its value and then its gradients, to check a path by."""
        return self._differentiate(0, leaves)

    def describe(self) -> str:
        return f"loop{', channels last' * self.objective.channels_last} ({self.reason})"

    def _differentiate(self, chain: int, leaves: Sequence[Tensor]) -> list[Tensor]:
        tensors = (tensor[chain] for tensor in (*self.parameters, *leaves))
        with nullcontext() if self.states is None else self.states.of(chain):
            return self.objective.one_chain(*tensors)


@dataclass(frozen=True)
class Task:
    """The gradient of some chains on one piece of their batches."""

    chains: Chains
    piece: int
    trace: Trace
    replay: Replay


@dataclass(frozen=True)
class Traced:
    """Replays its tasks, on `workers` if there are any.

    Results are added in the order of the tasks, whichever thread ran them and whenever it did.
    """

    tasks: Sequence[Task]
    pieces: int = 1
    with_rows: int = 0  # how many of the leaves are split into pieces
    channels_last: bool = False
    workers: Executor | None = None

    def add_to(self, target: Target, leaves: Sequence[Tensor], alpha: float) -> Tensor:
        if len(self.tasks) == 1 and isinstance(self.tasks[0].chains, slice):
            values, *gradients = self.tasks[0].replay(*leaves)
            add_each(target.tensors, gradients, alpha)
            return values
        each = map if self.workers is None else self.workers.map
        results = each(lambda task: self._run(task, leaves), self.tasks)
        parts = []
        for task, (value, *gradients) in zip(self.tasks, results, strict=True):
            add_each(target.of(task.chains), gradients, alpha)
            parts.append(value)
        values = torch.hstack(parts)
        return values if self.pieces == 1 else values.view(-1, self.pieces).sum(1)

    def first_chain(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        results = [self._run(task, leaves) for task in self.tasks[: self.pieces]]
        if isinstance(self.tasks[0].chains, slice):
            return [tensor[0] for tensor in results[0]]
        return [torch.stack(parts).sum(0) for parts in zip(*results, strict=True)]

    def describe(self) -> str:
        facts = {
            "traced": True,
            "chain by chain": isinstance(self.tasks[0].chains, int) and self.tasks[-1].chains != 0,
            "channels last": self.channels_last,
            **dict.fromkeys(self.tasks[0].trace.kernels, True),
            f"{self.pieces} pieces": self.pieces > 1,
            "on worker threads": self.workers is not None,
        }
        return ", ".join(fact for fact, holds in facts.items() if holds)

    def _run(self, task: Task, leaves: Sequence[Tensor]) -> Sequence[Tensor]:
        own = [leaf[task.chains] for leaf in leaves]
        with torch.enable_grad():  # or oneDNN's LSTM keeps nothing for its backward pass
            return task.replay(*split(own, self.with_rows, self.pieces)[task.piece])


Path = Loop | Traced


def split(leaves: Sequence[Tensor], with_rows: int, count: int) -> list[Sequence[Tensor]]:
    """One chain's batch in `count` pieces. The first `with_rows` leaves hold rows."""
    if count == 1:
        return [leaves]
    parts = zip(*(leaf.tensor_split(count) for leaf in leaves[:with_rows]), strict=True)
    return [(*part, *leaves[with_rows:]) for part in parts]


def is_sum_over_rows(
    objective: FlatObjective,
    parameters: Sequence[Tensor],
    leaves: Sequence[Tensor],
    with_rows: int,
    count: int,
) -> bool:
    """Whether no row sees another, or the size of its batch, by two trials on the net itself."""
    objective = replace(objective, in_bf16=False)
    pieces = split(leaves, with_rows, count)
    if _lets_nan_spread(objective, parameters, pieces[0], with_rows):
        return False
    whole = objective.value(*parameters, *leaves)
    values = torch.stack([objective.value(*parameters, *piece) for piece in pieces])
    return bool((values.sum() - whole).abs() <= _ROUNDING * values.abs().sum())


def _lets_nan_spread(
    objective: FlatObjective, parameters: Sequence[Tensor], leaves: Sequence[Tensor], with_rows: int
) -> bool:
    """NaN passes a gate that is zero or a clamp that is idle now, and may open later in the run."""
    leaves = [leaf.clone() for leaf in leaves]
    poisoned = [leaf for leaf in leaves[:with_rows] if leaf.is_floating_point()]
    for leaf in poisoned:
        leaf[0] = math.nan
        leaf.requires_grad_()
    with torch.enable_grad():
        value = objective.value(*parameters, *leaves)
    if not value.requires_grad:
        return False
    gradients = torch.autograd.grad(value, poisoned, materialize_grads=True)
    return any(gradient[1:].isnan().any() for gradient in gradients)
