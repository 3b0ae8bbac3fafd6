"""What a DataLoader says: which rows count, and how worker processes read them."""

import multiprocessing
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data as torch_data

_SHUFFLING = (
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
)
_WORKER_OPTIONS = {
    "worker_init_fn": None,
    "persistent_workers": False,
    "multiprocessing_context": None,
    "prefetch_factor": 2,
    "timeout": 0,
}
_WEIGHTS = (
    "To make some rows count more, give row weights, data=(x, y, weights), or the likelihood's "
    "class_weight."
)
_PASSES = 3  # over a sampler, to see whether it picks the same rows each time


class Plan:
    """A batch sampler whose batches can be replaced, so that a loader's workers outlive them."""

    def __init__(self) -> None:
        self.batches: list[list[int]] = []

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.batches)


def rows_of(loader: torch_data.DataLoader[Any]) -> list[int]:
    """In the sampler's order or, if it shuffles, the dataset's. `drop_last` drops nothing."""
    if loader.batch_sampler is None:
        raise ValueError("The DataLoader has batch_size=None. Give it a batch size.")
    total = len(loader.dataset)  # type: ignore[arg-type]
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if type(sampler) is torch_data.SequentialSampler:
        return list(sampler)
    with torch.random.fork_rng(devices=[]):
        batches = loader.batch_sampler if sampler is None else [sampler]
        passes = [list(batches) for _ in range(_PASSES)]
        first, *others = ([int(row) for batch in each for row in batch] for each in passes)
    if len(set(first)) < len(first):
        raise ValueError(
            "The DataLoader's sampler repeats rows, which would count them twice in the "
            f"posterior. Use one that visits each row once, such as shuffle=True. {_WEIGHTS}"
        )
    if any(set(other) != set(first) for other in others):
        if sampler is None and total - len(first) < max(map(len, passes[0])):
            return list(range(total))  # It only drops a short last batch.
        raise ValueError(
            f"The DataLoader's sampler picks another {len(first):,} of the {total:,} rows each "
            "epoch, but a posterior is of one set of rows. Use shuffle=True, or a fixed Subset. "
            + _WEIGHTS
        )
    is_shuffled = isinstance(sampler, _SHUFFLING) or getattr(sampler, "shuffle", False)
    return sorted(first) if is_shuffled or any(other != first for other in others) else first


def worker_options(loader: torch_data.DataLoader[Any]) -> tuple[tuple[str, Any], ...]:
    """Those that are not at their defaults."""
    given = {name: getattr(loader, name) for name in _WORKER_OPTIONS if loader.num_workers}
    return tuple((name, value) for name, value in given.items() if value != _WORKER_OPTIONS[name])


def usable_here(workers: int, options: dict[str, Any]) -> dict[str, Any]:
    """A DataLoader's options in this process, which may itself be a worker of a sweep."""
    if workers and multiprocessing.current_process().daemon:
        if "worker_init_fn" in options:
            raise ValueError(
                "The DataLoader has a worker_init_fn, but this process is a daemon, which may "
                "start no workers. Pass num_workers=0, or for Dask set distributed.worker.daemon "
                "to False."
            )
        workers = 0
    if not workers:
        # Only workers need a seed. Drawing one would shift the dropout masks of the run.
        return {"generator": torch.Generator()}
    if str(multiprocessing.get_start_method(allow_none=True)).startswith("loky"):
        start = "fork" if sys.platform == "linux" else "spawn"  # torch cannot use loky's way.
        options = {"multiprocessing_context": start} | options
    return {"num_workers": workers, **options}
