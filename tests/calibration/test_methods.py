import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from bnnkit import calibration, metrics

METHODS = [calibration.temperature, calibration.vector, calibration.dirichlet]


def log_probs(rows, classes, scale=2.0):
    return (scale * torch.randn(rows, classes, dtype=torch.float64)).log_softmax(1)


def draw_labels(logits):
    return torch.multinomial(logits.softmax(1), 1)[:, 0]


def divergence(truth, probs):
    return float((truth * (truth / probs).log()).sum(1).mean())


@pytest.mark.parametrize("planted", [3.0, 0.4])
def test_temperature_is_recovered(planted):
    z = log_probs(20_000, 5)
    cal = calibration.temperature((planted * z).softmax(1), draw_labels(z))
    information = (z.exp() * z**2).sum() - (z.exp() * z).sum(1).square().sum()  # about log t
    assert abs(math.log(cal.temperature / planted)) < 4 / math.sqrt(information)


@pytest.mark.parametrize(
    ("method", "weight", "free"),
    [
        (calibration.vector, [[0.5, 0, 0], [0, 1.5, 0], [0, 0, 0.8]], 5),
        (calibration.dirichlet, [[0.6, 0.5, 0], [0, 1.2, -0.4], [0.3, 0, 0.5]], 8),
        (calibration.dirichlet, [[0, 1, 0], [0, 0, 1], [1, 0, 0]], 8),
    ],
)
def test_a_planted_map_is_recovered(method, weight, free):
    rows = 5000
    z = log_probs(2 * rows, 3)
    logits = z @ z.new_tensor(weight).T + z.new_tensor([0.5, -0.5, 0])
    cal = method(z[:rows].exp(), draw_labels(logits[:rows]))
    # 2 N KL is about χ² in the free parameters, and this is four of its standard deviations.
    bound = (free + 4 * math.sqrt(2 * free)) / (2 * rows)
    assert divergence(logits[rows:].softmax(1), cal(z[rows:].exp())) < bound


@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # Its successor needs scikit-learn 1.10.
def test_without_penalties_dirichlet_is_logistic_regression():
    z = log_probs(600, 4)
    y = draw_labels(z / 2 + z.roll(1, 1) / 4)
    oracle = LogisticRegression(C=1e12, solver="newton-cg", tol=1e-10).fit(z.numpy(), y.numpy())
    cal = calibration.dirichlet(z.exp(), y, strengths={})
    np.testing.assert_allclose(cal(z.exp()), oracle.predict_proba(z.numpy()), atol=1e-5)


@pytest.mark.parametrize("diagonal", [0.0, 0.2])
def test_the_fit_is_a_stationary_point_of_the_stated_loss(diagonal):
    z = log_probs(400, 4)
    y = draw_labels(z / 2 + z.roll(1, 1) / 4)
    strengths = {"off_diagonal": 0.5, "bias": 0.03, "diagonal": diagonal}
    cal = calibration.dirichlet(z.exp(), y, strengths=strengths)
    weight, bias = cal.weight.clone().requires_grad_(), cal.bias.clone().requires_grad_()
    loss = (
        torch.nn.functional.cross_entropy(z @ weight.T + bias, y)
        + 0.5 * (weight - weight.diag().diag()).square().sum() / (4 * 3)
        + 0.03 * bias.square().sum() / 4
        + diagonal
        * (weight.diag() - calibration.temperature(z.exp(), y).weight[0, 0]).pow(2).mean()
    )
    assert max(g.abs().max() for g in torch.autograd.grad(loss, [weight, bias])) < 1e-5


def test_few_rows_do_not_overfit():
    z, rows = log_probs(5000, 10), 200
    probs, y = (2 * z).softmax(1), draw_labels(z)
    cal = calibration.dirichlet(probs[:rows], y[:rows])
    # Without penalties the 99 free parameters would cost about 99 / (2 N). Allow a fifth.
    assert divergence(z[rows:].exp(), cal(probs[rows:])) < 99 / (2 * rows) / 5


@pytest.mark.parametrize("method", METHODS)
def test_hard_predictions_become_their_accuracy(method):
    predicted = torch.arange(300) % 3
    y = torch.cat([predicted[:240], predicted[240:270] + 1, predicted[270:] + 2]) % 3
    cal = method(torch.eye(3)[predicted], y)
    torch.testing.assert_close(cal(torch.eye(3)), 0.1 + 0.7 * torch.eye(3), atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_uniform_predictions_stay_finite(method):
    probs = torch.full((30, 3), 1 / 3)
    torch.testing.assert_close(method(probs, torch.arange(30) % 3)(probs), probs)


def test_rows_without_an_error_sharpen_only_by_the_rule_of_succession():
    y = torch.arange(98) % 2
    probs = (0.4 + 0.2 * torch.eye(2))[y]
    assert calibration.temperature(probs, y)(probs).max() == pytest.approx(99 / 100)
    assert calibration.temperature(torch.eye(2)[y], y).temperature == 1
    for method in METHODS[1:]:
        assert math.isfinite(metrics.nll(method(probs, y)(probs), 1 - y))


@given(st.integers(2, 40), st.integers(2, 6), st.floats(0.01, 500))
def test_temperature_keeps_the_class_and_never_raises_the_nll(rows, classes, scale):
    probs, y = log_probs(rows, classes, scale).exp(), torch.randint(classes, (rows,))
    after = calibration.temperature(probs, y)(probs)
    assert torch.equal(after.argmax(1), probs.argmax(1))
    assert metrics.nll(after, y) <= metrics.nll(probs, y) + 1e-9


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_missing_class_is_named_and_a_single_row_of_it_is_enough(method):
    probs, y = log_probs(40, 3).exp(), torch.arange(40) % 2
    with pytest.raises(ValueError, match="No calibration row is of class 2"):
        method(probs, y)
    y[0] = 2
    assert method(probs, y)(probs).min() > 0


def test_fitting_is_repeatable_and_draws_no_random_numbers():
    z = log_probs(60, 3)
    y, state = draw_labels(z), torch.get_rng_state()
    with torch.no_grad():
        first = calibration.dirichlet(z.exp(), y)
    assert torch.equal(first.weight, calibration.dirichlet(z.exp(), y).weight)
    assert torch.equal(state, torch.get_rng_state())


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="Apply softmax"):
        calibration.temperature(torch.randn(4, 3), [0, 1, 2, 0])
    with pytest.raises(ValueError, match="one row"):
        calibration.temperature([[0.5, 0.5]], [0])
    with pytest.raises(ValueError, match="up to 200 classes"):
        calibration.dirichlet(torch.eye(201), torch.arange(201))
    with pytest.raises(ValueError, match="got 'off_diagonal'"):
        calibration.vector(torch.eye(2), [0, 1], strengths={"off_diagonal": 1})
    with pytest.raises(ValueError, match="zero or positive"):
        calibration.vector(torch.eye(2), [0, 1], strengths={"bias": -1})


@pytest.mark.parametrize("method", METHODS)
def test_labels_with_the_index_in_another_order_are_warned_of(method):
    probs, y = pd.DataFrame([[0.9, 0.1], [0.2, 0.8]] * 3), pd.Series([0, 1] * 3)
    with pytest.warns(UserWarning, match="another order") as caught:
        method(probs, y[::-1])
    assert caught[0].filename == __file__
