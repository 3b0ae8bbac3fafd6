import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bnnkit as bk
from tests.architectures import example
from tests.baselines.problems import accuracy, line, linear_model, mlp, spirals


@pytest.mark.parametrize("prior_weight", [None, 0.0, 4.0])
def test_linear_model_reaches_the_ridge_solution(prior_weight):
    x, y = line()
    bnn = linear_model(prior_std=0.1, std=0.5)
    fit = bk.train(bnn, (x, y), prior_weight=prior_weight, epochs=400, lr=0.1)
    ridge = (1 if prior_weight is None else prior_weight) * 0.5**2 / 0.1**2
    exact = torch.linalg.solve(x.T @ x + ridge * torch.eye(3), x.T @ y)
    assert torch.allclose(fit.weights["weight"].flatten(), exact, atol=1e-4)


def test_minibatches_of_a_loader_are_scaled_to_the_whole_data():
    x, y = line(100)
    loader = DataLoader(TensorDataset(x, y[:, None]), batch_size=10)
    fit = bk.train(linear_model(0.1, std=1.0), loader, epochs=60, optimizer="sgd", lr=0.01)
    exact = torch.linalg.solve(x.T @ x + 100 * torch.eye(3), x.T @ y)
    # Unscaled batches would give a fifth of these weights, which are about 1.
    assert torch.allclose(fit.weights["weight"].flatten(), exact, atol=0.02)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_steps_equal_those_of_torch(optimizer):
    net, (x, y) = mlp().double(), spirals(30)
    options = {"prior_weight": 0, "anneal": False, "init": "net", "lr": 0.03, "epochs": 20}
    fit = bk.train(bk.lift(net), (x, y), optimizer=optimizer, **options)
    theirs = torch.optim.SGD(net.parameters(), 0.03, momentum=0.9)
    if optimizer == "adam":
        theirs = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(20):
        theirs.zero_grad()
        nn.functional.cross_entropy(net(x.double()), y).backward()
        theirs.step()
    torch.testing.assert_close(fit.net().state_dict(), net.state_dict())


def test_defaults_fit_where_the_exact_mode_underfits():
    bnn, data, test = bk.lift(mlp()), spirals(60), spirals(600)
    default, exact = (bk.train(bnn, data, prior_weight=w, epochs=600, seed=0) for w in (None, 1))
    assert accuracy(default, *test) > 0.9 > accuracy(exact, *test)
    assert "weighted by 0.1" in repr(default)
    assert "by MAP" in repr(exact)


@pytest.mark.parametrize(
    ("prior", "weight"),
    [
        (bk.priors.StudentT(gain=2.0), 0.1),
        (bk.priors.Gaussian(std=1.0), 1.0),
        (bk.priors.StudentT(df=1, scale=0.1), 1.0),
        (bk.priors.Gaussian(center="net"), 1.0),
        ({"4.*": bk.priors.Gaussian(), "*": None}, 1.0),
    ],
)
def test_only_the_automatic_scale_is_tempered(prior, weight):
    fit = bk.train(bk.lift(mlp(), prior), spirals(9), epochs=1, compile=False)
    assert fit.settings["prior_weight"] == weight


def test_noise_is_at_the_mode_of_the_joint_for_each_column():
    x = torch.randn(40, 3, dtype=torch.float64)
    y = x[:, :2] + torch.randn(40, 2) * torch.tensor([0.1, 2.0])
    bnn = bk.lift(nn.Linear(3, 2).double(), likelihood=bk.likelihoods.Gaussian())
    fit = bk.train(bnn, (x, y), epochs=5)
    weights = {name: w[0, 0].clone().requires_grad_() for name, w in fit.weights.items()}
    (slope,) = torch.autograd.grad(fit.bnn.log_joint(weights, x, y), weights["log_noise"])
    assert slope.abs().max() < 1e-8


@pytest.mark.parametrize(("scale", "standardize"), [(30.0, False), (1e5, True), (1e-5, True)])
def test_noise_is_learned_in_the_units_of_y(scale, standardize):
    x, y = line(500)
    y = scale * (y + 3)
    likelihood = bk.likelihoods.Gaussian(standardize=y if standardize else None)
    fit = bk.train(bk.lift(mlp(3, 1, 16), likelihood=likelihood), (x, y), epochs=100)
    # The sd of 500 residuals errs by 3%, and the net's overfitting takes off about as much again.
    assert fit.weights["log_noise"].exp().item() == pytest.approx(0.5 * scale, rel=0.2)


@pytest.mark.parametrize("method", [bk.train, bk.swag])
def test_targets_out_of_reach_are_named(method):
    x, y = line()
    with pytest.warns(UserWarning, match="standardize=y_train"):
        method(linear_model(), (x, 1e5 * y), epochs=10, compile=False)


def test_members_have_their_own_starts_and_orders():
    bnn, data = bk.lift(mlp()), spirals(30)
    options = {"members": 2, "epochs": 1, "compile": False}
    first, second = bk.train(bnn, data, **options).weights["2.weight"].flatten(1)
    assert torch.corrcoef(torch.stack([first, second]))[0, 1].abs() < 4 / len(first) ** 0.5
    first, second = bk.train(bnn, data, init="net", batch_size=5, **options).weights["2.weight"]
    assert not torch.allclose(first, second)
    with pytest.warns(UserWarning, match="same weights"):
        bk.train(bnn, data, init="net", **options)


def test_an_ensemble_averages_the_probabilities_of_its_plain_nets():
    net, x, y = example("normalised")
    fit = bk.train(bk.lift(net), (x, y), members=3, epochs=5)
    probs = torch.stack([fit.net(member)(x).softmax(-1) for member in range(3)]).mean(0)
    assert torch.allclose(fit.predict(x).probs.float(), probs, atol=1e-6)


@pytest.mark.parametrize("compile", ["auto", False])
def test_dropout_is_on_while_training(compile):
    # Dropping inputs at p = 1/2 adds diag(X'X) to the normal equations, which halves the weights.
    x, y = line(100)
    net = nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 1, bias=False)).double()
    bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian(std=1.0))
    fit = bk.train(bnn, (x, y), prior_weight=0, epochs=300, lr=0.03, compile=compile)
    exact = torch.linalg.solve(x.T @ x + (x.T @ x).diag().diag(), x.T @ y)
    assert torch.allclose(fit.weights["1.weight"].flatten(), exact, atol=0.08)


def test_weights_that_no_data_pulls_on_end_at_zero_and_not_denormal():
    x, y = line()
    x[:, 0] = 0
    fit = bk.train(linear_model(0.1, std=1.0), (x, y), epochs=400, optimizer="sgd", momentum=0.5)
    assert fit.weights["weight"].flatten()[0] == 0


@pytest.mark.parametrize("method", [bk.train, bk.swag])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_huge_rate_is_reported(method, optimizer):
    with pytest.raises(bk.DivergenceError, match=r"Chain 0 diverged at step \d+"):
        method(bk.lift(mlp()), spirals(30), lr=1e6, optimizer=optimizer, epochs=60, compile=False)


@pytest.mark.parametrize(
    "option",
    [
        {"members": 0},
        {"epochs": 2.5},
        {"lr": 0},
        {"momentum": 1},
        {"prior_weight": -1},
        {"optimizer": "lbfgs"},
        {"anneal": "cosine"},
        {"init": "zero"},
    ],
)
def test_bad_options_are_named(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        bk.train(bk.lift(mlp()), spirals(9), **option)
