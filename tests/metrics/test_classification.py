import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy
from sklearn import metrics as sk

from bnnkit import metrics

SCORES = [
    metrics.accuracy,
    metrics.nll,
    metrics.brier,
    metrics.ece,
    metrics.classwise_ece,
    metrics.aurc,
]


def random_case(seed, rows=200, classes=4):
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.full(classes, 0.7), rows), rng.integers(classes, size=rows)


def binned_gap(stated, happened, bins):
    total = 0.0
    for b in range(bins):
        inside = (stated > b / bins) & (stated <= (b + 1) / bins)
        if inside.any():
            total += inside.mean() * abs(happened[inside].mean() - stated[inside].mean())
    return total


def test_scores_match_scikit_learn():
    probs, y = random_case(0)
    assert metrics.accuracy(probs, y) == pytest.approx(sk.accuracy_score(y, probs.argmax(1)))
    assert metrics.error(probs, y) == pytest.approx(sk.zero_one_loss(y, probs.argmax(1)))
    assert metrics.nll(probs, y) == pytest.approx(sk.log_loss(y, probs))
    per_class = [sk.brier_score_loss(y == c, probs[:, c]) for c in range(4)]
    assert metrics.brier(probs, y) == pytest.approx(sum(per_class))


@given(st.integers(0, 10**6), st.integers(1, 60), st.integers(2, 6), st.integers(1, 30))
def test_calibration_errors_match_their_definitions(seed, rows, classes, bins):
    probs, y = random_case(seed, rows, classes)
    top = binned_gap(probs.max(1), probs.argmax(1) == y, bins)
    each = [binned_gap(probs[:, c], y == c, bins) for c in range(classes)]
    assert metrics.ece(probs, y, bins=bins) == pytest.approx(top)
    assert metrics.classwise_ece(probs, y, bins=bins) == pytest.approx(np.mean(each))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_bin_edge_belongs_to_the_bin_below(dtype):
    probs = np.array([[0.6, 0.4], [0.59, 0.41], [0.61, 0.39]], dtype)
    expected = (2 - 0.6 - 0.59 + 0.61) / 3
    assert metrics.ece(probs, [0, 0, 1]) == pytest.approx(expected, abs=1e-6)


def test_zeros_and_ones():
    probs = [[1.0, 0.0], [1.0, 0.0]]
    assert [score(probs, [0, 0]) for score in SCORES] == [1, 0, 0, 0, 0, 0]
    assert [score(probs, [0, 1]) for score in SCORES] == [0.5, math.inf, 1, 0.5, 0.5, 0.5]


def test_aurc_by_hand_with_ties():
    probs = [[0.9, 0.1], [0.7, 0.3], [0.7, 0.3], [0.6, 0.4]]
    expected = (0 + 0.5 / 2 + 1 / 3 + 1 / 4) / 4
    assert metrics.aurc(probs, [0, 0, 1, 0]) == pytest.approx(expected)
    assert metrics.aurc(probs, [0, 1, 0, 0]) == pytest.approx(expected)


def test_ood_scores_rank_by_entropy_with_ties_as_half():
    usual, unusual = random_case(1)[0], random_case(2, rows=50)[0]
    unusual[:10] = usual[:10]
    gaps = entropy(unusual, axis=1)[:, None] - entropy(usual, axis=1)
    assert metrics.ood_auroc(usual, unusual) == pytest.approx((np.sign(gaps).mean() + 1) / 2)
    # By falling entropy: unusual, usual, unusual, usual.
    assert metrics.ood_auprc([0.7, 1.0], [0.5, 0.9]) == pytest.approx((1 + 2 / 3) / 2)


@pytest.mark.parametrize("score", SCORES)
def test_the_form_of_the_data_does_not_matter(score):
    probs, y = random_case(3, rows=24, classes=2)
    before = probs.copy()
    names = np.array(["no", "yes"])
    forms = [
        (probs.tolist(), y.tolist()),
        (torch.tensor(probs, dtype=torch.float32, requires_grad=True), y[:, None]),
        (probs[:, 1], y.astype(bool)),
        (probs[:, 1:], np.eye(2)[y]),
        (probs * 0.99, y),
        (probs.reshape(6, 4, 2), y.reshape(6, 4)),
        (pd.DataFrame(probs[:, ::-1], columns=names[::-1]), pd.Series(names[y])),
        (pd.DataFrame(probs, columns=[1, 2]), y + 1),
    ]
    expected = score(probs, y)
    assert type(expected) is float
    assert [score(*form) for form in forms] == pytest.approx([expected] * len(forms), rel=1e-5)
    assert np.array_equal(probs, before)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    ("probs", "y", "message"),
    [
        ([[2.0, -1.0]], [0], "Apply softmax"),
        ([[0.5, 0.5], [0.3, 0.2]], [0, 0], "row 1 of probs sums to 0.5"),
        ([[0.5, 0.5], [math.nan, 0.2]], [0, 0], "NaN in row 1"),
        ([[0.5, 0.5]], [2], "label 2"),
        ([[0.5, 0.5]], [0, 1, 1], "lengths differ"),
        ([], [], "rows, classes"),
    ],
)
def test_bad_input_is_refused(score, probs, y, message):
    with pytest.raises(ValueError, match=message):
        score(probs, y)


def test_other_refusals():
    with pytest.raises(TypeError, match="columns=labels"):
        metrics.nll([[0.5, 0.5]], ["cat"])
    with pytest.raises(ValueError, match="bins must be at least 1"):
        metrics.ece([[0.5, 0.5]], [0], bins=0)
    with pytest.raises(ValueError, match="one model's predictions"):
        metrics.ood_auroc([[0.5, 0.5]], [[0.5, 0.25, 0.25]])
