"""The streamed container, against the safetensors library."""

import errno
import json
import os
import shutil
import sys
from types import SimpleNamespace

import psutil
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from bnnkit import files
from bnnkit.files import Stored, read_stored, write_stored
from tests.devices.spies import Allocations

METADATA = {"format": "bnnkit", "format_version": "1", "kind": "test", "header": '{"a": 1}'}
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


@st.composite
def odd_tensors(draw):
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    tensor = (5 * torch.rand([*shape, 2])).floor().to(draw(st.sampled_from(DTYPES)))[..., 1]
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


@pytest.fixture
def path(tmp_path):
    return tmp_path / "stored.safetensors"


@given(tensors=st.dictionaries(st.text("aé/.", min_size=1), odd_tensors(), max_size=4))
def test_the_library_reads_ours_and_we_read_its(tensors, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "odd.safetensors"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_PIECE_BYTES", 24)
        write_stored(path, Stored("test", tensors, {"a": 1}))
    for found in (safetensors.torch.load(path.read_bytes()), read_stored(path).tensors):
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    packed = {n: t.clone(memory_format=torch.contiguous_format) for n, t in tensors.items()}
    path.write_bytes(safetensors.torch.save(packed, METADATA))
    kind, found, header = read_stored(path)
    assert (kind, header) == ("test", {"a": 1})
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def test_saving_copies_only_pieces(path, monkeypatch):
    monkeypatch.setattr(files, "_PIECE_BYTES", 4000)
    draws = torch.randn(2, 100, 300)[..., :200]
    with Allocations() as allocations:
        write_stored(path, Stored("test", {"draws": draws}, {}))
    assert max(allocations.sizes) <= 4000


@pytest.mark.parametrize("lazy_above", [0, 2**28])
def test_writing_to_a_loaded_tensor_leaves_the_file_alone(lazy_above, path, monkeypatch):
    monkeypatch.setattr(files, "_LAZY_BYTES", lazy_above)
    write_stored(path, Stored("test", {"ones": torch.ones(3)}, {}))
    read_stored(path).tensors["ones"].zero_()
    assert read_stored(path).tensors["ones"].tolist() == [1, 1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_a_file_larger_than_memory_opens(path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    table = json.dumps({"__metadata__": METADATA, "draws": entry}).encode()
    with path.open("wb") as file:
        file.write(len(table).to_bytes(8, "little") + table)
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"\x07")
    try:
        assert read_stored(path).tensors["draws"][-2:].tolist() == [0, 7]
    finally:
        path.unlink()


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_full_disk_is_named_and_leaves_the_old_file(when, path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if when == "before":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=9))
    else:
        monkeypatch.setattr(os, "fsync", full)
    path.write_bytes(b"old")
    with pytest.raises(OSError, match=r"No space for .*stored\.safetensors, which needs 0\.4 MB"):
        write_stored(path, Stored("test", {"draws": torch.zeros(10**5)}, {}))
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_a_tensor_that_the_format_lacks_is_named(path):
    with pytest.raises(ValueError, match="cannot hold graph"):
        write_stored(path, Stored("test", {"graph": torch.eye(2).to_sparse()}, {}))
