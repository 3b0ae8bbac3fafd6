"""The gradient of one objective for all chains at once, by the fastest path that the net allows.

A path is chosen for each shape of batch, by estimates of its cost and not by timings.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bnnkit.checks import listed
from bnnkit.gradients.declining import (
    DeclinedError,
    UntraceableError,
    first_path,
    unless_unsupported,
)
from bnnkit.gradients.native.build import noting_build_errors
from bnnkit.gradients.native.pooling import use_pooling
from bnnkit.gradients.native.winograd import use_winograd
from bnnkit.gradients.objective import FlatObjective, Objective, leaves_of
from bnnkit.gradients.paths import Chains, Loop, Path, Target, Task, Traced, is_sum_over_rows, split
from bnnkit.gradients.traced.replay import Replay, Trace
from bnnkit.layout import Layout
from bnnkit.run.context import WORK_FOR_THREADS, Run
from bnnkit.runtime import seeded, threads
from bnnkit.torch_internals import pytree

# add_gradient(out, batch, alpha) does out += alpha * gradient, and returns each chain's value.
AddGradient = Callable[[Tensor, Any, float], Tensor]

_MOST_SHAPES = 4  # Batches of ever new shapes, such as padded text, never repay a trace.
_FEWEST_GRADIENTS = 12  # in a run. Tracing and checking a large net take about half as many.
_FREE_OPERATIONS = 200  # recorded in a blink
_OPERATIONS_PER_GRADIENT = 2  # one more may be recorded for each half gradient in the run
_MOST_OPERATIONS = 12_000
_SECONDS_TO_BUILD = 1.0
_KERNELS = {"Winograd": use_winograd, "C++ pooling": use_pooling}
_TINY_CONVOLUTIONS = 5e-4  # seconds for a chain: below this, vmap's grouped convolutions win


class Gradient:
    """Differentiates `objective` at `position`, a [chains, size] buffer that is updated in place.

    The plain way is a loop over chains with autograd. Unless the run has `compile=False`, each
    shape of batch gets a faster path, which takes over once it has agreed with the loop.

    Args:
        steps: The length of the run, which decides what will repay. 0 is unknown.
        row_parts: Allows a batch to be taken in pieces: the objective is a sum over the rows of
            this many entries of the batch, from the first, provided that the net mixes no rows.
    """

    def __init__(
        self,
        objective: Objective,
        layout: Layout,
        position: Tensor,
        run: Run,
        *,
        steps: int = 0,
        row_parts: int = 0,
    ) -> None:
        self._function, self._layout, self._run, self._row_parts = objective, layout, run, row_parts
        self._parameters = Target(list(layout.views(position).values()))
        self._chains, self._on_cpu = len(position), position.is_cpu
        self._gradients = steps * self._chains if run.compile == "auto" else 0
        self._paths: dict[tuple[torch.Size, ...], Path] = {}
        self._traces: dict[object, Trace] = {}
        self._probe: Trace | None = None  # of one chain, on the first batch
        self._out: Tensor | None = None
        self.is_captured = False  # in a CUDA graph, with the rest of the step
        self._reason = "compile=False" if run.compile is False else ""  # to trace no more
        if 0 < self._gradients < _FEWEST_GRADIENTS:
            self._reason = "the run is short"

    def add_to(self, out: Tensor, batch: Any, alpha: float) -> Tensor:
        """Add `alpha` times each chain's gradient to `out`, and return each chain's value.

        Every tensor in `batch` has the chains first.
        """
        if out is not self._out:
            self._out, self._target = out, Target(list(self._layout.views(out).values()))
        leaves = [leaf.contiguous() for leaf in leaves_of(batch)]
        shapes = tuple([leaf.shape for leaf in leaves])
        if shapes not in self._paths:
            self._paths[shapes] = self._new_path(batch, leaves)
        return self._paths[shapes].add_to(self._target, leaves, alpha)

    @property
    def is_traced(self) -> bool:
        """For every shape of batch so far."""
        return not self._reason

    def describe(self) -> str:
        """Which paths were taken, for the record of a run."""
        paths = [path.describe() for path in self._paths.values()]
        return "; ".join(dict.fromkeys(paths + ["CUDA graph"] * self.is_captured)) or "unused"

    def _new_path(self, batch: Any, leaves: Sequence[Tensor]) -> Path:
        if not self._paths:
            names, in_bf16 = list(self._layout.shapes), self._run.precision == "bf16"
            self._plain = FlatObjective(
                self._function, names, pytree.tree_structure(batch), in_bf16
            )
            self._objective = self._plain  # It may get its channels last.
            self._with_rows = len(leaves_of(batch[: self._row_parts])) if self._row_parts else 0
        if len(self._paths) >= _MOST_SHAPES:
            self._reason = self._reason or "the batches keep changing shape"
        work = leaves[0].shape[1] * self._layout.size
        if not self._reason:
            try:
                with threads(1 if work < WORK_FOR_THREADS else torch.get_num_threads()):
                    path = self._traced(leaves)
            except DeclinedError as reason:
                self._reason = str(reason)
                if isinstance(reason, UntraceableError):
                    self._run.slow_path.append(f"the net cannot be traced ({reason})")
            else:
                if self._on_cpu and not path.tasks[0].trace.cost.suits_threads:
                    self._run.keep_to_one_thread()
                return path
        return Loop(self._objective, self._parameters.tensors, self._reason, self._run.chain_states)

    def _traced(self, leaves: Sequence[Tensor]) -> Traced:
        if self._run.chain_states is not None:
            raise UntraceableError(f"it changes {listed(self._run.chain_states.names)} as it runs")
        if self._run.bnn.network.template.generators:
            raise UntraceableError("it has a random generator of its own")
        expected = _first_chain(Loop(self._plain, self._parameters.tensors), leaves)
        if not all(tensor.isfinite().all() for tensor in expected):
            raise DeclinedError("the first gradient is not finite")
        if self._probe is None:
            channels_last = partial(self._channels_last, leaves, expected)
            self._objective = first_path(channels_last, lambda: self._plain)
            self._probe = self._trace(self._objective.one_chain, 0, [leaf[0] for leaf in leaves])
        return first_path(
            partial(self._in_pieces, leaves, expected, self._probe),
            partial(self._under_vmap, leaves, expected, self._probe, self._plain.all_chains),
            partial(self._under_vmap, leaves, expected, self._probe, self._plain.in_functorch),
            partial(self._by_chain, leaves, expected, pieces=1),
        )

    def _channels_last(self, leaves: Sequence[Tensor], expected: list[Tensor]) -> FlatObjective:
        if not (self._run.has_convolutions and (self._on_cpu or self._plain.in_bf16)):
            return self._plain
        objective = replace(self._plain, channels_last=True)
        self._check(Loop(objective, self._parameters.tensors), leaves, expected)
        return objective

    def _in_pieces(self, leaves: Sequence[Tensor], expected: list[Tensor], probe: Trace) -> Traced:
        own, weights = [leaf[0] for leaf in leaves], self._parameters.of(0)
        size, cores = sum(tensor.nbytes for tensor in weights), self._run.threads / self._chains
        pieces = probe.cost.pieces(len(own[0]), size, cores)
        if pieces == 1 or probe.is_random or not (self._on_cpu and self._with_rows):
            raise DeclinedError("the batch is best taken whole")
        if not is_sum_over_rows(self._objective, weights, own, self._with_rows, pieces):
            raise DeclinedError("the rows of a batch depend on each other")
        return self._by_chain(leaves, expected, pieces)

    def _under_vmap(
        self, leaves: Sequence[Tensor], expected: list[Tensor], probe: Trace, function: Replay
    ) -> Traced:
        if self._chains == 1 or (probe.cost.largest_image and probe.cost.work > _TINY_CONVOLUTIONS):
            raise DeclinedError("vmap does not pay for one chain, or for large convolutions")
        groups = self._workers(probe, self._chains)
        bounds = [self._chains * group // groups for group in range(groups + 1)]
        tasks = []
        for group in itertools.starmap(slice, itertools.pairwise(bounds)):
            trace = self._trace(function, group, [leaf[group] for leaf in leaves])
            tasks.append(Task(group, 0, trace, trace.bind(self._parameters.of(group))))
        if probe.is_random:  # vmap draws the masks of all chains at once, unlike the loop
            with seeded(0, leaves[0].device):
                expected = [tensor[0] for tensor in function(*self._parameters.tensors, *leaves)]
        self._check(Traced(tasks), leaves, expected)
        return Traced(tasks, workers=self._run.workers if groups > 1 else None)

    def _by_chain(self, leaves: Sequence[Tensor], expected: list[Tensor], pieces: int) -> Traced:
        parts = split([leaf[0] for leaf in leaves], self._with_rows, pieces)
        traces = [self._trace(self._objective.one_chain, 0, part) for part in parts]
        cost, count = traces[0].cost, self._chains * pieces
        pays = cost.suits_threads or cost.work > cost.shortest_task
        is_shared = pays and min(self._workers(trace, count) for trace in traces) > 1

        def checked(traces: list[Trace]) -> Traced:
            tasks = [
                Task(chain, piece, trace, trace.bind(self._parameters.of(chain)))
                for chain in range(self._chains)
                for piece, trace in enumerate(traces)
            ]
            path = Traced(tasks, pieces, self._with_rows, self._objective.channels_last)
            self._check(path, leaves, expected)
            return replace(path, workers=self._run.workers) if is_shared else path

        def with_kernels() -> Traced:
            if not (self._on_cpu and self._objective.channels_last):
                raise DeclinedError("it takes images on the CPU, with the channels last")
            if cost.suits_threads and not is_shared and self._run.threads > 1:
                raise DeclinedError("torch's convolutions use the idle cores")
            if 0 < self._gradients * pieces * cost.work < _SECONDS_TO_BUILD:
                raise DeclinedError("the run is short")
            with noting_build_errors(self._run.slow_path):
                twins = {trace: trace.rewritten(_KERNELS) for trace in dict.fromkeys(traces)}
            if not any(twin.kernels for twin in twins.values()):
                raise DeclinedError("no convolution or pooling suits the C++ kernels")
            return checked([twins[trace] for trace in traces])

        return first_path(with_kernels, partial(checked, traces))

    def _workers(self, trace: Trace, count: int) -> int:
        """How many are worth waking for `count` replays."""
        if trace.is_random or not self._on_cpu:  # Threads would draw from torch in any order.
            return 1
        cost, cores = trace.cost, self._run.threads
        workers = max(1, min(cores, count, int(count * cost.work / cost.shortest_task)))
        # Too few would leave most cores idle, where torch's own threads would not.
        return 1 if cost.suits_threads and 2 * workers <= cores else workers

    def _trace(self, function: Replay, chains: Chains, inputs: Sequence[Tensor]) -> Trace:
        key = (function, *(tensor.shape for tensor in inputs))
        if key not in self._traces:
            most = _MOST_OPERATIONS if self._probe is None else 2 * _MOST_OPERATIONS
            if self._probe is None and self._gradients:
                most = min(most, _FREE_OPERATIONS + _OPERATIONS_PER_GRADIENT * self._gradients)
            with seeded(0, inputs[0].device):
                self._traces[key] = Trace(function, self._parameters.of(chains), inputs, most)
        return self._traces[key]

    def _check(self, path: Path, leaves: Sequence[Tensor], expected: list[Tensor]) -> None:
        # Loose, because rounding can put a unit on the other side of a kink.
        tolerance = 0.1 if self._plain.in_bf16 or self._run.bnn.network.has_half_precision else 0.01
        with unless_unsupported():
            found = _first_chain(path, leaves)
        a, b = (torch.cat([g.flatten() for g in results[1:]]) for results in (found, expected))
        if not (a - b).norm() <= tolerance * b.norm():
            raise UntraceableError("its gradient disagrees with the loop's")


def _first_chain(path: Path, leaves: Sequence[Tensor]) -> list[Tensor]:
    with seeded(0, leaves[0].device):  # the same dropout masks for all that are compared
        return path.first_chain(leaves)
