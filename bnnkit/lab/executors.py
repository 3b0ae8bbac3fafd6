"""Ways to run a job's cells. Each yields (index, outcome) as soon as a cell ends."""

import itertools
import os
import sys
from collections import Counter, deque
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import closing
from types import ModuleType
from typing import Any

import loky

from bnnkit.checks import check_count
from bnnkit.lab.job import Job, Outcome
from bnnkit.lab.worker import Answer, Interrupted, JobMissing, PackedJob, serve, work
from bnnkit.runtime import count_gpus

Answers = Generator[tuple[int, Answer], None, None]

_MOST_DEATHS = 2  # of workers, under one cell
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def check_executor(executor: Any, workers: int | None) -> None:
    if workers is not None:
        check_count("workers", workers)
    if executor is None:
        return
    if not (isinstance(executor, Executor) or _is_dask(executor)):
        raise TypeError(
            "executor must be a concurrent.futures.Executor or a Dask Client, got "
            f"{executor!r}. For a Dask cluster, pass Client(cluster)."
        )
    if workers is not None:
        raise ValueError("An executor brings its own workers. Pass workers or executor, not both.")


def default_workers(job: Job) -> int:
    gpus = 0 if all(cell.is_on_cpu for cell in job.cells) else count_gpus()
    return gpus or loky.cpu_count()


def run_cells(
    job: Job, modules: Iterable[ModuleType], executor: Any, workers: int | None
) -> Generator[tuple[int, Outcome], None, None]:
    if executor is None:
        workers = min(workers or default_workers(job), len(job.cells))
    if workers is not None and workers <= 1:
        yield from ((index, job.run(index)) for index in range(len(job.cells)))
        return
    packed = PackedJob(job, modules)
    if workers is not None:
        answers = _on_processes(job, packed, workers)
    elif _is_dask(executor):
        from bnnkit.lab.cluster import on_cluster

        answers = on_cluster(executor, packed, len(job.cells))
    else:
        answers = _on_executor(executor, packed, len(job.cells))
    with closing(answers):
        for index, answer in answers:
            if not isinstance(answer, Outcome):
                raise KeyboardInterrupt
            yield index, answer


def _is_dask(executor: Any) -> bool:
    return "distributed" in sys.modules and isinstance(executor, sys.modules["distributed"].Client)


def _ended(futures: Iterable[Future[Answer]]) -> list[Future[Answer]]:
    """Waits for one. Results come before failures, so that a failure loses none of them."""
    done = wait(futures, return_when=FIRST_COMPLETED).done
    ordered = [future for future in futures if future in done]
    return sorted(ordered, key=lambda f: bool(f.exception()) or isinstance(f.result(), Interrupted))


def _on_processes(job: Job, packed: PackedJob, workers: int) -> Answers:
    """Each worker is a pool of its own, since a pool ends all its workers when one dies."""
    content, waiting = packed.content, deque(range(len(job.cells)))
    running: dict[Future[Answer], tuple[int, Any]] = {}
    pools: list[Any] = []
    deaths: Counter[int] = Counter()

    def start(pool: Any = None) -> None:
        sent = None if pool else content
        if pool is None:
            options = {"initializer": serve, "initargs": (os.getpid(),), "env": _ONE_THREAD}
            pools.append(pool := loky.ProcessPoolExecutor(1, **options))
        try:
            running[pool.submit(work, packed.token, waiting[0], sent)] = waiting[0], pool
        except BrokenExecutor:  # It died between two cells.
            return start()
        waiting.popleft()
        return None

    try:
        for _ in range(workers):
            start()
        while running:
            for future in _ended(running):
                index, pool = running.pop(future)
                if isinstance(future.exception(), BrokenExecutor):
                    deaths[index] += 1
                    waiting.extend([index] if deaths[index] < _MOST_DEATHS else [])
                    pool = None
                elif isinstance(future.result(), JobMissing):  # loky renews a grown worker
                    running[pool.submit(work, packed.token, index, content)] = index, pool
                    continue
                else:
                    yield index, future.result()
                if waiting:
                    start(pool)
                elif pool is not None:
                    pool.shutdown(kill_workers=True)
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)
    if fatal := [job.cells[index] for index, count in deaths.items() if count >= _MOST_DEATHS]:
        raise BrokenExecutor(
            f"The worker died in both tries of {len(fatal)} of the cells, first in {fatal[0]}. The "
            "others have finished. The usual cause is a lack of memory: pass fewer workers."
        )


def _on_executor(executor: Executor, packed: PackedJob, count: int) -> Answers:
    """An executor cannot address a worker, so cells go bare and a worker asks for the job.

    The one that asked is idle, so it is the one that takes the next cell, which has the job.
    """
    running: dict[Future[Answer], tuple[int, int]] = {}
    supplied: dict[str, int] = {}  # the last submission that carried the job for each worker
    numbers = itertools.count()

    def submit(index: int, content: bytes | None = None) -> int:
        number = next(numbers)
        running[executor.submit(work, packed.token, index, content)] = index, number
        return number

    try:
        for index in range(count):
            submit(index)
        while running:
            for future in _ended(running):
                (index, number), answer = running.pop(future), future.result()
                if not isinstance(answer, JobMissing):
                    yield index, answer
                elif number > supplied.get(answer.worker, -1):
                    supplied[answer.worker] = submit(index, packed.content)
                else:
                    submit(index)
    finally:
        for future in running:
            future.cancel()
