"""Checksums of tensors."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def checksum(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(as_bytes(tensor))
    return short(digest)


def as_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def short(digest: Any) -> str:
    return str(digest.hexdigest()[:12])
