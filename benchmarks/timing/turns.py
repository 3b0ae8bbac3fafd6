"""Runs each contender in a process of its own, and lets them work one at a time, in turns."""

import ctypes
import gc
import importlib
import multiprocessing
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from timing.problems import Problem

Result = dict[str, Any]

_LONGEST_TURN = 180  # seconds
_JAX_ON_ONE_CORE = {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
}


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float  # the least that one round lasts
    quick: bool = False


@dataclass(frozen=True)
class Contender:
    """`job` names a function of this package, called as job(problem, turns, **options)."""

    job: str
    problem: Problem
    options: dict[str, Any] = field(default_factory=dict)
    cores: int = 1
    has_compiler: bool = True

    def load(self) -> Callable[..., Result]:
        module, function = self.job.split(".")
        return getattr(importlib.import_module(f"timing.{module}"), function)


class Turns:
    """A contender's side of the race."""

    def __init__(self, pipe: Connection, effort: Effort, device: str) -> None:
        self.effort = effort
        self._pipe, self._is_gpu = pipe, device == "cuda"

    def wait(self) -> None:
        """Let all the others have a turn."""
        self._pipe.send(None)
        self._pipe.recv()

    def rounds(self) -> Iterator[int]:
        for index in range(self.effort.rounds):
            self.wait()
            yield index

    def now(self) -> float:
        if self._is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def time(self, work: Callable[[], Any]) -> float:
        began = self.now()
        work()
        return self.now() - began


def race(contenders: dict[str, Contender], effort: Effort) -> dict[str, Result]:
    """Each contender's result, with its peak memory."""
    # A fork skips seconds of imports, but cannot use CUDA. JAX must never be imported before it.
    is_gpu = any(each.problem.device == "cuda" for each in contenders.values())
    context: Any = multiprocessing.get_context("spawn" if is_gpu else "fork")
    importlib.import_module("torch._dynamo")  # torch.func and torch.optim load it on first use
    gc.freeze()
    ctypes.CDLL(None).malloc_trim(0)  # A fork would fill our freed pages without growing.
    pipes, processes, results = {}, [], {}
    try:
        for label, contender in contenders.items():
            pipes[label], theirs = context.Pipe()
            process = context.Process(target=_work, args=(contender, effort, theirs))
            process.start()
            processes.append(process)
            theirs.close()
        while waiting := [label for label in contenders if label not in results]:
            for label in waiting:
                if (result := _give_turn(label, pipes[label])) is not None:
                    results[label] = result
    finally:
        for process in processes:
            process.kill()
            process.join()
    return {label: results[label] for label in contenders}


def _give_turn(label: str, pipe: Connection) -> Result | None:
    try:
        pipe.send(None)
        if not pipe.poll(_LONGEST_TURN):
            raise ChildProcessError(f"{label!r} has not answered in {_LONGEST_TURN} s.")
        return pipe.recv()
    except (EOFError, ConnectionError):
        raise ChildProcessError(f"{label!r} failed: its traceback is above.") from None


def _work(contender: Contender, effort: Effort, pipe: Connection) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-contender.cores :])
    torch.set_num_threads(contender.cores)
    os.environ.update(_JAX_ON_ONE_CORE)
    if not contender.has_compiler:
        os.environ["CXX"] = "/missing/c++"
    pipe.recv()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # posteriors has dozens
        job = contender.load()
    problem, before = contender.problem, _resident_mb("VmRSS")
    _ = problem.data, problem.prior  # built before any clock starts
    result = job(problem, Turns(pipe, effort, problem.device), **contender.options)
    if problem.device == "cuda":
        peak = torch.cuda.max_memory_allocated() / 1e6
    else:
        peak = _resident_mb("VmHWM") - before
    pipe.send(result | {"peak_mb": peak})
    pipe.recv()  # Stay until killed, since an exit would take time from the next contender.


def _resident_mb(key: str) -> float:
    (kibibytes,) = re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6
