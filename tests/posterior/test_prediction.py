import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy, norm

from bnnkit.posterior.prediction import ClassPrediction, Prediction, RegressionPrediction


def from_logits(logits, **options):
    return ClassPrediction(logits, lambda piece: piece.log_softmax(-1), **options)


@pytest.mark.parametrize("shape", [(1, 5, 3), (7, 4, 2, 3), (60, 1000, 10)])  # the last in pieces
def test_probabilities_are_averaged_and_the_entropy_is_split(shape):
    logits = 3 * torch.randn(shape, dtype=torch.float64)
    each = logits.softmax(-1).numpy()
    total, aleatoric = entropy(each.mean(0), axis=-1), entropy(each, axis=-1).mean(0)
    prediction = from_logits(logits)
    assert isinstance(prediction, Prediction)
    assert prediction.probs.dtype == prediction.epistemic.dtype == torch.float64
    np.testing.assert_allclose(prediction.probs, each.mean(0))
    np.testing.assert_allclose(prediction.entropy, total)
    np.testing.assert_allclose(prediction.aleatoric, aleatoric)
    np.testing.assert_allclose(prediction.epistemic, total - aleatoric, atol=1e-12)


@given(st.integers(1, 9), st.floats(1e-3, 1e4))
def test_epistemic_entropy_lies_between_zero_and_log_draws(draws, scale):
    epistemic = from_logits(scale * torch.randn(draws, 20, 4)).epistemic
    assert epistemic.min() >= 0
    assert epistemic.max() <= math.log(draws) + 1e-6


def test_tiny_and_zero_probabilities_are_kept():
    prediction = from_logits(torch.tensor([[[0.0, -500.0, -math.inf]]]).repeat(3, 1, 1))
    assert prediction.log_probs.tolist() == [[0, -500, -math.inf]]
    assert prediction.entropy.item() == prediction.aleatoric.item() == 0


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_draws_are_refused(value):
    draws = torch.zeros(3, 4, 2)
    draws[2, 1] = value
    with pytest.raises(ValueError, match="row 1 in draw 2"):
        from_logits(draws)
    with pytest.raises(ValueError, match="row 1 in draw 2"):
        RegressionPrediction(draws, 1.0)
    with pytest.raises(ValueError, match=r"noise.*row 1 in draw 2"):
        RegressionPrediction(torch.zeros(3, 4, 2), draws + 1)


def test_class_frame_has_the_users_labels_and_index():
    logits = torch.tensor([[[0.0, 2.0], [2.0, 0.0]]])
    prediction = from_logits(logits, classes=("cat", "dog"), index=pd.Index([7, 3]))
    frame = prediction.to_frame()
    assert prediction.labels.tolist() == ["dog", "cat"]
    assert frame["label"].to_dict() == {7: "dog", 3: "cat"}
    assert frame.loc[7, "p(dog)"] == pytest.approx(1 / (1 + math.exp(-2)))
    frame.loc[7, "p(dog)"] = 0
    assert prediction.probs[0, 1] > 0
    assert "rows=2, classes=2, draws=1" in repr(copy.deepcopy(prediction))


def test_several_outputs_add_a_level_to_the_index():
    draws = torch.arange(4.0).reshape(1, 2, 2)
    index = pd.Index(["a", "b"], name="site")
    frame = RegressionPrediction(draws, 1.0, columns=("u", "v"), index=index).to_frame(level=0.95)
    assert frame.index.names == ["site", "output"]
    assert frame.loc["b", "u"].tolist() == pytest.approx([2, 1, 0.04, 3.96], abs=1e-4)
    sequences = from_logits(torch.randn(2, 3, 4, 5))
    assert sequences.to_frame().loc[(2, 1), "p(4)"] == sequences.probs[2, 1, 4]


def test_an_average_has_no_entropy_split():
    prediction = from_logits(torch.randn(1, 2, 3), split=False)
    assert "epistemic" not in prediction.to_frame()
    for name in ("aleatoric", "epistemic"):
        with pytest.raises(ValueError, match="separate draws"):
            getattr(prediction, name)


def test_the_other_tasks_attributes_are_explained():
    with pytest.raises(AttributeError, match="classification prediction, which has probs"):
        from_logits(torch.randn(2, 2, 2)).interval()
    with pytest.raises(AttributeError, match="regression prediction, which has mean"):
        _ = RegressionPrediction(torch.randn(2, 2, 1), 1.0).probs


def test_moments_include_the_noise():
    draws, noise = torch.randn(300, 1000, 1), torch.rand(300, 1, 1) + 0.1  # more than one piece
    prediction = RegressionPrediction(draws, noise)
    torch.testing.assert_close(prediction.mean, draws.mean(0))
    variance = draws.var(0, correction=0) + noise.square().mean()
    torch.testing.assert_close(prediction.std, variance.sqrt())


@given(st.integers(1, 30), st.floats(1e-3, 1e3), st.floats(0.01, 0.9999))
def test_intervals_are_exact_quantiles_of_the_mixture(draws, spread, level):
    means = spread * torch.randn(draws, 6, dtype=torch.float64)
    noise = torch.randn_like(means).exp()
    low, high = RegressionPrediction(means, noise).interval(level)
    np.testing.assert_allclose(norm.cdf(low, means, noise).mean(0), (1 - level) / 2, rtol=1e-7)
    np.testing.assert_allclose(norm.sf(high, means, noise).mean(0), (1 - level) / 2, rtol=1e-7)


def test_interval_without_noise_spans_the_draws():
    prediction = RegressionPrediction(torch.arange(101.0)[:, None], 50.0)
    assert [end.item() for end in prediction.interval(0.9, noise=False)] == pytest.approx([5, 95])
    with pytest.raises(ValueError, match=r"0\.9 for 90%"):
        prediction.interval(90)
