import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import nn

import bnnkit as bk
from bnnkit.likelihoods import Bernoulli, Categorical, Gaussian, Heteroscedastic


def log_likelihood(net, likelihood, x, y, **noise):
    bnn = bk.lift(net.double(), likelihood=likelihood)
    weights = bnn.net_weights() | noise
    return (bnn.log_joint(weights, x, y) - bnn.log_prior(weights)).item()


@pytest.fixture
def x():
    return torch.randn(9, 4, dtype=torch.float64)


@pytest.mark.parametrize(
    ("outputs", "ending"),
    [("logits", nn.Identity()), ("probs", nn.Softmax(-1)), ("log_probs", nn.LogSoftmax(-1))],
)
def test_categorical(x, outputs, ending):
    layer, y = nn.Linear(4, 3).double(), np.arange(9) % 3
    expected = special.log_softmax(layer(x).detach(), axis=1)[range(9), y].sum()
    net = nn.Sequential(layer, ending)
    assert log_likelihood(net, Categorical(outputs), x, y) == pytest.approx(expected)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(
    ("outputs", "ending"), [("logits", nn.Identity()), ("probs", nn.Sigmoid())]
)
def test_bernoulli(x, outputs, ending, width):
    layer, y = nn.Linear(4, width).double(), torch.rand(9, width) > 0.5
    expected = stats.bernoulli(special.expit(layer(x).detach().numpy())).logpmf(y.numpy()).sum()
    net = nn.Sequential(layer, ending)
    assert log_likelihood(net, Bernoulli(outputs), x, y) == pytest.approx(expected)


def test_regression_is_in_the_units_of_y(x):
    y = np.random.default_rng(0).normal([5, -300], [0.1, 40], size=(9, 2))
    layer = nn.Linear(4, 2).double()
    expected = stats.norm(y.mean(0) + y.std(0) * layer(x).detach().numpy(), [0.2, 30]).logpdf(y)
    given = log_likelihood(layer, Gaussian([0.2, 30], standardize=y), x, y)
    noise = torch.tensor([0.2, 30], dtype=torch.float64).log()
    inferred = log_likelihood(layer, Gaussian(standardize=y), x, y, log_noise=noise)
    assert given == pytest.approx(expected.sum())
    assert inferred == pytest.approx(expected.sum())


def test_heteroscedastic_takes_means_then_scales(x):
    y = np.random.default_rng(0).normal([5, -300], [0.1, 40], size=(9, 2))
    layer = nn.Linear(4, 4).double()
    mean, raw = np.split(layer(x).detach().numpy(), 2, axis=1)
    law = stats.norm(y.mean(0) + y.std(0) * mean, y.std(0) * np.logaddexp(0, raw))
    found = log_likelihood(layer, Heteroscedastic(standardize=y), x, y)
    assert found == pytest.approx(law.logpdf(y).sum(), rel=1e-4)  # the scale has a floor of 1e-6


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Gaussian(0.0), "std must be positive"),
        (lambda: Gaussian(standardize=True), "takes the training targets"),
        (lambda: Gaussian(standardize=[1.0, 1.0]), "constant"),
        (lambda: Heteroscedastic(standardize=[1.0, np.nan]), "NaN in row 1"),
        (lambda: Categorical("softmax"), "outputs must be one of"),
    ],
)
def test_senseless_options_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
