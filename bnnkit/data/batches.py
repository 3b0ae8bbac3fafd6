"""Checked training rows, and their minibatches: one independent order for each chain."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bnnkit.data.inputs import Inputs, in_pieces, map_inputs, named_inputs
from bnnkit.data.sources import LazyRows

Augment = Callable[[Any, torch.Generator], Any]


class Batch(NamedTuple):
    x: Inputs
    y: Tensor


@dataclass(frozen=True)
class ArrayRows:
    """Rows that are ready for the net: checked, converted and on its device."""

    x: Inputs
    y: Tensor
    need_company: bool = False  # whether the net cannot be fitted to one row, as with BatchNorm
    weighted: bool = False  # whether y is packed with weights, as `data.weights` lays out

    def __len__(self) -> int:
        return len(self.y)

    def read(self, plan: Sequence[Tensor]) -> Iterator[Batch]:
        """A fresh copy of the rows at each tensor of indices in `plan`."""
        for rows in plan:
            take = partial(torch.index_select, dim=0, index=rows)
            yield Batch(map_inputs(take, self.x), take(self.y))


@dataclass(frozen=True)
class DatasetRows:
    source: LazyRows
    encode: Callable[[Inputs, Any], Batch]
    need_company: bool = False
    weighted: bool = False

    def __len__(self) -> int:
        return len(self.source.rows)

    def read(self, plan: Sequence[Tensor]) -> Iterator[Batch]:
        return (self.encode(x, y) for x, y in self.source.read(rows.tolist() for rows in plan))


Rows = ArrayRows | DatasetRows


@dataclass(frozen=True)
class Minibatches:
    """Splits each epoch into batches of nearly equal size, at most `batch_size`.

    A short last batch would be scaled up by N / B like the rest, and its noisy gradient would
    heat the chain. A row that would be left alone under BatchNorm joins another batch.
    """

    rows: Rows
    batch_size: int
    generator: torch.Generator
    augment: Augment | None = None

    @property
    def per_epoch(self) -> int:
        count = -(-len(self.rows) // self.batch_size)
        if self.rows.need_company and self.batch_size > 1:
            return min(count, max(1, len(self.rows) // 2))
        return count

    def epoch(self, chains: int) -> Iterator[Batch]:
        """Batches shaped [chains, rows, ...], which show each row to each chain once."""
        return self.read(self.orders(chains))

    def orders(self, chains: int) -> Tensor:
        return torch.stack([self._order() for _ in range(chains)])

    def read(self, orders: Tensor, first: int = 0) -> Iterator[Batch]:
        """The batches of one epoch, from number `first` on."""
        yield from self.gather(orders.tensor_split(self.per_epoch, dim=1)[first:])

    def gather(self, plan: Sequence[Tensor]) -> Iterator[Batch]:
        """A batch for each tensor of indices, which is [chains, rows]."""
        chains = len(plan[0])

        def by_chain(tensor: Tensor) -> Tensor:
            return tensor.view(chains, -1, *tensor.shape[1:])

        for x, y in self.rows.read([rows.flatten() for rows in plan]):
            yield Batch(map_inputs(by_chain, self._augmented(x)), by_chain(y))

    def endless(self, chains: int) -> "Endless":
        return Endless(self, chains)

    def inputs(self, most: int) -> Iterator[Inputs]:
        """Up to `most` batches of one shuffled epoch, with no chain dimension or augmentation."""
        plan = self._order().tensor_split(self.per_epoch)[:most]
        return (batch.x for batch in self.rows.read(plan))

    def in_order(self) -> Iterator[Batch]:
        """Every row once, with no chain dimension or augmentation."""
        rows = torch.arange(len(self.rows), device=self.generator.device)
        return self.rows.read(rows.tensor_split(self.per_epoch))

    def in_bounded_pieces(self) -> Iterator[Batch]:
        """As `in_order`, in runs of rows whose activations take bounded memory."""
        for batch, y in self.in_order():
            for rows, x in in_pieces(batch):
                yield Batch(x, y[rows])

    def check_size(self) -> None:
        """For work that takes BatchNorm's statistics from each batch."""
        if self.rows.need_company and self.batch_size == 1:
            fix = "Pass more rows" if len(self.rows) == 1 else "Raise batch_size"
            raise ValueError(
                "Each batch holds one row, but BatchNorm needs at least two to take its "
                f"statistics from. {fix}, keep the norm layers fixed, or use LayerNorm."
            )

    def _order(self) -> Tensor:
        self.check_size()
        device = self.generator.device
        if self.per_epoch == 1:
            return torch.arange(len(self.rows), device=device)
        return torch.randperm(len(self.rows), generator=self.generator, device=device)

    def _augmented(self, x: Inputs) -> Inputs:
        if self.augment is None:
            return x
        changed = self.augment(x, self.generator)
        lengths = (list(map(len, named_inputs(each).values())) for each in (x, changed))
        if not isinstance(changed, type(x)) or operator.ne(*lengths):
            raise ValueError("augment(x, generator) must return inputs with the same rows as x.")
        return map_inputs(Tensor.contiguous, changed)


@dataclass
class EpochState:
    orders: Tensor | None = None  # of each chain's rows; None between two epochs
    batch: int = 0


class Endless(Iterator[Batch]):
    """Epoch after epoch. Unlike a generator, it can be saved at any batch."""

    def __init__(self, batches: Minibatches, chains: int) -> None:
        self._batches, self._chains, self._per_epoch = batches, chains, batches.per_epoch
        self.state = EpochState()
        self._rest: Iterator[Batch] = iter(())

    def __next__(self) -> Batch:
        state = self.state
        if state.orders is None:
            state.orders, state.batch = self._batches.orders(self._chains), 0
            self.restored()
        state.batch += 1
        if state.batch == self._per_epoch:
            state.orders = None
        return next(self._rest)

    def next_indices(self) -> Tensor:
        """In place of the next batch, its rows as [chains, rows], for `Minibatches.gather`."""
        state, (size, longer) = self.state, divmod(len(self._batches.rows), self._per_epoch)
        if state.orders is None:
            state.orders, state.batch = self._batches.orders(self._chains), 0
        start = state.batch * size + min(state.batch, longer)
        indices = state.orders[:, start : start + size + (state.batch < longer)]
        state.batch += 1
        if state.batch == self._per_epoch:
            state.orders = None
        self.restored()
        return indices

    def alike(self) -> float:
        """How many of the next batches have one size, with no shuffle between them."""
        if self._per_epoch == 1:
            return math.inf
        done = 0 if self.state.orders is None else self.state.batch
        longer = len(self._batches.rows) % self._per_epoch
        return (longer if done < longer else self._per_epoch) - done

    def restored(self) -> None:
        if self.state.orders is not None:
            self._rest = self._batches.read(self.state.orders, self.state.batch)
