import hashlib

import numpy as np
import pandas as pd
import pytest
import torch

from bnnkit import datasets
from bnnkit.datasets import tables


@pytest.fixture
def frame(monkeypatch, tmp_path):
    """Invented concretes in `tmp_path`, whose target is their row number."""
    values = np.random.default_rng(0).integers(1, 3000, (1030, 9)) / 100
    values[:, -1] = np.arange(1030)
    checksum = hashlib.md5(np.rint(values * 1e6).astype("<f8").tobytes()).hexdigest()
    table = tables.TABLES["concrete"]._replace(checksum=checksum)
    monkeypatch.setitem(tables.TABLES, "concrete", table)
    frame = pd.DataFrame(values).add_prefix("column")
    frame.to_csv(tmp_path / "concrete.csv", index=False)
    return frame


@pytest.mark.parametrize(
    ("split", "first"), [(0, [87, 751, 655, 942, 778]), (19, [212, 908, 49, 994, 283])]
)
def test_the_standard_splits_scaled_by_their_training_rows(frame, tmp_path, split, first):
    train, test = loaded = datasets.uci("concrete", split=split, root=tmp_path)
    assert test[1][:5].tolist() == first
    assert sorted([*train[1].tolist(), *test[1].tolist()]) == list(range(1030))
    x = frame.to_numpy()[:, :-1]
    seen = x[train[1].long()]
    expected = (x[test[1].long()] - seen.mean(0)) / seen.std(0)
    torch.testing.assert_close(test[0], torch.tensor(expected, dtype=torch.float32))
    assert repr(loaded) == "Split(train=927 rows, test=103 rows, shape=(8,))"


def test_a_spreadsheet_copy_with_a_further_target_reads_the_same(frame, tmp_path):
    expected = datasets.uci("concrete", root=tmp_path)
    frame.assign(more=1).to_csv(tmp_path / "concrete.csv", index=False, sep=";", decimal=",")
    torch.testing.assert_close(datasets.uci("concrete", root=tmp_path), expected)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda frame: frame[::-1], "edited or sorted"),
        (lambda frame: frame[1:], "has 1,029 rows"),
        (lambda frame: frame.iloc[:, 1:], "has 8 of the 9 columns"),
    ],
)
def test_another_table_is_refused(frame, tmp_path, edit, cause):
    edit(frame).to_csv(tmp_path / "concrete.csv", index=False)
    with pytest.raises(ValueError, match=cause):
        datasets.uci("concrete", root=tmp_path)


def test_messages_say_what_to_provide(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"There is no download.*yacht\.csv.*308 rows"):
        datasets.uci("yacht", root=tmp_path)
    with pytest.raises(ValueError, match="'yacht', 'energy', 'concrete'"):
        datasets.uci("boston")
    with pytest.raises(ValueError, match="from 0 to 19"):
        datasets.uci("yacht", split=20)


@pytest.mark.parametrize(("name", "rows"), [("yacht", 31), ("energy", 77), ("concrete", 103)])
def test_the_real_tables(real, name, rows):
    def uci(root):
        return datasets.uci(name, root=root)

    assert len(real(uci).test[1]) == rows
