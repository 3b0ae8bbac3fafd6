"""Seeds, devices and threads, each set for one call and then put back."""

import os
import random
import secrets
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from bnnkit.checks import check_count

Device = str | int | torch.device

_TURN_SECONDS = 0.05


class _Turns:
    """Whose turn it is at the global generators, first come first served."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[int] = deque()
        self.began = 0.0
        self.outside: Any = None  # the device, and the generators' states before this turn

    @property
    def is_mine(self) -> bool:
        with self._changed:
            return bool(self._queue) and self._queue[0] == threading.get_ident()

    @property
    def is_contested(self) -> bool:
        return len(self._queue) > 1

    def join(self, wait: bool = True) -> bool:
        with self._changed:
            if self._queue and not wait:
                return False
            self._queue.append(threading.get_ident())
            self._changed.wait_for(lambda: self.is_mine)
        self.began = time.monotonic()
        return True

    def leave(self) -> None:
        with self._changed:
            if threading.get_ident() in self._queue:
                self._queue.remove(threading.get_ident())
            self._changed.notify_all()


_turns = _Turns()
if hasattr(os, "register_at_fork"):  # The threads that held a turn are gone in the child.
    os.register_at_fork(after_in_child=lambda: _Turns.__init__(_turns))


def choose_seed(seed: int | None) -> int:
    """Without a seed, one is drawn from torch's generator, so `torch.manual_seed` has its say."""
    if seed is None:
        with _turn(wait=False) as is_mine:  # Otherwise the generator is another thread's.
            return int(torch.randint(2**31, (), device="cpu")) if is_mine else secrets.randbits(31)
    if check_count("seed", seed, minimum=0) >= 2**63:
        raise ValueError(f"seed must be below 2**63, got {seed}.")
    return int(seed)


def choose_device(device: Device | None, current: torch.device) -> torch.device:
    """Without a device: where the model is if that is a GPU, else a GPU if there is one."""
    if device is None:
        is_placed = current.type != "cpu" and has_float64(current)
        device = current if is_placed else gpu() or "cpu"
    try:
        chosen = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
    else:
        if has_float64(chosen):
            return chosen
        cause = "it lacks float64, in which bnnkit takes its sums"
    raise ValueError(f'device={device!r} cannot be used ({cause}). Try "cpu".')


def gpu() -> torch.device | None:
    return torch.device("cuda") if torch.cuda.is_available() else None


def count_gpus() -> int:
    """Those that can be used. Torch counts the cards even where their driver is too old for it."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def has_float64(device: torch.device) -> bool:
    """Apple's MPS has not."""
    try:
        return device.type == "cpu" or torch.empty(0, dtype=torch.float64, device=device).ndim == 1
    except (TypeError, RuntimeError):
        return False


def on_usable_device(net: nn.Module) -> nn.Module:
    """`net`, which is moved to the CPU if it is where bnnkit cannot compute."""
    return net if all(map(has_float64, {p.device for p in net.parameters()})) else net.cpu()


_switching, _cudnn_settings = threading.Lock(), list[bool]()


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Unlike `cudnn.flags`, it reads no other setting, which raises once fp32_precision is set."""
    cudnn: Any = torch.backends.cudnn
    with _switching:  # Each thread that is inside holds the setting that the first one found.
        _cudnn_settings.append(_cudnn_settings[0] if _cudnn_settings else cudnn.enabled)
        cudnn.enabled = False
    try:
        yield
    finally:
        with _switching:
            cudnn.enabled = _cudnn_settings.pop() and not _cudnn_settings


@contextmanager
def seeded(seed: int, device: torch.device, *, wait: bool = True) -> Iterator[torch.Generator]:
    """A generator for our draws. The global ones, which nets and datasets use, are seeded too.

    Threads take turns at those. Work that never draws from them need not `wait` for its turn.
    """
    ours, theirs = np.random.SeedSequence(seed).generate_state(2).tolist()
    is_outermost = not _turns.is_mine
    with _turn(wait) as is_mine:
        if not is_mine:
            yield torch.Generator(device).manual_seed(ours)
            return
        before = generator_states(device)
        if is_outermost:
            _turns.outside = device, before
        try:
            random.seed(theirs)
            np.random.seed(theirs)
            for generator in _torchs_generators(device):
                generator.manual_seed(theirs)
            yield torch.Generator(device).manual_seed(ours)
        finally:
            if _turns.is_mine:  # Ctrl-C may have come while it waited.
                _set_states(*(_turns.outside if is_outermost else (device, before)))


def take_turns() -> None:
    """Within a long `seeded` block: let the threads that wait for the generators have them."""
    if _turns.is_contested and _turns.is_mine and time.monotonic() > _turns.began + _TURN_SECONDS:
        device, outside = _turns.outside
        own = generator_states(device)
        _set_states(device, outside)
        _turns.leave()
        _turns.join()
        _turns.outside = device, generator_states(device)
        _set_states(device, own)


def generator_states(device: torch.device) -> tuple[Any, ...]:
    """Of Python's, NumPy's and torch's global generators, in a form that can be compared."""
    kind, keys, *rest = np.random.get_state()
    own = [generator.get_state().numpy().tobytes() for generator in _torchs_generators(device)]
    return random.getstate(), (kind, np.asarray(keys).tobytes(), *rest), own


def _set_states(device: torch.device, states: tuple[Any, ...]) -> None:
    python, (kind, keys, place, has_gauss, gauss), own = states
    random.setstate(python)
    np.random.set_state((kind, np.frombuffer(keys, np.uint32), place, has_gauss, gauss))
    for generator, state in zip(_torchs_generators(device), own, strict=True):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _torchs_generators(device: torch.device) -> list[torch.Generator]:
    gpus = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *gpus]


@contextmanager
def _turn(wait: bool) -> Iterator[bool]:
    if _turns.is_mine:
        yield True
        return
    try:
        yield _turns.join(wait)
    finally:
        _turns.leave()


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


_filtering, _filter_users = threading.Lock(), Counter[Any]()


@contextmanager
def vmap_fallback(action: Literal["error", "ignore"]) -> Iterator[None]:
    """What to do with vmap's warning that it loops. Unlike `catch_warnings`, it suits threads."""
    with _filtering:
        warnings.filterwarnings(action, "There is a performance drop")
        entry = warnings.filters[0]
        _filter_users[entry] += 1
    try:
        yield
    finally:
        with _filtering:
            _filter_users[entry] -= 1
            if not _filter_users[entry] and entry in warnings.filters:
                warnings.filters.remove(entry)  # type: ignore[attr-defined]
