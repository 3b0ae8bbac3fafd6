"""A method's steps on a GPU: on fixed buffers, and replayed from CUDA graphs where that holds.

A step is a function of a batch and some arguments, which updates its state in place and returns
a tensor. Arguments that are floats reach it as 0-d tensors, so a graph follows them. The others,
and the batch's shape, make up the kind of a step, and each kind has graphs of its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bnnkit.data.batches import ArrayRows, Batch, Endless
from bnnkit.data.inputs import map_inputs
from bnnkit.gradients import capture
from bnnkit.gradients.declining import DeclinedError
from bnnkit.gradients.gradient import Gradient
from bnnkit.gradients.objective import leaves_of
from bnnkit.run.context import Run
from bnnkit.storage import state as stored

Step = Callable[..., Tensor]
Arguments = tuple[Any, ...]

_BLOCK = 8  # steps in a graph, where so many of one kind follow each other
_MOST_GRAPHS = 48
# Of the change that the steps make. Loose, because sums on a GPU have no fixed order.
_TOLERANCE, _HALF_TOLERANCE = 0.05, 0.25


def graphs_for(run: Run, gradient: object) -> "Graphs | None":
    """None where the steps are simply called. `gradient` is the back end that they use."""
    is_wanted = run.bnn.device.type in capture.DEVICE_TYPES and run.compile is not False
    return Graphs(run, gradient) if is_wanted and isinstance(gradient, Gradient) else None


class _Block:
    """Steps of one kind, with the buffers from which they read their coefficients and batches."""

    def __init__(self, run: Run, kind: Arguments, count: int, rows: Tensor | Batch | None) -> None:
        self.uses = 0
        self.replay: Callable[[], Tensor] | None = None
        self.is_checked = False
        shape, like = (count, kind.count(float)), run.bnn
        self._coefficients = torch.empty(shape, dtype=like.dtype, device=like.device)
        self._arguments = [
            [next(numbers) if part is float else part for part in kind]
            for numbers in map(iter, self._coefficients.unbind())
        ]
        self._rows = rows
        if isinstance(rows, Batch):  # It may be a view of the user's own tensor.
            self._rows = Batch(map_inputs(Tensor.clone, rows.x), rows.y.clone())

    def fill(self, arguments: Sequence[Arguments], rows: Tensor | Batch | None) -> None:
        numbers = [[part for part in each if isinstance(part, float)] for each in arguments]
        on_host = torch.tensor(numbers, dtype=self._coefficients.dtype, device="cpu")
        self._coefficients.copy_(on_host, non_blocking=True)
        if rows is not self._rows:
            for own, given in zip(leaves_of(self._rows), leaves_of(rows), strict=True):
                own.copy_(given)

    def run(self, step: Step, batch_at: Callable[[Tensor | None], Batch | None]) -> Tensor:
        values = []
        for place, arguments in enumerate(self._arguments):
            batch: Any = self._rows
            if not isinstance(batch, Batch):
                batch = batch_at(None if batch is None else batch[place])
            values.append(step(batch, *arguments))
        return torch.stack(values)


class Graphs:
    """A block's first use is plain, its second is captured, and its third checks the graph.

    All three, and any later use, launch the same kernels, so a run does not depend on which.
    """

    def __init__(self, run: Run, gradient: Gradient) -> None:
        self._run, self._gradient = run, gradient
        self._blocks: dict[object, _Block] = {}
        self._capturer: capture.Capturer | None = capture.Capturer(run.generator)
        self._gathers = isinstance(run.batches.rows, ArrayRows) and run.batches.augment is None
        self._all_rows: Batch | None = None

    def take(
        self, step: Step, arguments: Sequence[Arguments], batches: Endless | None, state: object
    ) -> Tensor:
        """A step for each of `arguments`. Returns their results, stacked.

        Args:
            batches: None for a step that reads the data itself.
            state: Holds all that a step changes, in a form that a checkpoint could store.
        """
        kinds = [tuple(float if isinstance(a, float) else a for a in each) for each in arguments]
        batch_at = self._batch_at if batches is not None else lambda rows: None
        values, done = [], 0
        while done < len(kinds):
            is_long = kinds[done : done + _BLOCK].count(kinds[done]) == _BLOCK
            count = _BLOCK if is_long and self._has_block_of(batches) else 1
            rows = None if batches is None else self._next_rows(batches, count)
            block = self._block(kinds[done], count, rows)
            block.fill(arguments[done : done + count], rows)
            values.append(self._advance(block, partial(block.run, step, batch_at), state))
            done += count
        return values[0] if len(values) == 1 else torch.cat(values)

    def _has_block_of(self, batches: Endless | None) -> bool:
        """A shuffle or an augmentation draws random numbers between two steps, outside a graph."""
        return batches is None or (self._gathers and batches.alike() >= _BLOCK)

    def _next_rows(self, batches: Endless, count: int) -> Tensor | Batch | None:
        """Indices as [steps, chains, rows], a batch that Python has made, or None for all rows."""
        if not self._gathers:
            return next(batches)
        if self._run.batches.per_epoch > 1:
            return torch.stack([batches.next_indices() for _ in range(count)])
        self._all_rows = self._all_rows or next(batches)
        return None

    def _batch_at(self, indices: Tensor | None) -> Batch | None:
        return self._all_rows if indices is None else next(self._run.batches.gather([indices]))

    def _block(self, kind: Arguments, count: int, rows: Tensor | Batch | None) -> _Block:
        leaves = [] if rows is None else leaves_of(rows)
        key = (kind, count, *((leaf.shape, leaf.dtype) for leaf in leaves))
        block = self._blocks.get(key) or _Block(self._run, kind, count, rows)
        if len(self._blocks) < _MOST_GRAPHS:
            self._blocks[key] = block
        return block

    def _advance(self, block: _Block, steps: Callable[[], Tensor], state: object) -> Tensor:
        block.uses += 1
        if block.replay is not None and block.is_checked:
            return block.replay().clone()
        if block.replay is not None:
            return self._checked(block, steps, state)
        # The plain loop runs the net's own Python, which a graph would leave out.
        if block.uses != 2 or self._capturer is None or not self._gradient.is_traced:
            return steps()
        values, obstacle = self._capturer.rehearse(steps)
        try:
            if obstacle:
                raise DeclinedError(obstacle)
            block.replay = self._capturer.capture(steps)
        except DeclinedError as reason:
            self._give_up(str(reason))
        return values

    def _checked(self, block: _Block, steps: Callable[[], Tensor], state: object) -> Tensor:
        """Take the steps by the graph, go back, and take them plainly."""
        assert block.replay is not None
        named: dict[str, Tensor] = {}
        stored.capture(state, "state", named)
        tensors, randomness = list(named.values()), stored.Randomness(self._run.generator)
        try:
            before = [tensor.clone() for tensor in tensors]
            found = [torch.empty_like(tensor) for tensor in tensors]
        except torch.OutOfMemoryError:
            self._give_up("there is no memory to check a graph")
            return steps()
        replayed = block.replay().clone()
        for tensor, old, new in zip(tensors, before, found, strict=True):
            new.copy_(tensor)
            tensor.copy_(old)
        randomness.restored()
        values = steps()
        if all(tensor.isfinite().all() for tensor in (values, *tensors)):  # or else another time
            if self._agree(replayed, values, 0.0) and all(map(self._agree, found, tensors, before)):
                block.is_checked = self._gradient.is_captured = True
            else:
                self._give_up("its graph disagrees with plain steps")
        return values

    def _agree(self, found: Tensor, expected: Tensor, before: Tensor | float) -> bool:
        is_half = self._run.precision == "bf16" or self._run.bnn.network.has_half_precision
        change = (_HALF_TOLERANCE if is_half else _TOLERANCE) * (expected - before).norm()
        rounding = torch.finfo(expected.dtype).eps * expected.norm()
        return bool((found - expected).norm() <= change + rounding)

    def _give_up(self, reason: str) -> None:
        self._run.slow_path.append(f"a step cannot be replayed as a CUDA graph ({reason})")
        self._capturer, self._gradient.is_captured = None, False
        for block in self._blocks.values():
            block.replay = None
