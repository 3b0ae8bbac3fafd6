import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from bnnkit import datasets
from bnnkit.datasets import cifar

PIXELS = np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(60) % 10


@pytest.fixture(autouse=True)
def _sixty_images(monkeypatch):
    monkeypatch.setattr(cifar, "ROWS_PER_CLASS", {"train": 5, "test": 1})


def write_batches(root):
    folder = root / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    records = [
        bytes([int(label)]) + b"".join(image[:, :, plane].tobytes() for plane in range(3))
        for image, label in zip(PIXELS, LABELS, strict=True)
    ]
    for i, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        (folder / f"{name}.bin").write_bytes(b"".join(records[10 * i : 10 * i + 10]))
    return folder


def write_images(root, suffix="png"):
    for i, (image, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        folder = root / ("train" if i < 50 else "test") / cifar.CLASSES[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{i:02}.{suffix}")
    (root / "train/cat/._03.png").write_bytes(b"what macOS leaves behind")
    return root


def assert_holds(split, *, in_order):
    x, y = (torch.cat(parts) for parts in zip(*split, strict=True))
    expected = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
    rows = torch.cdist(x.flatten(1), expected.flatten(1)).argmin(1)
    torch.testing.assert_close(x, expected[rows])
    torch.testing.assert_close(y, torch.from_numpy(LABELS)[rows])
    assert len(split.train[0]) == 50
    assert sorted(rows[:50].tolist()) + sorted(rows[50:].tolist()) == list(range(60))
    assert (rows.tolist() == list(range(60))) == in_order


def test_the_binary_folder_is_read_from_outside_and_inside(tmp_path):
    folder = write_batches(tmp_path)
    assert_holds(datasets.cifar10(tmp_path), in_order=True)
    assert_holds(datasets.cifar10(folder), in_order=True)


def test_the_archive_is_downloaded_only_with_its_checksum(tmp_path, published, monkeypatch):
    content = write_batches(tmp_path / "content").parent
    archive = Path(shutil.make_archive(published / "cifar-10-binary", "gztar", content))
    with pytest.raises(ValueError, match="checksum"):
        datasets.cifar10(tmp_path, download=True)
    monkeypatch.setattr(cifar, "ARCHIVE_CHECKSUM", hashlib.md5(archive.read_bytes()).hexdigest())
    assert_holds(datasets.cifar10(tmp_path, download=True), in_order=True)
    assert [path.name for path in (tmp_path / "cifar10").iterdir()] == [archive.name]


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
def test_an_image_tree_and_its_archive_read_the_same(tmp_path, kind):
    tree = write_images(tmp_path / "tree")
    archive = Path(shutil.make_archive(tmp_path / "cifar10/cifar10-png", kind, tmp_path, "tree"))
    assert_holds(datasets.cifar10(tree), in_order=False)
    torch.testing.assert_close(datasets.cifar10(tmp_path), datasets.cifar10(tree))
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 2])
    with pytest.raises(ValueError, match=r"cut short|images per class|no images"):
        datasets.cifar10(tmp_path)


def test_a_lossy_copy_is_read_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="JPEG") as caught:
        assert len(datasets.cifar10(write_images(tmp_path, "jpg")).train[0]) == 50
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("write", "name", "damage", "message"),
    [
        (write_batches, "data_batch_2.bin", Path.unlink, "without data_batch_2.bin"),
        (write_batches, "test_batch.bin", lambda p: p.write_bytes(b"0"), "1 bytes in test_batch"),
        (write_images, "test/cat/53.png", Path.unlink, "1, 1, 1, 0, 1.*test images per class"),
        (write_images, "test/cat/53.png", lambda p: p.write_bytes(b""), "damaged image.*53.png"),
        (write_images, "test/cat/53.png", Image.new("RGB", (8, 8)).save, "not 32 × 32"),
    ],
)
def test_an_incomplete_copy_is_refused(tmp_path, write, name, damage, message):
    damage(write(tmp_path) / name)
    with pytest.raises(ValueError, match=message):
        datasets.cifar10(tmp_path)


def test_the_pickled_version_is_refused(tmp_path):
    (tmp_path / "cifar-10-batches-py").mkdir()
    with pytest.raises(ValueError, match=r"pickled.*download=True"):
        datasets.cifar10(tmp_path)
