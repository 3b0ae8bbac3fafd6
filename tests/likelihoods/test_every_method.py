"""Each likelihood of counts or heavy tails, through all that takes a likelihood."""

import math
from functools import partial

import pytest
import torch
from torch import distributions, nn

import bnnkit as bk
from tests.cases.methods import METHODS, STEPPERS, assert_same


def gamma(outputs):
    return distributions.Gamma(2.0, 2 / outputs.exp())


LIKELIHOODS = [
    bk.likelihoods.Poisson(),
    bk.likelihoods.NegativeBinomial(dispersion_prior=bk.likelihoods.ScalePrior(0.5, 1.0)),
    bk.likelihoods.StudentT(3.0, standardize=[0.0, 5.0], missing="skip"),
    bk.likelihoods.Custom(gamma),
]
each_likelihood = pytest.mark.parametrize("likelihood", LIKELIHOODS, ids=repr)


def problem():
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(0.1), nn.Linear(4, 2))
    x = torch.randn(30, 3)
    return net, x, 1 + torch.poisson(x[:, :2].exp())


@each_likelihood
def test_every_method_predicts_scores_and_saves(likelihood, tmp_path):
    net, x, y = problem()
    bnn = bk.lift(net, likelihood=likelihood)
    for name, fit in METHODS.items():
        posterior = fit(bnn, (x, y))
        prediction = posterior.predict(x[:4], draws=4, seed=0)
        low, high = prediction.interval()
        assert (low <= high).all(), name
        assert prediction.mean.shape == (4, 2), name
        assert all(map(math.isfinite, bk.evaluate(prediction, y[:4]).values())), name
        posterior.save(tmp_path / "fit")
        loaded = bk.load(tmp_path / "fit", net if likelihood.options() is not None else bnn)
        assert loaded.bnn.likelihood == likelihood
        assert_same(posterior, loaded, x)


@each_likelihood
def test_the_report_and_a_sweep(likelihood):
    net, x, y = problem()
    report = bk.diagnose(STEPPERS["sgmcmc"](bk.lift(net, likelihood=likelihood), (x, y)), (x, y))
    assert list(report.metrics) == ["rmse", "nll", "coverage", "crps"]
    method = partial(bk.train, epochs=2)
    options = {"priors": {"Gaussian": bk.priors.Gaussian()}, "repeats": 1, "baseline": False}
    options |= {"likelihood": likelihood, "method": method, "workers": 1, "progress": False}
    study = bk.sweep(net, (x, y), (x, y), **options)
    assert study.table["crps"].notna().all()
