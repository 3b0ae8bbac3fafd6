"""Compile a trace with inductor, once a process for each architecture and shape."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from bnnkit.gradients.traced.costs import Cost
from bnnkit.gradients.traced.replay import Replay, Trace
from bnnkit.runtime import seeded

_SECONDS_TO_START = 25.0
_SECONDS_PER_OPERATION = 0.15
_SAVED_OVERHEAD = 0.5
_SAVED_TRAFFIC = 0.3
_OPTIONS = {
    "compile_threads": 1,  # no pool of processes that outlives the run
    "fallback_random": True,  # masks come from torch's generator, as in the loop
    "size_asserts": False,  # the caller picks a trace by the shapes
}


def repays_compiling(cost: Cost, calls: float) -> bool:
    """What earlier runs have compiled plays no part, or they would change this one's draws."""
    saved = _SAVED_OVERHEAD * cost.overhead + _SAVED_TRAFFIC * cost.traffic
    return calls * saved > _SECONDS_TO_START + _SECONDS_PER_OPERATION * cost.operations


def compiled(trace: Trace, buffers: Sequence[Tensor], threads: int) -> Replay:
    """As `trace.bind(buffers)`. Whatever the net holds is an argument, so other nets can share."""
    held = trace.held(buffers)
    given = [node.meta["geometry"] for node in trace.graph.find_nodes(op="placeholder")]
    source = _Source(
        trace.graph.python_code("self").src,
        tuple((each.shape, each.strides, each.dtype, each.device) for each in given),
        threads,
        trace.graph,
    )
    return functools.partial(_compile(source), *held)


@dataclass(frozen=True)
class _Source:
    code: str
    arguments: tuple[tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device], ...]
    threads: int
    graph: fx.Graph = field(compare=False)


@functools.lru_cache(maxsize=64)
def _compile(source: _Source) -> Replay:
    examples: list[Any] = [
        torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for shape, strides, dtype, device in source.arguments
    ]
    graph = fx.Graph()
    graph.output(graph.graph_copy(source.graph, {}))
    for node in graph.nodes:
        node.meta = {}
    # The compiler's own random numbers must not shift the run's.
    with warnings.catch_warnings(action="ignore"), seeded(0, examples[0].device), torch.no_grad():
        from torch import _inductor  # slow to import

        options = _OPTIONS | {"cpp.threads": source.threads}
        return _inductor.compile(fx.GraphModule({}, graph), examples, options)
