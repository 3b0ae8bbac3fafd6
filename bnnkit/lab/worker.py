"""How a job travels to another process, and what runs there, on which GPU."""

import getpass
import os
import pickle
import signal
import socket
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import filelock
import psutil
import torch
import tqdm

from bnnkit.lab.job import Job, Outcome, noting
from bnnkit.runtime import count_gpus

_SECONDS_PER_LOOK = 1.0
_CANNOT_REBUILD = (
    "A worker could not rebuild the net, the data or the method. Give it the packages of the "
    "driver, or pass workers=1 to run in the driver."
)

# Workers that are threads of the driver find the job here, and nothing is copied.
_jobs: weakref.WeakValueDictionary[str, Job] = weakref.WeakValueDictionary()
_latest: list[Job] = []  # keeps the job that this process last received
_unpacking = threading.Lock()


class JobMissing(NamedTuple):
    """A worker's answer when it has not been sent the job."""

    worker: str


class Interrupted:
    """A worker's answer after Ctrl-C. Raised, that would end some kinds of worker."""


Answer = Outcome | JobMissing | Interrupted


class PackedJob:
    """A job with the user's code in it, so that workers need neither the files nor their state."""

    def __init__(self, job: Job, modules: Iterable[ModuleType]) -> None:
        self.token = uuid.uuid4().hex
        self._job, self._modules = job, modules
        _jobs[self.token] = job

    @cached_property
    def content(self) -> bytes:
        registered = cloudpickle.list_registry_pickle_by_value()
        ours = [module for module in self._modules if module.__name__ not in registered]
        for module in ours:
            cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(self._job)
        except (pickle.PicklingError, TypeError, RuntimeError, AttributeError) as error:
            raise TypeError(
                f"The net, the data or the method cannot be sent to another process ({error}). "
                "Remove that object, or pass workers=1 to run in this process."
            ) from error
        finally:
            for module in ours:
                cloudpickle.unregister_pickle_by_value(module)


def work(token: str, index: int, content: bytes | None = None) -> Answer:
    with _unpacking:
        job = _jobs.get(token)
        if job is None:
            if content is None:
                return JobMissing(f"{socket.gethostname()} {os.getpid()}")
            _latest.clear()
            with noting(_CANNOT_REBUILD):
                job = _jobs[token] = pickle.loads(content)
            _latest.append(job)
    try:
        with own_gpu():
            return job.run(index)
    except KeyboardInterrupt:
        return Interrupted()


def forget(token: str) -> None:
    _latest[:] = [job for job in _latest if job is not _jobs.get(token)]


def serve(driver: int) -> None:
    """Set up a process of our own. A driver that is killed cannot stop it, so it keeps watch."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the driver.
    tqdm.tqdm.set_lock(threading.RLock())  # The default is a semaphore, which a kill would leak.

    def watch() -> None:
        try:
            process = psutil.Process(driver)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_SECONDS_PER_LOOK)
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def own_gpu() -> AbstractContextManager[Any]:
    """Inside it, "cuda" is this worker's GPU. With one GPU or none there is no choice."""
    gpus = count_gpus()
    return torch.cuda.device(_own_number()[0] % gpus) if gpus > 1 else nullcontext()


def claim_number(folder: Path) -> tuple[int, filelock.BaseFileLock]:
    """The lowest free number, and the lock that holds it. A process that dies frees its number."""
    folder.mkdir(mode=0o700, exist_ok=True)
    number = 0
    while True:
        lock = filelock.FileLock(folder / f"{number}.lock", thread_local=False)
        with suppress(filelock.Timeout):
            lock.acquire(blocking=False)
            return number, lock
        number += 1


@cache
def _own_number() -> tuple[int, filelock.BaseFileLock]:
    return claim_number(Path(tempfile.gettempdir(), f"bnnkit-cards-{getpass.getuser()}"))
