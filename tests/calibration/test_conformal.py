import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bnnkit as bk
from bnnkit.posterior.prediction import RegressionPrediction

SPLITS, HELD_OUT, NEW = 200, 19, 100
# Given the held-out rows, the coverage is Beta(18, 2). The new rows add a binomial error.
ERROR = math.sqrt((0.9 * 0.1 / (HELD_OUT + 2) + 0.9 * 0.1 / NEW) / SPLITS)


def overconfident(rows):
    """A prediction of two columns whose noise is too small, of the wrong law, and off centre."""
    sd = torch.rand(rows, 2) + 0.1
    y = torch.tensor([3.0, 30.0]) * sd * torch.empty(rows, 2).exponential_()
    return RegressionPrediction(torch.zeros(1, rows, 2), sd), y


def test_intervals_cover_each_column_however_wrong_the_model():
    covered = []
    for _ in range(SPLITS):
        prediction, y = overconfident(NEW)
        low, high = bk.calibration.conformal(*overconfident(HELD_OUT)).interval(prediction, 0.9)
        covered.append(((low <= y) & (y <= high)).double().mean(0))
    # One rank less would give 0.85, which is ten errors away.
    np.testing.assert_allclose(torch.stack(covered).mean(0), 0.9, atol=3.5 * ERROR)


def test_sets_cover_however_wrong_the_model():
    def wrong(rows):
        logits = torch.randn(rows, 5)
        return (4 * logits).softmax(1), torch.multinomial(logits.softmax(1), 1)[:, 0]

    covered = []
    for _ in range(SPLITS):
        probs, y = wrong(NEW)
        sets = bk.calibration.conformal(*wrong(HELD_OUT)).sets(probs, 0.9)
        covered.append(sets[range(NEW), y].double().mean())
    assert torch.stack(covered).mean() == pytest.approx(0.9, abs=3.5 * ERROR)


@given(st.integers(1, 120), st.integers(1, 99))
def test_the_threshold_is_the_stated_order_statistic(rows, percent):
    prediction = RegressionPrediction(torch.zeros(1, rows), 2.0)
    conformal = bk.calibration.conformal(prediction, -2.0 * (torch.randperm(rows) + 1))
    rank = -(-(rows + 1) * percent // 100)
    if rank <= rows:
        assert conformal.threshold(percent / 100) == rank
    else:
        with pytest.warns(UserWarning, match=f"there are {rows}"):
            assert conformal.interval(prediction, percent / 100)[1].isinf().all()


def test_labels_of_one_row_count_as_one_row_and_skipped_ones_as_none():
    p = torch.linspace(0.05, 0.95, 10)
    probs, y = torch.stack([p, 1 - p], -1), torch.zeros(10, dtype=torch.long)
    repeated = torch.cat([y[:, None].expand(10, 3), torch.full((10, 1), -100)], 1)
    pixels = bk.calibration.conformal(probs[:, None].expand(10, 4, 2), repeated)
    assert pixels.threshold(9 / 11) == bk.calibration.conformal(probs, y).threshold(9 / 11)


@pytest.mark.parametrize("likelihood", [bk.likelihoods.StudentT(1.5), bk.likelihoods.Poisson()])
def test_other_laws_give_finite_intervals_that_survive_a_file(likelihood, tmp_path):
    bnn = bk.lift(nn.Linear(1, 1), likelihood=likelihood)
    samples = bk.Samples(bnn, {n: torch.randn(1, 4, *s.shape) for n, s in bnn.sites.items()})
    prediction, y = samples.predict(torch.randn(39, 1)), torch.randint(9, (39, 1))
    bk.calibration.conformal(prediction, y).save(tmp_path / "c.safetensors")
    low, high = bk.load(tmp_path / "c.safetensors").interval(prediction, 0.8)
    assert ((low - 1e-9 <= y) & (y <= high + 1e-9)).sum() == 32


def test_a_mistake_is_named():
    probs = pd.DataFrame([[0.3, 0.7]] * 10, columns=["no", "yes"])
    conformal = bk.calibration.conformal(probs, ["yes"] * 10)
    assert conformal.sets(probs[:1]).tolist() == [[False, True]]
    with pytest.raises(ValueError, match="in the same order"):
        conformal.sets(probs[["yes", "no"]])
    with pytest.raises(TypeError, match="use sets"):
        conformal.interval(probs)
    with pytest.raises(ValueError, match="between 0 and 1"):
        conformal.sets(probs, 90)
