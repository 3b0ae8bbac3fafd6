import hashlib

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits

from bnnkit import datasets
from bnnkit.datasets import tables


def rows_of(x, y):
    return sorted(np.column_stack([x.reshape(len(x), -1), y]).tolist())


def test_digits_are_a_stratified_partition_of_the_source():
    split, source = datasets.digits(), load_digits()
    x, y = (torch.cat(parts) for parts in zip(*split, strict=True))
    assert (x.dtype, y.dtype) == (torch.float32, torch.int64)
    assert rows_of(x * 16, y) == rows_of(source.data, source.target)
    assert (split.test[1].bincount() - 0.2 * y.bincount()).abs().max() < 1
    assert repr(split) == "Split(train=1,437 rows, test=360 rows, shape=(1, 8, 8), classes=10)"


def test_the_split_is_fixed_by_the_seed():
    assert torch.equal(datasets.digits().test[0], datasets.digits(seed=0).test[0])
    assert not torch.equal(datasets.digits().test[0], datasets.digits(seed=1).test[0])
    with pytest.raises(TypeError, match="seed"):
        datasets.digits(seed=None)


@pytest.fixture
def write(monkeypatch):
    """Writes invented wines, whose first measurement is their quality."""
    rng, frames = np.random.default_rng(0), {}
    for colour, rows in [("red", 28), ("white", 42)]:
        values = rng.integers(1, 3000, (rows, 12)) / 300
        values[:, 0] = values[:, -1] = 3 + np.arange(rows) % 7
        frames[colour] = pd.DataFrame(values, columns=tables.WINE_COLUMNS)
        checksum = hashlib.md5(np.rint(values * 1e6).astype("<f8").tobytes()).hexdigest()
        monkeypatch.setitem(tables.WINE_TABLES, colour, (rows, checksum))

    def write(folder, edit=lambda frame: frame, **options):
        folder.mkdir(exist_ok=True)
        for colour, frame in frames.items():
            settings = {"sep": ";", "index": False} | options
            edit(frame).to_csv(folder / f"winequality-{colour}.csv", **settings)
        return folder

    return write


def test_wine_classes_colours_and_scaling(write, tmp_path, published):
    write(published)
    train, test = datasets.wine(tmp_path, download=True)
    assert (train[0].shape, test[0].shape) == ((56, 13), (14, 13))
    assert test[1].bincount().tolist() == [6, 2, 6]
    torch.testing.assert_close(train[0].mean(0), torch.zeros(13))
    torch.testing.assert_close(train[0].std(0, correction=0), torch.ones(13))
    x, y = (torch.cat(parts) for parts in zip(train, test, strict=True))
    # Seven values only if both parts are scaled alike.
    qualities, rank = x[:, 0].unique(return_inverse=True)
    assert len(qualities) == 7
    assert torch.equal(y, torch.tensor([0, 0, 0, 1, 2, 2, 2])[rank])
    assert (x[:, 11:] > 0).sum(0).tolist() == [28, 42]


@pytest.mark.parametrize(
    "options",
    [
        {"sep": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"sep": "\t", "float_format": "%.9f"},
        {"decimal": ","},
        {"sep": ",", "decimal": ","},
        {"sep": ",", "index": True},
        {"edit": lambda frame: frame.iloc[:, ::-1].rename(columns=str.title)},
        {"edit": lambda frame: frame.reindex(range(len(frame) + 2))},
    ],
)
def test_resaved_wine_reads_the_same(write, tmp_path, options):
    expected = datasets.wine(write(tmp_path / "clean"))
    torch.testing.assert_close(datasets.wine(write(tmp_path, **options)), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"float_format": "%.2f"}, "rounded, edited or sorted"),
        ({"edit": lambda frame: frame[:-1]}, "27 rows, but there are 28 red"),
        ({"edit": lambda frame: frame[:0]}, "0 rows"),
        ({"edit": lambda frame: frame.drop(columns="alcohol")}, "does not name 'alcohol'"),
        ({"edit": lambda frame: frame.assign(ph="07. Apr")}, "'07. Apr'.*row 1, column 'ph'"),
        ({"encoding": "utf-16"}, "UTF-8"),
    ],
)
def test_altered_wine_is_refused(write, tmp_path, options, message):
    with pytest.raises(ValueError, match=f"winequality-red.csv .*{message}"):
        datasets.wine(write(tmp_path, **options))


def test_the_real_wine(real):
    (x, y), (x_test, y_test) = real(datasets.wine)
    assert (x.shape, x_test.shape) == ((5197, 13), (1300, 13))
    assert torch.cat([y, y_test]).bincount().tolist() == [2384, 2836, 1277]
