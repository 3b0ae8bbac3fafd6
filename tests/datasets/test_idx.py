"""The IDX reader, and through it the search for files and the download."""

import gzip
import hashlib
import struct

import numpy as np
import pytest
import torch

from bnnkit import datasets
from bnnkit.datasets import idx

ARRAYS = {
    title: [
        np.random.default_rng(seed).integers(high, size=shape, dtype=np.uint8)
        for high, shape in [(256, (6, 4, 5)), (10, (6,)), (256, (3, 4, 5)), (10, (3,))]
    ]
    for seed, title in enumerate(["MNIST", "Fashion-MNIST"])
}
FIRST = "train-images-idx3-ubyte.gz"


def encode(array):
    return struct.pack(f">{1 + array.ndim}i", 2048 + array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def write(monkeypatch):
    """Writes a tiny stand-in for a set, whose checksums take the place of the real ones."""
    for title, arrays in ARRAYS.items():
        checksums = [hashlib.md5(encode(array)).hexdigest() for array in arrays]
        monkeypatch.setitem(idx.CHECKSUMS, title, checksums)

    def write(folder, title="MNIST", suffix=".gz", pack=gzip.compress):
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in zip(idx.FILES, ARRAYS[title], strict=True):
            (folder / f"{name}{suffix}").write_bytes(pack(encode(array)))

    return write


def assert_holds(split, title="MNIST"):
    arrays = [torch.from_numpy(array) for array in ARRAYS[title]]
    for (x, y), pixels, labels in zip(split, arrays[::2], arrays[1::2], strict=True):
        torch.testing.assert_close(x, pixels[:, None] / 255)
        torch.testing.assert_close(y, labels.long())


@pytest.mark.parametrize("folder", ["mnist", "MNIST/raw", "."])
@pytest.mark.parametrize(("suffix", "pack"), [(".gz", gzip.compress), ("", bytes), (".gz", bytes)])
def test_the_usual_layouts_are_read(write, tmp_path, folder, suffix, pack):
    write(tmp_path / "data [1]" / folder, suffix=suffix, pack=pack)
    assert_holds(datasets.mnist(str(tmp_path / "data [1]")))


def test_root_comes_before_the_environment(write, tmp_path, monkeypatch):
    write(tmp_path / "shared")
    monkeypatch.setenv("BNNKIT_DATA", str(tmp_path / "shared"))
    assert_holds(datasets.mnist())
    with pytest.raises(FileNotFoundError):
        datasets.mnist(tmp_path / "elsewhere")


def test_one_set_is_never_read_as_the_other(write, tmp_path):
    write(tmp_path)
    with pytest.raises(ValueError, match="belongs to MNIST"):
        datasets.fashion_mnist(tmp_path)
    write(tmp_path / "mnist", "Fashion-MNIST")
    assert_holds(datasets.mnist(tmp_path))
    write(tmp_path / "FashionMNIST/raw", "Fashion-MNIST")
    assert_holds(datasets.fashion_mnist(tmp_path), "Fashion-MNIST")


@pytest.mark.parametrize(
    "pack", [lambda b: gzip.compress(b)[:-9], lambda b: b[:-1], lambda b: b"", lambda b: b"<html>"]
)
def test_a_damaged_file_is_named(write, tmp_path, pack):
    write(tmp_path, pack=pack)
    with pytest.raises(ValueError, match=f"{FIRST} .*cut short.*download=True"):
        datasets.mnist(tmp_path)


def test_nothing_is_downloaded_unasked(write, tmp_path, published):
    write(published)
    with pytest.raises(FileNotFoundError, match="download=True") as error:
        datasets.mnist(tmp_path)
    assert str(tmp_path / "MNIST" / "raw") in str(error.value)
    assert not list(tmp_path.iterdir())


def test_a_root_that_is_no_folder_is_refused(write, tmp_path):
    write(tmp_path)
    with pytest.raises(ValueError, match="Give the folder"):
        datasets.mnist(tmp_path / FIRST)
    with pytest.raises(TypeError, match="got True"):
        datasets.mnist(True)


def test_a_download_goes_to_the_cache_once(write, tmp_path, published, capsys):
    write(published)
    assert_holds(datasets.mnist(download=True))
    assert "100%" in capsys.readouterr().err
    assert len(list((tmp_path / "cache/bnnkit/mnist").iterdir())) == 4
    (published / FIRST).unlink()
    assert_holds(datasets.mnist(download=True))
    assert_holds(datasets.mnist())


def test_a_failed_download_leaves_no_file(write, tmp_path, published):
    with pytest.raises(ConnectionError, match=f"404.*save it as .*{FIRST}"):
        datasets.mnist(tmp_path, download=True)
    write(published, pack=lambda b: gzip.compress(b[:-1]))
    with pytest.raises(ValueError, match=r"checksum.*discarded"):
        datasets.mnist(tmp_path, download=True)
    assert not list((tmp_path / "mnist").iterdir())


def test_a_download_never_overwrites_a_file(write, tmp_path, published):
    write(published)
    write(tmp_path / "mnist", "Fashion-MNIST")
    before = (tmp_path / "mnist" / FIRST).read_bytes()
    with pytest.raises(ValueError, match=f"move .*{FIRST} away"):
        datasets.mnist(tmp_path, download=True)
    assert (tmp_path / "mnist" / FIRST).read_bytes() == before


@pytest.mark.parametrize(
    ("dataset", "mean", "labels"),
    [(datasets.mnist, 0.1307, [5, 0, 4, 1, 9]), (datasets.fashion_mnist, 0.2860, [9, 0, 0, 3, 0])],
)
def test_the_real_sets(real, dataset, mean, labels):
    (x, y), (x_test, _) = real(dataset)
    assert (x.shape, x_test.shape) == ((60_000, 1, 28, 28), (10_000, 1, 28, 28))
    assert float(x.mean()) == pytest.approx(mean, abs=1e-4)
    assert y[:5].tolist() == labels
