"""A GPU for each worker of a machine, whoever started the workers."""

import functools
import getpass
import itertools
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import filelock
import torch


def own_card() -> AbstractContextManager[Any]:
    """Inside it, "cuda" is this worker's card. With one card or none there is no choice."""
    cards = torch.cuda.device_count()
    return torch.cuda.device(_seat()[0] % cards) if cards > 1 else nullcontext()


def take_seat(folder: Path) -> tuple[int, filelock.BaseFileLock]:
    """The lowest free number, and the lock that holds it. A process that dies frees its seat."""
    folder.mkdir(mode=0o700, exist_ok=True)
    for number in itertools.count():
        lock = filelock.FileLock(folder / f"{number}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            continue
        return number, lock
    raise AssertionError("unreachable")


@functools.cache
def _seat() -> tuple[int, filelock.BaseFileLock]:
    return take_seat(Path(tempfile.gettempdir(), f"bnnkit-cards-{getpass.getuser()}"))
