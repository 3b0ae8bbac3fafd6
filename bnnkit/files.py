"""Atomic writes, and the container of everything that we save: safetensors with a JSON header."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

FORMAT_VERSION = 1

PathLike = str | os.PathLike[str]


class Stored(NamedTuple):
    kind: str  # which type `load` rebuilds
    tensors: dict[str, Tensor]
    header: dict[str, Any]  # plain JSON values


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace `path` with `content` in one step, so that a failure leaves the old file whole."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise ValueError(f"{target} is a folder. Give the name of a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_stored(path: PathLike, stored: Stored) -> None:
    # safetensors refuses views and shared memory, hence the copies.
    tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in stored.tensors.items()
    }
    metadata = {
        "format": "bnnkit",
        "format_version": str(FORMAT_VERSION),
        "kind": stored.kind,
        "header": json.dumps(stored.header),
    }
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read_stored(path: PathLike) -> Stored:
    source = Path(path).expanduser()
    if source.is_dir():
        raise ValueError(f"{source} is a folder. Give the file that `save` wrote.")
    try:
        with safetensors.safe_open(source, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(source, metadata)
            # Cloned, because the tensors would otherwise map a file that may be overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{source} is cut short or is not a safetensors file ({error}). "
            "Give a file that `save` wrote."
        ) from None
    return Stored(metadata["kind"], tensors, json.loads(metadata["header"]))


def nest(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Put a group of tensors under one prefix of a file."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def unnest(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The group that `nest` put under `prefix`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


def _check_format(source: Path, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != "bnnkit":
        raise ValueError(
            f"{source} is a safetensors file that bnnkit did not write. "
            "Give a file that `save` wrote."
        )
    version = metadata["format_version"]
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{source} has format version {version}, and this bnnkit reads up to "
            f"{FORMAT_VERSION}. Upgrade bnnkit."
        )
