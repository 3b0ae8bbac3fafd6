import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats
from torch import nn

import bnnkit as bk
from bnnkit import prior_predictive
from bnnkit.plots import prior_predictive as plot

REGRESSION = bk.likelihoods.Gaussian(0.1)


def test_a_linear_model_has_its_known_prior_predictive():
    bnn, x = bk.lift(nn.Linear(2, 1), bk.priors.Gaussian(0.5), REGRESSION), [[3.0, 4.0]]
    values = prior_predictive(bnn, x, draws=2000, seed=0).draws.flatten()
    assert stats.kstest(values / (0.5 * 26**0.5), "norm").pvalue > 1e-4


def test_each_draw_has_its_own_gain():
    prior = bk.priors.Hierarchical(bk.priors.Gaussian(1.0), log_gain_std=0.8)
    bnn = bk.lift(nn.Linear(1, 400, bias=False), prior, REGRESSION)
    spreads = prior_predictive(bnn, [[1.0]], draws=500, seed=0).draws.flatten(1).std(1)
    # 400 weights give a log spread an error of 0.035, which adds 0.1% to the sd.
    assert stats.kstest(spreads.log() / 0.8, "norm").pvalue > 1e-4


def test_norm_layers_take_their_statistics_from_the_rows():
    net = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3, affine=False))
    x = 100 + 10 * torch.randn(200, 2)
    outputs = prior_predictive(bk.lift(net), x, draws=5, seed=0).draws
    torch.testing.assert_close(outputs.std(1), torch.ones(5, 3), atol=1e-3, rtol=0)


def test_a_seed_repeats_it_and_spares_the_random_state():
    bnn, x = bk.lift(nn.Linear(2, 3), likelihood=bk.likelihoods.Gaussian()), torch.randn(4, 2)
    before = torch.get_rng_state()
    first, second = (prior_predictive(bnn, x, draws=3, seed=1) for _ in range(2))
    assert torch.equal(first.std, second.std)
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(ValueError, match="400,000 rows would take"):
        prior_predictive(bnn, x.repeat(10**5, 1), draws=10**6)


def test_the_plot_shows_the_functions_or_the_confidence():
    bnn, x = bk.lift(nn.Linear(1, 1), likelihood=REGRESSION), torch.linspace(-1, 1, 9)[:, None]
    lines = plot(bnn, x, draws=4, seed=0, ax=Figure().subplots()).lines
    expected = prior_predictive(bnn, x, draws=4, seed=0).draws.reshape(4, 9)
    np.testing.assert_allclose([line.get_ydata() for line in lines], expected)
    for std, bar in ((1e-4, 0), (1e6, -1)):
        bnn = bk.lift(nn.Linear(1, 3), bk.priors.Gaussian(std))
        assert plot(bnn, x, seed=0, ax=Figure().subplots()).patches[bar].get_height() > 0.999


def test_a_likelihood_that_does_not_suit_the_net_is_refused():
    with pytest.raises(ValueError, match="one output per class"):
        prior_predictive(bk.lift(nn.Linear(2, 1)), [[3.0, 4.0]])
