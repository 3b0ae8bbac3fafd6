"""Atomic writes, and the container of everything that we save: safetensors with a JSON header."""

import errno
import itertools
import json
import mmap
import os
import shutil
import sys
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

FORMAT_VERSION = 1

PathLike = str | os.PathLike[str]

_LAZY_BYTES = 2**28  # A larger file is mapped, and read as its tensors are used.
_PIECE_BYTES = 2**22
_LENGTH_BYTES = 8  # A safetensors file is the length of its table, the table, then the tensors.
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which `mmap` names only from Python 3.13
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Stored(NamedTuple):
    kind: str  # which type `load` rebuilds
    tensors: dict[str, Tensor]
    header: dict[str, Any]  # plain JSON values


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace `path` with `content` in one step, so that a failure leaves the old file whole."""
    _write_pieces(path, [content], len(content))


def write_stored(path: PathLike, stored: Stored) -> None:
    """Streams the tensors. The safetensors writer needs a contiguous CPU copy of all at once."""
    table: dict[str, Any] = {
        "__metadata__": {
            "format": "bnnkit",
            "format_version": str(FORMAT_VERSION),
            "kind": stored.kind,
            "header": json.dumps(stored.header),
        }
    }
    # The widest types go first, so that every tensor is aligned.
    tensors = dict(sorted(stored.tensors.items(), key=lambda t: (-t[1].element_size(), t[0])))
    size = 0
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPE_NAMES or tensor.layout != torch.strided:
            raise ValueError(
                f"A safetensors file cannot hold {name}, which is {tensor.dtype} and "
                f"{tensor.layout}. Make it a dense, real tensor or a non-persistent buffer."
            )
        span = [size, size := size + tensor.nbytes]
        dtype = _DTYPE_NAMES[tensor.dtype]
        table[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    _write_pieces(
        path, itertools.chain([head], *map(_bytes_of, tensors.values())), len(head) + size
    )


def read_stored(path: PathLike) -> Stored:
    """The tensors of a large file map it. Writing to them, or replacing it, is safe."""
    source = Path(path).expanduser()
    if source.is_dir():
        raise ValueError(f"{source} is a folder. Give the file that `save` wrote.")
    try:
        # This checks the table. With "pt" it would fail on a file that is larger than memory.
        with safetensors.safe_open(source, framework="np") as file:
            _check_format(source, file.metadata() or {})
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{source} is cut short or is not a safetensors file ({error}). "
            "Give a file that `save` wrote."
        ) from None
    content = _private_map(source)
    start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    table = json.loads(content[_LENGTH_BYTES:start])
    metadata = table.pop("__metadata__")
    tensors = {name: _tensor_in(content, start, table[name]) for name in sorted(table)}
    if len(content) <= _LAZY_BYTES or sys.platform == "win32":  # It cannot replace a mapped file.
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    return Stored(metadata["kind"], tensors, json.loads(metadata["header"]))


def newer_version(path: Path, version: int) -> ValueError:
    return ValueError(
        f"{path} has format version {version}, and this bnnkit reads up to {FORMAT_VERSION}. "
        "Upgrade bnnkit."
    )


def writable_folder(path: PathLike, option: str, inner: str = "") -> Path:
    """Tried before the work, so that none is lost to a bad folder."""
    folder = Path(path).expanduser().absolute() / inner
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"{option}{path} is not a writable folder ({error.strerror}).") from None
    return folder


def remove_partials(target: Path) -> None:
    """Delete what a process left behind that was killed while it wrote `target`."""
    for partial in target.parent.glob(f"{_partial_prefix(target)}*.partial"):
        partial.unlink(missing_ok=True)


def nest(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Put a group of tensors under one prefix of a file."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def unnest(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The group that `nest` put under `prefix`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


def _write_pieces(path: PathLike, pieces: Iterable[bytes | memoryview], size: int) -> None:
    target = Path(path).expanduser()
    if target.is_dir():
        raise ValueError(f"{target} is a folder. Give the name of a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{_partial_prefix(target)}{uuid.uuid4().hex}.partial")
    disk = shutil.disk_usage(target.parent)
    no_space = (
        f"No space for {target}, which needs {size / 1e6:,.1f} MB. Any earlier file of that name "
        "is unchanged. Free some space, or save to another disk."
    )
    if disk.total and size > disk.free:  # Some network drives report no sizes.
        raise OSError(errno.ENOSPC, no_space)
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(error.errno, no_space) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def _partial_prefix(target: Path) -> str:
    return f".{zlib.crc32(os.fsencode(target.name)):08x}-"  # The name itself may be too long.


def _bytes_of(tensor: Tensor) -> Iterator[memoryview]:
    """The values in row-major order, a few megabytes at a time, from any strides and device."""
    tensor = tensor.detach()
    if tensor.nbytes <= _PIECE_BYTES:
        flat = tensor.new_empty(tensor.numel(), device="cpu")
        flat.view(tensor.shape).copy_(tensor)
        yield flat.view(torch.uint8).numpy().data
        return
    rows = _PIECE_BYTES // tensor[0].nbytes
    for part in tensor.split(rows) if rows else tensor:
        yield from _bytes_of(part)


def _private_map(source: Path) -> mmap.mmap:
    with source.open("rb") as file:
        if sys.platform == "linux":  # Otherwise it refuses a map that is larger than memory.
            return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _tensor_in(content: mmap.mmap, start: int, entry: Mapping[str, Any]) -> Tensor:
    dtype, (first, last) = _DTYPES[entry["dtype"]], entry["data_offsets"]
    if first == last:
        return torch.empty(entry["shape"], dtype=dtype, device="cpu")
    count = (last - first) // dtype.itemsize
    flat = torch.frombuffer(content, dtype=dtype, count=count, offset=start + first)
    return flat.view(entry["shape"])


def _check_format(source: Path, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != "bnnkit":
        raise ValueError(
            f"{source} is a safetensors file that bnnkit did not write. "
            "Give a file that `save` wrote."
        )
    if (version := int(metadata["format_version"])) > FORMAT_VERSION:
        raise newer_version(source, version)
