"""Find room for large tensors, and refuse work that cannot fit, before it starts."""

import math
import mmap
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from torch import Tensor

_CPU = torch.device("cpu")
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUP = Path("/proc/self/cgroup")


def require_memory(size: float, device: torch.device, what: str, fix: str) -> None:
    """Raise unless `size` bytes are free on `device`."""
    if size > (free := free_memory(device)):
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB, and {device} has {free / 1e9:,.1f} GB "
            f"free. {fix}"
        )


def fits_with_room(size: float, device: torch.device) -> bool:
    """Whether `size` bytes can stay on `device`, and leave as much again for the work on them."""
    return 2 * size <= free_memory(device)


def allocate(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, what: str, fix: str
) -> Tensor:
    """An empty tensor on `device` or, if it would crowd that, a CPU tensor in a temporary file."""
    size = math.prod(shape) * dtype.itemsize
    if fits_with_room(size, device):
        return torch.empty(shape, dtype=dtype, device=device)
    folder = Path(tempfile.gettempdir())
    if size <= min(free := free_disk(folder), _left_of_address_space()):
        return torch.frombuffer(_temporary_map(size, folder), dtype=dtype).view(*shape)
    fix = (
        f"The disk at {folder} has {free / 1e9:,.1f} GB free; the variable TMPDIR chooses "
        f"another. {fix}"
    )
    require_memory(size, _CPU, what, fix)
    return torch.empty(shape, dtype=dtype, device=_CPU)


def free_memory(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min(
        psutil.virtual_memory().available, _left_in_control_group(), _left_of_address_space()
    )


def free_disk(folder: Path) -> float:
    """Zero for a folder that itself lies in memory, as /tmp does on many systems."""
    mounts = {Path(disk.mountpoint): disk.fstype for disk in psutil.disk_partitions(all=True)}
    place = folder.resolve()
    kind = next((mounts[path] for path in (place, *place.parents) if path in mounts), None)
    return 0 if kind in ("tmpfs", "ramfs") else shutil.disk_usage(folder).free


def _temporary_map(size: int, folder: Path) -> mmap.mmap:
    """The file has no name, so the system frees it with the last tensor, even after a crash."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # A map that meets a full disk kills the process.
            os.posix_fallocate(file.fileno(), 0, size)
        return mmap.mmap(file.fileno(), size)


def _left_of_address_space() -> float:
    """Under `ulimit -v`, which some clusters set."""
    process = psutil.Process()
    most = process.rlimit(psutil.RLIMIT_AS)[0] if hasattr(process, "rlimit") else -1
    return math.inf if most < 0 else max(0, most - process.memory_info().vms)


def _left_in_control_group() -> float:
    """Containers and cluster jobs have limits (cgroup v2) that the machine's figures omit."""
    lines = _OWN_GROUP.read_text().splitlines() if _OWN_GROUP.exists() else []
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    left = math.inf
    for group in (_CONTROL_GROUPS / path for path in (own, *own.parents)):
        limit = group / "memory.max"
        if limit.exists() and (most := limit.read_text().strip()) != "max":
            used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            left = min(left, int(most) - int(used["anon"]) - int(used["shmem"]))
    return left
