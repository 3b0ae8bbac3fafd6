import shutil

import pytest

from bnnkit.run import checkpoint
from bnnkit.storage.checkpoint_files import CheckpointFiles


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """A killed process's writes are seen without it."""
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture
def at_every_milestone(monkeypatch):
    monkeypatch.setattr(checkpoint, "_SECONDS_AT_A_MILESTONE", 0)


@pytest.fixture
def history(monkeypatch, tmp_path):
    """Calls a run, and returns its result and a copy of the checkpoint at every chance to save."""

    def record(run):
        copies, write = [], CheckpointFiles.write

        def write_and_copy(files, *arguments):
            write(files, *arguments)
            copies.append(shutil.copy(files.path, tmp_path / f"{len(copies)}.safetensors"))

        with monkeypatch.context() as patch:
            patch.setattr(CheckpointFiles, "write", write_and_copy)
            for name in ("_SECONDS_AT_A_MILESTONE", "_SECONDS_BETWEEN", "_WRITES_BETWEEN"):
                patch.setattr(checkpoint, name, 0)
            return run(checkpoint=tmp_path / "recorded.safetensors"), copies

    return record
