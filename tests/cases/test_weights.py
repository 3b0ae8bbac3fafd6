"""A weight on each target: row weights, class weights, the label -100 and missing targets."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import bnnkit as bk
from bnnkit.likelihoods import Bernoulli, Categorical, Gaussian, Heteroscedastic, Poisson
from tests.cases.methods import LAPLACES, STEPPERS, each, only, predicted
from tests.oracles import assert_gaussian, coefficients, linear_regression

ROWS = 12
COUNTS = torch.tensor([2, 0, 1, 3, 1, 0, 1, 2, 1, 1, 0, 1])


def problem(kind):
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    x = torch.randn(ROWS, 3).double()
    likelihood, y = {
        "classes": (Categorical(), (x[:, 0] > 0).long()),
        "labels": (Bernoulli(), x[:, :2] > 0),
        "values": (Gaussian(), x[:, :2] + 0.1 * x[:, 1:] ** 2),
        "scales": (Heteroscedastic(), x[:, 0]),
        "counts": (Poisson(), x[:, :2].exp().round()),
    }[kind]
    return bk.lift(net, likelihood=likelihood), x, y


def repeated(*tensors):
    return tuple(tensor.repeat_interleave(COUNTS, 0) for tensor in tensors)


@pytest.mark.filterwarnings("ignore:Each batch holds all")
@each(STEPPERS | LAPLACES)
@pytest.mark.parametrize("kind", ["classes", "values"])
def test_a_weight_counts_as_that_many_rows(fit, kind):
    """The weights add up to 13, and a 13th row of weight 0 gives both runs the same steps."""
    bnn, x, y = problem(kind)
    weighted = (torch.cat([x, x[:1]]), torch.cat([y, y[:1]]), torch.cat([COUNTS, COUNTS[1:2]]))
    first, second = (fit(bnn, data, batch_size=None) for data in (weighted, repeated(x, y)))

    def outcome(posterior):
        if fit in STEPPERS.values():
            return predicted(posterior, x).draws
        # Laplace draws in an eigenbasis, which is arbitrary where eigenvalues are equal.
        return posterior.output_moments(x), bk.evaluate(predicted(posterior, x), y)["nll"]

    torch.testing.assert_close(outcome(first), outcome(second), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["classes", "labels", "values", "scales", "counts"])
def test_laplace_and_its_scores_count_weights_as_rows(kind):
    bnn, x, y = problem(kind)
    fit = LAPLACES["Kronecker Laplace"]
    first, second = (
        fit(bnn, d, tune="validation", validation=d) for d in ((x, y, COUNTS), repeated(x, y))
    )
    assert first.log_evidence == pytest.approx(second.log_evidence)
    found = bk.diagnose(first, (x, y, COUNTS)).metrics
    assert found == bk.evaluate(first.predict(x, seed=0), y, weights=COUNTS)
    expected = bk.diagnose(second, repeated(x, y)).metrics
    assert found == pytest.approx(
        expected, rel=0.02 if kind == "counts" else 1e-6
    )  # a sampled CRPS


def test_minibatches_with_weights_and_no_complete_row_give_the_exact_posterior():
    bnn, (x, y), _, _ = linear_regression()
    weights, known = 3 * torch.rand(64).double(), torch.arange(64)[:, None] % 2 == torch.arange(2)
    design, means, covariances = torch.cat([x, torch.ones(64, 1)], 1), [], []
    for column in range(2):
        scaled = design.T * weights * known[:, column] / 0.8**2
        covariances.append(torch.linalg.inv(scaled @ design + torch.eye(3) / 0.3**2))
        means.append(covariances[-1] @ scaled @ y[:, column])
    bnn = bk.lift(bnn.net.float(), bk.priors.Gaussian(0.3), Gaussian(0.8, missing="skip"))
    data, schedule = (x, y.where(known, torch.nan), weights), bk.schedules.Constant(3000, draws=500)
    samples = bk.sgmcmc(bnn, data, schedule=schedule, batch_size=32, seed=0, progress=False)
    assert_gaussian(
        coefficients(samples.weights), torch.cat(means), torch.block_diag(*covariances), 0.4
    )


@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([(), (5,), (2, 3)]))
def test_log_joint_is_torchs_cross_entropy_and_pyro_agrees(seed, has_weights, positions):
    torch.manual_seed(seed)
    net = [nn.Linear(2, 4), nn.Conv1d(2, 4, 1), nn.Conv2d(2, 4, 1)][len(positions)].double()
    x, y = torch.randn(6, 2, *positions).double(), torch.randint(4, (6, *positions))
    y[torch.rand(y.shape) < 0.4] = -100
    by_class = torch.rand(4).double() if has_weights else None
    bnn = bk.lift(net, likelihood=Categorical(class_dim=1, class_weight=by_class))
    weights = bnn.net_weights()
    loss = functional.cross_entropy(net(x), y, by_class, reduction="sum")
    expected = bnn.log_prior(weights) - 5 * loss.detach()
    torch.testing.assert_close(bnn.log_joint(weights, x, y, num_data=30), expected)
    trace = pyro.poutine.trace(pyro.condition(bnn, weights)).get_trace(x, y, num_data=30)
    torch.testing.assert_close(trace.log_prob_sum(), expected)


@each(only("train", "full Laplace"))
def test_all_forms_of_one_weighting_give_one_result(fit):
    bnn, x, y = problem("classes")
    known, texts = COUNTS > 0, np.array(["no", "yes"], dtype=object)[y]
    weights = known * (1.0 + y)
    expected = predicted(fit(bnn, (x, y, weights)), x)
    by_label = Categorical(class_weight={"yes": 2}, missing="skip")
    for likelihood, data in [
        (Categorical(class_weight=[1, 2]), (x, y.where(known, -100))),
        (Categorical(class_weight=[1, 2]), (x, (y + 1).where(known, -100).tolist())),
        (by_label, (x, np.where(known, texts, None).tolist())),
        (by_label, (x, pd.Series(np.where(known, texts, np.nan), dtype="category"))),
        (Categorical(), TensorDataset(x, y, weights)),
        (Categorical(), list(zip(x, y, weights, strict=True))),
        (Categorical(), DataLoader(list(zip(x, y, weights, strict=True)), ROWS)),
    ]:
        posterior = fit(bk.lift(bnn.net, likelihood=likelihood), data)
        torch.testing.assert_close(predicted(posterior, x).draws, expected.draws)
        if isinstance(data, tuple):
            scores = bk.evaluate(predicted(posterior, x), data[1])
            assert scores == pytest.approx(bk.evaluate(expected, y, weights=weights))


def test_scores_per_label():
    bnn, x, y = problem("labels")
    frame = pd.DataFrame(y.double().numpy(), columns=["cat", "dog"])
    frame.loc[3, "dog"] = np.nan
    posterior = STEPPERS["train"](
        bk.lift(bnn.net, likelihood=Bernoulli(missing="skip")), (x, frame)
    )
    prediction, rows = posterior.predict(x), torch.arange(ROWS) != 3
    scores = bk.evaluate(prediction, frame, per_label=True)
    assert scores["nll[dog]"] == pytest.approx(
        bk.metrics.nll(prediction.probs[rows, 1], y[rows, 1])
    )
    assert scores["nll"] == pytest.approx((12 * scores["nll[cat]"] + 11 * scores["nll[dog]"]) / 23)
    bk.diagnose(posterior, (x, frame))._repr_html_()


X, Y = torch.randn(4, 3), torch.tensor([0, 1, 1, 0])


@pytest.mark.parametrize(
    ("likelihood", "data", "message"),
    [
        (Categorical(), (X, Y, [1, 1, -2, 1]), "negative, but row 2"),
        (Categorical(), (X, Y, [1, np.nan, 1, 1]), "weights has NaN in row 1"),
        (Categorical(), (X, Y, [1, 1, 1]), r"shape \(3,\), but the targets have shape \(4,\)"),
        (Categorical(), (X, Y, [0, 0, 0, 0]), "All targets are masked"),
        (Categorical(), (X, Y * 0 - 100), "All targets are masked"),
        (Categorical(), (X, Y / Y), 'NaN in row 0.*missing="skip"'),
        (Categorical(), TensorDataset(X, Y, torch.arange(4)), "float weight"),
        (Categorical(class_weight=[1, 2, 3]), (X, Y), "3 entries, but the net has 2 classes"),
        (Categorical(class_weight={"a": 2}), (X, Y), "names 'a', but the classes are 0, 1"),
        (Gaussian(missing="skip"), (X, X[:, :2] * torch.nan), "All targets are masked"),
        (Gaussian(missing="skip"), (X, X[:, :2] / 0), "inf in row 0"),
        (Gaussian(), (X, X[:, :2].abs().neg().log()), 'NaN in row 0.*missing="skip"'),
    ],
)
def test_refusals(likelihood, data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bk.sgmcmc(bk.lift(nn.Linear(3, 2), likelihood=likelihood), data)


def test_weights_in_another_order_than_x_are_refused():
    x, weights = pd.DataFrame(X.numpy()), pd.Series([1.0, 2, 3, 4]).iloc[::-1]
    bnn = bk.lift(nn.Linear(3, 2))
    with pytest.raises(ValueError, match=r"weights\.loc\[x\.index\]"):
        bk.train(bnn, (x, Y, weights))
    prediction = bk.train(bnn, (x, Y), epochs=1, progress=False).predict(x)
    with pytest.raises(ValueError, match=r"weights\.loc\[x\.index\]"):
        bk.evaluate(prediction, Y, weights=weights)


@pytest.mark.parametrize("channels", [2, 4])
def test_one_mask_for_all_channels(channels):
    bnn = bk.lift(nn.Conv2d(1, channels, 1), likelihood=Gaussian(1.0))
    x, y, mask = torch.randn(3, 1, 4, 4), torch.randn(3, channels, 4, 4), torch.rand(3, 1, 4, 4)
    prediction = bk.train(bnn, (x, y, mask), epochs=1, progress=False).predict(x)
    squares = float((mask * (prediction.mean - y).square()).sum() / (channels * mask.sum()))
    assert bk.evaluate(prediction, y, weights=mask)["rmse"] == pytest.approx(squares**0.5, rel=1e-5)
