import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

from bnnkit import decisions

NAMED = pd.DataFrame([[0.95, 0.05], [0.8, 0.2], [0.1, 0.9]], columns=["well", "ill"])


@given(st.integers(0, 10**6), st.integers(1, 30))
def test_per_class_matches_scikit_learn(seed, rows):
    rng = np.random.default_rng(seed)
    probs, y = rng.dirichlet(np.ones(4), rows), rng.integers(4, size=rows)
    expected = precision_recall_fscore_support(
        y, probs.argmax(1), labels=range(4), average=None, zero_division=np.nan
    )
    np.testing.assert_allclose(decisions.per_class(probs, y).T, expected)


def test_per_class_uses_the_users_labels():
    table = decisions.per_class(NAMED, ["well", "ill", "ill"])
    assert table.loc["ill"].tolist() == pytest.approx([1, 0.5, 2 / 3, 2])


def test_zero_one_cost_gives_the_most_probable_class():
    probs = np.random.default_rng(0).dirichlet(np.ones(5), 50)
    assert decisions.least_cost(probs, 1 - np.eye(5)).tolist() == probs.argmax(1).tolist()


def test_rows_of_cost_are_the_truth_and_columns_the_decision():
    assert decisions.least_cost(NAMED, [[0, 1], [10, 0]]).tolist() == ["well", "ill", "ill"]
    assert decisions.least_cost(NAMED, [[0, 1, 0.15], [1, 0, 0.15]]).tolist() == [0, 2, 1]


def test_a_cost_frame_is_read_by_name():
    cost = pd.DataFrame({"treat": [0, 1], "wait": [10, 0]}, index=["ill", "well"])
    assert decisions.least_cost(NAMED, cost).tolist() == ["wait", "treat", "treat"]
    unnamed = pd.DataFrame([[0, 1], [10, 0]])
    assert decisions.least_cost(NAMED, unnamed).tolist() == ["well", "ill", "ill"]
    with pytest.raises(ValueError, match="Rename the rows"):
        decisions.least_cost(NAMED, cost.rename({"ill": "sick"}))


@given(st.integers(0, 10**6), st.sampled_from([np.float32, np.float64]))
def test_each_point_of_the_curve_is_what_its_threshold_keeps(seed, dtype):
    rng = np.random.default_rng(seed)
    probs = (rng.multinomial(10, [0.5, 0.3, 0.2], 30) / 10).astype(dtype)  # many ties
    y = rng.integers(3, size=30)
    curve = decisions.accuracy_coverage(probs, y)
    assert len(curve) == len(set(probs.max(1)))
    for threshold, coverage, accuracy in curve.to_numpy():
        kept = decisions.confident(probs, threshold).numpy()
        assert (coverage, accuracy) == (kept.mean(), (probs.argmax(1) == y)[kept].mean())


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="each of the 2 true classes"):
        decisions.least_cost(NAMED, np.ones((3, 3)))
    with pytest.raises(ValueError, match="cost has NaN"):
        decisions.least_cost(NAMED, [[0, np.nan], [1, 0]])
    with pytest.raises(ValueError, match=r"0\.9 for 90%"):
        decisions.confident(NAMED, 90)


def test_the_mask_of_pandas_rows_selects_from_them():
    assert list(NAMED[decisions.confident(NAMED, 0.85)].index) == [0, 2]
