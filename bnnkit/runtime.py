"""Seeds, devices and threads, each set for one call and then put back."""

import random
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch

from bnnkit.checks import check_count

Device = str | int | torch.device


def choose_seed(seed: int | None) -> int:
    """Without a seed, one is drawn from torch's generator, so `torch.manual_seed` has its say."""
    if seed is None:
        return int(torch.randint(2**31, (), device="cpu"))
    if check_count("seed", seed, minimum=0) >= 2**63:
        raise ValueError(f"seed must be below 2**63, got {seed}.")
    return int(seed)


def choose_device(device: Device | None, current: torch.device) -> torch.device:
    """Without a device: where the model is if that is a GPU, else a GPU if there is one."""
    if device is None:
        device = "cuda" if current.type == "cpu" and torch.cuda.is_available() else current
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f'device={device!r} cannot be used ({cause}). Try "cpu".') from None


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[torch.Generator]:
    """A generator for our draws. The global ones, which nets and datasets use, are seeded too."""
    ours, theirs = np.random.SeedSequence(seed).generate_state(2).tolist()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices=gpus):
            random.seed(theirs)
            np.random.seed(theirs)
            torch.default_generator.manual_seed(theirs)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(theirs)
            yield torch.Generator(device).manual_seed(ours)
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def worker_threads(count: int) -> Iterator[Executor]:
    """Threads that start when first used, and that each run torch's operations alone."""
    pool = ThreadPoolExecutor(count, "bnnkit", _work_alone)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _work_alone() -> None:
    torch.get_num_threads()  # A thread's first look takes the process's setting, over its own.
    torch.set_num_threads(1)
