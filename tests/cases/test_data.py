"""Each form of data, through every method and on to the scores, gives the clean form's result."""

import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import bnnkit as bk
from tests.architectures import with_dropout
from tests.cases.methods import LAPLACES, METHODS, STEPPERS, assert_same, each, only, predicted

X = torch.rand(12, 4, generator=torch.Generator().manual_seed(0)).round()
Y = torch.arange(12) % 3
TEXT = np.array(["ant", "bee", "cat"])[Y]
FRAME = pd.DataFrame(X.numpy(), columns=list("abcd"), index=range(100, 112))
SHUFFLED = FRAME[list("dcab")]
DUMMIES = pd.get_dummies(pd.Series(TEXT, FRAME.index))
PAIRS = list(zip(X, Y, strict=True))


class Form(NamedTuple):
    data: Any
    x: Any = X  # to predict on
    y: Any = Y  # to score against
    classes: Any = None


def pair(x, y, classes=None):
    return Form((x, y), x, y, classes)


ANIMALS = ("ant", "bee", "cat")
FORMS = {
    "float64 arrays": pair(X.double().numpy(), Y.numpy().astype("int32")),
    "integer features": pair(X.to(torch.uint8), Y.float()),
    "boolean features": pair(X.bool().numpy(), Y.unsqueeze(1)),
    "lists": pair(X.tolist(), Y.tolist()),
    "reversed views": pair(X.flip(0).numpy()[::-1], Y.flip(0).numpy()[::-1]),
    "one-hot labels": pair(X, nn.functional.one_hot(Y)),
    "dummies": Form((FRAME, DUMMIES), FRAME, DUMMIES[["cat", "ant", "bee"]], ANIMALS),
    "labels 1 to 3": pair(X, Y + 1, (1, 2, 3)),
    "text labels": Form(
        (FRAME.astype({"a": "Int64", "b": int, "c": bool}), pd.Series(TEXT, FRAME.index)),
        SHUFFLED,
        TEXT,
        ANIMALS,
    ),
    "categories": pair(FRAME, pd.Categorical.from_codes(Y, [30, 10, 20]), (30, 10, 20)),
    "a list of pairs": Form(list(zip(X.tolist(), Y.tolist(), strict=True))),
    "a tensor dataset": Form(TensorDataset(X, Y)),
    "a subset": Form(Subset(list(zip(X, TEXT.tolist(), strict=True)), range(12)), X, TEXT, ANIMALS),
    "a shuffling loader": Form(DataLoader(PAIRS, 5, shuffle=True, drop_last=True)),
    "a loader of some rows": Form(DataLoader(PAIRS * 2, 5, sampler=SubsetRandomSampler(range(12)))),
    "a loader of dicts": Form(
        DataLoader([{"image": x.tolist(), "label": int(y)} for x, y in PAIRS], 4), {"image": X}
    ),
}


def fitted(fit, data, likelihood=None, outputs=3):
    torch.manual_seed(0)
    bnn = bk.lift(with_dropout(outputs), likelihood=likelihood or bk.likelihoods.Categorical())
    return fit(bnn, data, batch_size=5)


@cache
def clean(fit):
    posterior = fitted(fit, (X, Y))
    return posterior, bk.evaluate(predicted(posterior, X), Y), bk.diagnose(posterior, (X, Y))


# One method for each way of reading data.
@each(only("sgmcmc", "mean field", "rank 1 mixture", "Kronecker Laplace", "swag", "own dropout"))
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_predictions_scores_and_report(name, fit):
    assert_as_clean(FORMS[name], fit)


@each(only("low rank", "rank 1", "full Laplace", "last-layer Laplace", "collector", "dropout"))
@pytest.mark.parametrize("name", ["text labels", "a loader of dicts"])
def test_the_other_methods_read_tables_and_loaders_alike(name, fit):
    assert_as_clean(FORMS[name], fit)


def untimed(report):
    return re.sub(r"takes about [^.]*", "", str(report))


def assert_as_clean(form, fit):
    expected, scores, expected_report = clean(fit)
    posterior = fitted(fit, form.data)
    assert_same(expected, posterior, X, form.x)
    prediction = predicted(posterior, form.x)
    assert prediction.classes == form.classes
    assert bk.evaluate(prediction, form.y) == scores
    held_out = (form.x, form.y) if isinstance(form.data, tuple) else form.data
    report = bk.diagnose(posterior, held_out)
    assert untimed(report) == untimed(expected_report)
    assert report.metrics == expected_report.metrics
    pd.testing.assert_frame_equal(report.summary, expected_report.summary)


@pytest.mark.parametrize("method", ["temperature", "dirichlet"])
@pytest.mark.parametrize("name", ["dummies", "labels 1 to 3"])
def test_every_form_of_labels_gives_the_same_calibration(name, method):
    form, fit = FORMS[name], STEPPERS["train"]
    calibrate = getattr(bk.calibration, method)
    prediction, plain = predicted(fitted(fit, form.data), form.x), predicted(clean(fit)[0], X)
    calibrated = calibrate(prediction, form.y)(prediction)
    assert torch.equal(calibrated.probs, calibrate(plain, Y)(plain).probs)
    assert calibrated.classes == form.classes


@each(METHODS)
@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        (bk.likelihoods.Gaussian(), 1),
        (bk.likelihoods.Heteroscedastic(), 2),
        (bk.likelihoods.Bernoulli(), 1),
    ],
    ids=["Gaussian", "heteroscedastic", "Bernoulli"],
)
def test_targets_as_a_vector_or_a_column_are_never_broadcast(likelihood, outputs, fit):
    y = Y.remainder(2)
    vector, column = (fitted(fit, (X, t), likelihood, outputs) for t in (y.float(), y[:, None]))
    assert_same(vector, column, X)
    assert bk.evaluate(predicted(vector, X), y[:, None]) == bk.evaluate(predicted(column, X), y)


@each(METHODS)
def test_a_single_row_is_predicted_scored_and_diagnosed(fit):
    posterior = fitted(fit, (FRAME, TEXT))
    row, label = SHUFFLED.iloc[[7]], TEXT[7]
    prediction = predicted(posterior, row)
    if "dropout" not in posterior.method:  # whose masks follow the shape of the batch
        torch.testing.assert_close(prediction.probs, predicted(posterior, X).probs[7:8])
    assert list(prediction.to_frame().index) == [107]
    assert bk.evaluate(prediction, label)["nll"] == pytest.approx(-prediction.log_probs[0, 1])
    assert bk.diagnose(posterior, (row, [label])).metrics["accuracy"] in (0, 1)
    with pytest.raises(ValueError, match=r"for one row x.reshape\(1, -1\)"):
        posterior.predict(FRAME.iloc[7])


@each(METHODS)
@pytest.mark.filterwarnings("ignore:Each batch holds all 1 rows")
@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [(bk.likelihoods.Categorical(), 3), (bk.likelihoods.Gaussian(), 1)],
    ids=["classes", "values"],
)
def test_a_single_row_is_fitted(likelihood, outputs, fit):
    posterior = fitted(fit, (X[1:2], Y[1:2]), likelihood, outputs)
    assert posterior.settings.get("rows", 1) == 1
    assert np.isfinite(list(bk.evaluate(predicted(posterior, X), Y).values())).all()


@each(LAPLACES)
def test_laplace_ignores_how_the_rows_are_batched(fit):
    bnn = bk.lift(with_dropout())
    whole, single = (fit(bnn, data) for data in ((X, Y), DataLoader(PAIRS)))
    torch.testing.assert_close(
        single.output_moments(X), whole.output_moments(X), rtol=1e-3, atol=1e-5
    )
