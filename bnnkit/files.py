"""Atomic writes, and the container of everything that we save: safetensors with a JSON header."""

import errno
import hashlib
import json
import mmap
import os
import shutil
import sys
import tempfile
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import safetensors
import torch
from torch import Tensor

FORMAT_VERSION = 2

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


class DamagedFileError(ValueError):
    @classmethod
    def of(cls, path: PathLike, cause: Exception) -> "DamagedFileError":
        why = f"it lacks {cause}" if isinstance(cause, KeyError) else cause
        return cls(f"{path} is damaged or was edited: {why}. Restore it from a copy.")


class Stored(NamedTuple):
    kind: str  # which type `load` rebuilds
    tensors: dict[str, Tensor]
    header: dict[str, Any]  # plain JSON values


class Unverified(Stored):
    """From a file of format version 1, which has no checksum and so may be damaged."""


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace `path` with `content` in one step, so that a failure leaves the old file whole."""
    with _replacing(path, len(content)) as file:
        file.write(content)


def write_stored(path: PathLike, stored: Stored) -> None:
    """Streams the tensors. The safetensors writer needs a contiguous CPU copy of all at once."""
    metadata = {"format": "bnnkit", "format_version": str(FORMAT_VERSION), "kind": stored.kind}
    metadata["header"] = json.dumps(stored.header)
    table: dict[str, Any] = {}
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
    digest = _digest_of(metadata, table)

    def head() -> bytes:
        own = metadata | {"checksum": digest.hexdigest()}
        text = json.dumps({"__metadata__": own} | table, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        return len(text).to_bytes(_LENGTH_BYTES, "little") + text

    start = len(head())
    with _replacing(path, start + size) as file:
        file.seek(start)
        for tensor in tensors.values():
            for piece in _bytes_of(tensor):
                digest.update(piece)
                file.write(piece)
        file.seek(0)
        file.write(head())


def read_stored(path: PathLike) -> Stored:
    """The tensors of a large file map it. Writing to them, or replacing it, is safe."""
    source = Path(path).expanduser()
    if source.is_dir():
        raise ValueError(f"{source} is a folder. Give the file that `save` wrote.")
    with source.open("rb") as file:  # One handle, since a run may replace the file meanwhile.
        try:
            # This checks the table. With "pt" it would fail on a file that is larger than memory.
            with safetensors.safe_open(source, framework="np") as checked:
                version = _version_of(source, checked.metadata() or {})
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{source} is cut short or is not a safetensors file ({error}). "
                "Give a file that `save` wrote."
            ) from None
        content = _private_map(file)
        start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
        try:
            table = json.loads(content[_LENGTH_BYTES:start])
            metadata = table.pop("__metadata__")
            checksum = metadata.pop("checksum", None)
            is_verified = version > 1 or checksum is not None
            if is_verified and checksum != _checksum_of(file, start, metadata, table):
                raise ValueError("its content does not match its checksum")
            tensors = {name: _tensor_in(content, start, table[name]) for name in sorted(table)}
            kind, header = metadata["kind"], dict(json.loads(metadata["header"]))
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise DamagedFileError.of(source, error) from None
    if len(content) <= _LAZY_BYTES or sys.platform == "win32":  # It cannot replace a mapped file.
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    return (Stored if is_verified else Unverified)(kind, tensors, header)


@contextmanager
def blaming_damage(path: PathLike, stored: Stored) -> Iterator[None]:
    """Without a checksum, damage shows only when the content is used."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        if isinstance(stored, Unverified):
            raise DamagedFileError.of(path, error) from error
        raise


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


@contextmanager
def _replacing(path: PathLike, size: int) -> Iterator[IO[bytes]]:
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
            yield file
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


def _digest_of(metadata: Mapping[str, str], table: Mapping[str, Any]) -> Any:
    """The checksum before the tensors' bytes. It does not depend on how a writer lays them out."""
    forms = {name: [entry["dtype"], entry["shape"]] for name, entry in table.items()}
    return hashlib.sha256(json.dumps([metadata, forms], sort_keys=True).encode())


def _checksum_of(
    file: IO[bytes], start: int, metadata: Mapping[str, str], table: Mapping[str, Any]
) -> str:
    digest = _digest_of(metadata, table)
    for name in sorted(table, key=lambda name: (-_DTYPES[table[name]["dtype"]].itemsize, name)):
        first, last = table[name]["data_offsets"]
        file.seek(start + first)
        for at in range(first, last, _PIECE_BYTES):
            digest.update(file.read(min(_PIECE_BYTES, last - at)))
    return str(digest.hexdigest())


def _private_map(file: IO[bytes]) -> mmap.mmap:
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


def _version_of(source: Path, metadata: Mapping[str, str]) -> int:
    if metadata.get("format") != "bnnkit":
        raise ValueError(
            f"{source} is a safetensors file that bnnkit did not write. "
            "Give a file that `save` wrote."
        )
    text = metadata.get("format_version", "")
    if not text.isdecimal() or int(text) < 1:
        raise DamagedFileError.of(source, ValueError(f"its format version is {text!r}"))
    if int(text) > FORMAT_VERSION:
        raise newer_version(source, int(text))
    return int(text)
