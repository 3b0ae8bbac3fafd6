"""Draws that outgrow memory."""

import gc
import sys
import tempfile
from types import SimpleNamespace

import psutil
import pytest
import torch

import bnnkit as bk
from bnnkit import files, memory
from tests.architectures import example

CPU = torch.device("cpu")

needs_maps = pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")


def sample(name):
    torch.manual_seed(0)
    net, x, y = example(name)
    schedule = bk.schedules.Cyclical(5, 2, draws=2)
    options = {"lr": 1e-3, "compile": False, "progress": False, "device": "cpu", "seed": 0}
    return bk.sgmcmc(bk.lift(net), (x, y), chains=2, schedule=schedule, **options), net, x


def files_behind(tensors):
    maps = psutil.Process().memory_maps(grouped=False)
    spans = {range(*(int(end, 16) for end in m.addr.split("-"))): m.path for m in maps}
    return {path for t in tensors for span, path in spans.items() if t.data_ptr() in span}


@pytest.fixture
def crowded(monkeypatch, tmp_path):
    """Memory that takes nothing with room to spare, and a disk at `tmp_path`."""
    monkeypatch.setattr(memory, "fits_with_room", lambda size, device: False)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@needs_maps
@pytest.mark.parametrize("name", ["normalised", "attention"])
def test_draws_on_disk_are_the_same_and_leave_nothing_behind(name, request, tmp_path):
    in_memory, _, x = sample(name)
    request.getfixturevalue("crowded")
    on_disk = sample(name)[0]
    (file,) = files_behind(on_disk.weights.values())
    assert file.startswith(str(tmp_path))
    assert not any(path.is_file() for path in tmp_path.iterdir())
    torch.testing.assert_close(on_disk.weights, in_memory.weights, rtol=0, atol=0)
    torch.testing.assert_close(on_disk.predict(x).draws, in_memory.predict(x).draws)
    del on_disk
    gc.collect()
    assert file not in [m.path for m in psutil.Process().memory_maps()]


@needs_maps
def test_a_large_file_is_mapped_and_survives_being_saved_over(monkeypatch, tmp_path):
    monkeypatch.setattr(files, "_LAZY_BYTES", 0)
    path = tmp_path / "draws.safetensors"
    saved, net, x = sample("attention")
    saved.save(path)
    loaded = bk.load(path, net)
    assert files_behind(loaded.weights.values()) == {str(path)}
    loaded.save(path)
    again = bk.load(path, net)
    sample("dense")[0].save(path)
    for posterior in (loaded, again):
        torch.testing.assert_close(posterior.predict(x).draws, saved.predict(x).draws)


@pytest.mark.usefixtures("crowded")
def test_without_a_disk_all_of_memory_is_used_and_then_the_work_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "free_disk", lambda folder: 2e8)
    monkeypatch.setattr(memory, "free_memory", lambda device: 4e8)
    assert memory.allocate((10**8,), torch.float32, CPU, "Draws", "").shape == (10**8,)
    with pytest.raises(ValueError, match=r"take 0\.8 GB, and cpu has 0\.4 GB.*0\.2 GB.*TMPDIR"):
        memory.allocate((10**8,), torch.float64, CPU, "Draws", "")


def test_a_folder_in_memory_does_not_count_as_disk(monkeypatch, tmp_path):
    (tmp_path / "inner").mkdir()
    kinds = {tmp_path.parent: "ext4", tmp_path: "tmpfs"}
    mounts = [SimpleNamespace(mountpoint=p.resolve(), fstype=kind) for p, kind in kinds.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert memory.free_disk(tmp_path / "inner") == 0 < memory.free_disk(tmp_path.parent)


def test_the_limit_of_a_container_or_job_counts(monkeypatch, tmp_path):
    for group, limit in [("job", "5000"), ("job/step", "max")]:
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text("anon 1000\nfile 3000\nshmem 500\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUP", tmp_path / "own")
    assert memory.free_memory(CPU) == 3500
