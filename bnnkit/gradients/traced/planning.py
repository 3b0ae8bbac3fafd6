"""Choose a path for each shape of batch, by estimates that ignore the load on the machine."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from bnnkit.gradients.objective import FlatObjective
from bnnkit.gradients.paths import Chains, Loop, Path, Target, Task, Traced
from bnnkit.gradients.traced.compiling import compiled, repays_compiling
from bnnkit.gradients.traced.costs import Cost
from bnnkit.gradients.traced.pieces import count_pieces, is_sum_over_rows, split
from bnnkit.gradients.traced.recorder import TooLongError, UntraceableError
from bnnkit.gradients.traced.replay import Replay, Trace
from bnnkit.run.context import WORK_FOR_THREADS, Run
from bnnkit.run.notes import note_uncompiled
from bnnkit.runtime import seeded
from bnnkit.runtime import threads as using_threads

_FEWEST_GRADIENTS = 12  # in a run. Tracing and checking a large net take about half as many.
_FREE_OPERATIONS = 200  # recorded in a blink
_OPERATIONS_PER_GRADIENT = 2  # one more may be recorded for each half gradient in the run
_MOST_OPERATIONS = 12_000

# Seconds of work.
_TINY_CONVOLUTIONS = 5e-4  # for a chain: below this, vmap's grouped convolutions win
_WORTH_A_WORKER = 1e-3  # for a task
_WORTH_THREADS = 5e-4  # for an operation: each waits for its slowest thread, which may be shut out
_WORK_PER_OVERHEAD = 4  # workers take turns at the overhead, which holds Python's lock


class Planner:
    """Each fast path must agree with the loop before it takes over.

    Args:
        parameters: With the chains first, and only ever updated in place.
        steps: The length of the run, or 0 if that is not known.
        with_rows: How many leaves of a batch, from the first, hold rows that may be split.
    """

    def __init__(
        self,
        objective: FlatObjective,
        parameters: Sequence[Tensor],
        run: Run,
        steps: int,
        with_rows: int,
    ) -> None:
        self._objective, self._run, self._steps = objective, run, steps
        self._objectives = {False: objective, True: replace(objective, channels_last=True)}
        self._parameters, self._with_rows = Target(parameters), with_rows
        self._chains, self._on_cpu = len(parameters[0]), parameters[0].is_cpu
        self._channels_last = run.has_convolutions and (self._on_cpu or objective.in_bf16)
        self._traces: dict[object, Trace] = {}
        self._probe: Trace | None = None  # of one chain, on the first batch
        # Compiled for the CPU, convolutions and pooling are slower than oneDNN's and torch's own.
        self._may_compile = not run.has_convolutions if self._on_cpu else run.compile is True
        self._loop: Loop | None = None
        if run.compile is False:
            self._loop = Loop(objective, parameters, "compile=False")
        elif run.compile == "auto" and 0 < steps * self._chains < _FEWEST_GRADIENTS:
            self._loop = Loop(objective, parameters, "the run is short")

    def path(self, leaves: Sequence[Tensor]) -> Path:
        if self._loop is not None:
            return self._loop
        work = leaves[0].shape[1] * sum(tensor.numel() for tensor in self._parameters.of(0))
        with using_threads(1 if work < WORK_FOR_THREADS else torch.get_num_threads()):
            path = self._uncompiled(leaves)
        if isinstance(path, Loop):
            return path
        cost = path.tasks[0].trace.cost
        if self._on_cpu and cost.work < _WORTH_THREADS * cost.operations:
            self._run.keep_to_one_thread()
        return self._compiled(path, leaves) if self._should_compile(path, leaves) else path

    def _uncompiled(self, leaves: Sequence[Tensor]) -> Loop | Traced:
        expected = self._first_chain(Loop(self._objective, self._parameters.tensors, ""), leaves)
        if not all(tensor.isfinite().all() for tensor in expected):
            return self.loop("the first gradient is not finite", leaves)
        try:
            return self._traced(leaves, expected)
        except Exception as error:  # The loop has just shown that the net itself is sound.
            if not isinstance(error, TooLongError):
                note_uncompiled(f"the net cannot be traced ({_first_line(error)})")
            return self.loop(_first_line(error), leaves)

    def loop(self, reason: str, leaves: Sequence[Tensor]) -> Loop:
        """Give up tracing new shapes."""
        if self._loop is None:
            self._loop = plain = Loop(self._objective, self._parameters.tensors, reason)
            if self._channels_last:
                faster = replace(plain, objective=self._objectives[True])
                with suppress(Exception):
                    self._check(faster, leaves, self._first_chain(plain, leaves))
                    self._loop = faster
        return self._loop

    def _traced(self, leaves: Sequence[Tensor], expected: list[Tensor]) -> Traced:
        if self._channels_last:
            try:
                return self._best(leaves, expected, channels_last=True)
            except UntraceableError:
                raise
            except Exception:  # The net needs the usual layout, or draws its masks by it.
                self._channels_last = False
        return self._best(leaves, expected, channels_last=False)

    def _best(
        self, leaves: Sequence[Tensor], expected: list[Tensor], channels_last: bool
    ) -> Traced:
        objective = self._objectives[channels_last]
        if self._probe is None:
            self._probe = self._trace(objective.one_chain, 0, [leaf[0] for leaf in leaves])
        for attempt in self._attempts(objective, leaves, expected, self._probe):
            with suppress(Exception):  # Whatever these cannot do, the plainer trace does.
                if (path := attempt()) is not None:
                    return path
        return self._by_chain(objective, leaves, expected, pieces=1)

    def _attempts(
        self,
        objective: FlatObjective,
        leaves: Sequence[Tensor],
        expected: list[Tensor],
        probe: Trace,
    ) -> Iterator[Callable[[], Traced | None]]:
        cost, threads = probe.cost, self._run.threads
        pieces = 1
        if self._on_cpu and self._with_rows and not probe.is_random:
            weight_bytes = sum(tensor.nbytes for tensor in self._parameters.of(0))
            pieces = count_pieces(cost, leaves[0].shape[1], weight_bytes, threads / self._chains)
        if pieces > 1:
            yield partial(self._in_pieces, objective, leaves, expected, pieces)
        if self._chains > 1 and (not cost.largest_image or cost.work < _TINY_CONVOLUTIONS):
            for function in (self._objective.all_chains, self._objective.all_chains_in_functorch):
                yield partial(self._under_vmap, function, leaves, expected, probe)

    def _in_pieces(
        self,
        objective: FlatObjective,
        leaves: Sequence[Tensor],
        expected: list[Tensor],
        pieces: int,
    ) -> Traced | None:
        own = [leaf[0] for leaf in leaves]
        if not is_sum_over_rows(objective, self._parameters.of(0), own, self._with_rows, pieces):
            return None
        return self._by_chain(objective, leaves, expected, pieces)

    def _by_chain(
        self,
        objective: FlatObjective,
        leaves: Sequence[Tensor],
        expected: list[Tensor],
        pieces: int,
    ) -> Traced:
        parts = split([leaf[0] for leaf in leaves], self._with_rows, pieces)
        traces = [self._trace(objective.one_chain, 0, part) for part in parts]
        tasks = [
            Task(chain, piece, trace, trace.bind(self._parameters.of(chain)))
            for chain in range(self._chains)
            for piece, trace in enumerate(traces)
        ]
        path = Traced(tasks, pieces, self._with_rows, objective.channels_last)
        self._check(path, leaves, expected)
        return self._spread(path)

    def _under_vmap(
        self, function: Replay, leaves: Sequence[Tensor], expected: list[Tensor], probe: Trace
    ) -> Traced:
        tasks = []
        for group in self._groups(probe):
            trace = self._trace(function, group, [leaf[group] for leaf in leaves])
            tasks.append(Task(group, 0, trace, trace.bind(self._parameters.of(group))))
        if probe.is_random:  # vmap draws the masks of all chains at once, unlike the loop
            with seeded(0, leaves[0].device):
                results = function(*self._parameters.tensors, *leaves)
            expected = [tensor[0] for tensor in results]
        path = Traced(tasks)
        self._check(path, leaves, expected)
        return self._spread(path, always=True)

    def _groups(self, probe: Trace) -> list[slice]:
        """The chains in as many groups as there are workers worth waking."""
        count = 1
        if self._on_cpu and not probe.is_random:
            worth = int(self._chains * probe.cost.work / _shortest_task(probe.cost))
            count = max(1, min(self._run.threads, self._chains, worth))
            if probe.cost.work > _WORTH_THREADS * probe.cost.operations:
                count = count if 2 * count > self._run.threads else 1
        bounds = [self._chains * group // count for group in range(count + 1)]
        return list(itertools.starmap(slice, itertools.pairwise(bounds)))

    def _spread(self, path: Traced, always: bool = False) -> Traced:
        """Workers, unless they would leave most cores idle where torch's threads would not."""
        threads, cost = self._run.threads, path.tasks[0].trace.cost
        # Threads would draw from torch's generator in any order.
        is_random = any(task.trace.is_random for task in path.tasks)
        if not self._on_cpu or is_random or min(threads, len(path.tasks)) == 1:
            return path
        suits_threads = cost.work > _WORTH_THREADS * cost.operations
        pays = 2 * len(path.tasks) > threads if suits_threads else cost.work > _shortest_task(cost)
        return replace(path, workers=self._run.workers) if always or pays else path

    def _trace(self, function: Replay, chains: Chains, inputs: Sequence[Tensor]) -> Trace:
        key = (function, *(tensor.shape for tensor in inputs))
        if key not in self._traces:
            most = _MOST_OPERATIONS
            if self._probe is not None:
                most *= 2
            elif self._steps and self._run.compile == "auto":
                earned = _OPERATIONS_PER_GRADIENT * self._steps * self._chains
                most = min(most, _FREE_OPERATIONS + earned)
            with seeded(0, inputs[0].device):
                self._traces[key] = Trace(function, self._parameters.of(chains), inputs, most)
        return self._traces[key]

    def _should_compile(self, path: Traced, leaves: Sequence[Tensor]) -> bool:
        if not self._may_compile or self._run.compile is True:
            return self._may_compile
        per_epoch = self._run.batches.per_epoch
        rows, longer = divmod(self._run.num_rows, per_epoch)
        share = (per_epoch - longer if leaves[0].shape[1] == rows else longer) / per_epoch
        cores = 1 if path.workers is None else min(self._run.threads, len(path.tasks))
        uses = Counter(task.trace for task in path.tasks)
        calls = self._steps * share * len(path.tasks) / len(uses) / cores
        return repays_compiling(path.tasks[0].trace.cost, calls)

    def _compiled(self, path: Traced, leaves: Sequence[Tensor]) -> Traced:
        threads = torch.get_num_threads() if path.workers is None else 1
        try:
            faster = path.compiled(
                [compiled(t.trace, self._parameters.of(t.chains), threads) for t in path.tasks]
            )
            self._check(faster, leaves, self._first_chain(path, leaves))
        except Exception as error:
            self._may_compile = False
            note_uncompiled(f"torch's compiler failed ({_first_line(error)})")
            return path
        return faster

    def _first_chain(self, path: Path, leaves: Sequence[Tensor]) -> list[Tensor]:
        with seeded(0, leaves[0].device):  # the same dropout masks for all that are compared
            return path.first_chain(leaves)

    def _check(self, path: Path, leaves: Sequence[Tensor], expected: list[Tensor]) -> None:
        # Loose, because rounding can put a unit on the other side of a kink.
        tolerance = 0.1 if self._objective.in_bf16 else 0.01
        found = self._first_chain(path, leaves)
        a, b = (torch.cat([g.flatten() for g in results[1:]]) for results in (found, expected))
        if not (a - b).norm() <= tolerance * b.norm():
            raise ArithmeticError("its gradient disagrees with the loop's")


def _shortest_task(cost: Cost) -> float:
    return max(_WORTH_A_WORKER, _WORK_PER_OVERHEAD * cost.overhead)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
