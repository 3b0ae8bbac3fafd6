import math

import numpy as np
import pandas as pd
import pytest
import torch

from bnnkit import metrics
from bnnkit.evaluation import evaluate
from bnnkit.posterior.prediction import ClassPrediction, RegressionPrediction


def from_logits(logits, **options):
    return ClassPrediction(logits, lambda piece: piece.log_softmax(-1), **options)


def test_class_scores_use_the_averaged_probabilities_and_the_users_labels():
    logits, y = torch.randn(5, 40, 3, dtype=torch.float64), torch.randint(3, (40,))
    prediction = from_logits(logits, classes=("c", "a", "b"))
    scores = evaluate(prediction, np.array(["c", "a", "b"])[y.numpy()])
    assert list(scores) == ["accuracy", "nll", "brier", "ece", "classwise_ece"]
    for name, value in scores.items():
        assert type(value) is float
        assert value == pytest.approx(getattr(metrics, name)(logits.softmax(-1).mean(0), y))
    assert evaluate(prediction, y, ood=from_logits(torch.zeros(1, 4, 3)))["ood_auroc"] == 1


def test_nll_is_exact_where_the_probability_underflows():
    assert evaluate(from_logits(torch.tensor([[[0.0, -900.0]]])), [1])["nll"] == 900


def test_a_true_predictive_gets_the_theoretical_scores():
    rows, sd = 20_000, 3.0
    prediction = RegressionPrediction(torch.zeros(2, rows, 1), sd)
    y = sd * torch.randn(rows)
    scores = evaluate(prediction, y)
    assert scores == evaluate(prediction, y[:, None].double().numpy())
    expected = {  # the mean of each score, and its standard deviation for one row
        "rmse": (sd, sd / math.sqrt(2)),
        "nll": (math.log(2 * math.pi * math.e * sd**2) / 2, 1 / math.sqrt(2)),
        "coverage": (0.9, 0.3),
        "crps": (sd / math.sqrt(math.pi), 0.41 * sd),
    }
    assert list(scores) == list(expected)
    for name, (mean, spread) in expected.items():
        assert abs(scores[name] - mean) < 4 * spread / math.sqrt(rows), name


def test_regression_matches_columns_by_name_and_ranks_ood_by_spread():
    draws = torch.tensor([[[1.0, 10.0], [2.0, 20.0]]])
    prediction = RegressionPrediction(draws, 1.0, columns=("u", "v"))
    y = pd.DataFrame({"v": [10, 20], "u": [1, 2]})
    scores = evaluate(prediction, y, ood=RegressionPrediction(draws, 2.0))
    assert (scores["rmse"], scores["ood_auroc"]) == (0, 1)


def test_a_reordered_index_is_pointed_out():
    prediction = from_logits(torch.randn(1, 3, 2), index=pd.Index([5, 6, 7]))
    y = pd.Series([0, 1, 1], index=[5, 6, 7])
    assert evaluate(prediction, y) == evaluate(prediction, y.reset_index(drop=True))
    with pytest.warns(UserWarning, match="another order"):
        evaluate(prediction, y[::-1])


def test_wrong_arguments_are_refused():
    classes, values = from_logits(torch.randn(1, 3, 2)), RegressionPrediction(torch.ones(1, 3), 1)
    with pytest.raises(TypeError, match=r"bk\.metrics scores plain arrays"):
        evaluate(classes.probs, [0, 1, 0])
    with pytest.raises(TypeError, match="ood must be a Prediction"):
        evaluate(classes, [0, 1, 0], ood=torch.randn(3, 2))
    with pytest.raises(ValueError, match="same posterior"):
        evaluate(classes, [0, 1, 0], ood=values)
    with pytest.raises(TypeError, match="regression prediction"):
        metrics.ece(values, [0, 1, 0])
