"""Auto, Horseshoe and a gain per input: their sites and densities, in every method."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import bnnkit as bk
from bnnkit.priors import Auto, Gaussian, Hierarchical, Horseshoe
from bnnkit.priors.independent import Secant

QUIET = {"seed": 0, "progress": False}
SHORT = bk.schedules.Constant(1000)


def scales_of(net, prior):
    bnn = bk.lift(net, prior)
    return {name: tuple(s.shape) for name, s in bnn.sites.items() if name not in bnn.net_sites}


def test_the_secant_is_the_log_of_a_half_cauchy():
    site = bk.lift(nn.Linear(100, 200).double(), Secant(math.pi / 2)).sites["weight"]
    u = site.sample().requires_grad_()
    assert stats.kstest(u.detach().exp().flatten(), "halfcauchy").pvalue > 1e-4
    expected = stats.halfcauchy.logpdf(u.detach().exp()).sum() + u.sum().item()
    assert site.log_prob(u).item() == pytest.approx(expected)
    score = torch.zeros_like(u)
    site.prior.scorer(torch.full_like(u, site.std))(score, u.detach(), 2.0)
    torch.testing.assert_close(score, 2 * torch.autograd.grad(site.log_prob(u), u)[0])


def test_the_horseshoe_has_the_density_of_scipy():
    bnn = bk.lift(nn.Linear(3, 2).double(), Horseshoe(std=0.3))
    w = {name: torch.randn(site.shape).double() for name, site in bnn.sites.items()}
    tau, lambdas = w["weight.log_gain"].exp(), w["weight.log_local_gain"].exp()
    expected = stats.norm.logpdf(w["weight"], scale=0.3 * tau * lambdas).sum()
    expected += stats.norm.logpdf(w["bias"], scale=0.3).sum()
    expected += sum((stats.halfcauchy.logpdf(s) + s.log().numpy()).sum() for s in (tau, lambdas))
    np.testing.assert_allclose(bnn.log_prior(w), expected)


def test_auto_has_a_gain_per_input_only_in_a_first_dense_layer():
    per_input = {n: s for n, s in scales_of(bk.nets.fcnn(7, 3), Auto()).items() if s}
    assert per_input == {"dense1.weight.log_input_gain": (7,)}
    tokens = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    for net in (bk.nets.cnn(), tokens, nn.Linear(1, 5)):
        assert set(scales_of(net, Auto()).values()) == {()}


def test_a_gain_per_input_follows_each_layers_own_axes():
    net = nn.Sequential(nn.Conv2d(3, 4, 2), nn.ConvTranspose2d(4, 5, 2), nn.Linear(6, 2))
    found = scales_of(net, Hierarchical(Gaussian(), per="input"))
    assert [shape for shape in found.values() if shape] == [(3, 1, 1), (4, 1, 1, 1), (6,)]
    with pytest.raises(ValueError, match="per"):
        Hierarchical(Gaussian(), per="unit")
    with pytest.raises(TypeError, match="fixed scale"):
        Hierarchical(Auto())


@pytest.mark.parametrize("prior", [Auto(gain=2), Horseshoe(), Hierarchical(Gaussian(), "input")])
def test_a_file_restores_the_prior(prior, tmp_path):
    net, x = bk.nets.fcnn(3, 2, width=4, depth=2), torch.randn(20, 3)
    bnn, schedule = bk.lift(net, prior), bk.schedules.Cyclical(2, 5)
    samples = bk.sgmcmc(bnn, (x, (x[:, 0] > 0).long()), schedule=schedule, **QUIET)
    samples.save(tmp_path / "fit")
    for model in (net, bnn):
        loaded = bk.load(tmp_path / "fit", model)
        assert loaded.bnn.sites["dense1.weight"].prior == prior
        assert torch.equal(loaded.log_prior(), samples.log_prior())


def laplace(bnn, data):
    return bk.guides.laplace(bnn, data, at=bk.train(bnn, data, epochs=300, **QUIET), **QUIET)


@pytest.mark.parametrize(
    "method",
    [
        lambda bnn, data: bk.svi(bk.guides.mean_field(bnn), data, schedule=SHORT, **QUIET),
        lambda bnn, data: bk.swag(bnn, data, epochs=300, **QUIET),
        laplace,
    ],
    ids=["mean-field", "swag", "laplace"],
)
def test_auto_learns_in_every_method_with_no_warning(method, tmp_path):
    x = torch.randn(400, 5)
    y = (x[:, 0] * x[:, 1] > 0).long()
    bnn = bk.lift(bk.nets.fcnn(5, 2, width=16, depth=2), Auto())
    method(bnn, (x[:128], y[:128])).save(tmp_path / "fit")
    prediction = bk.load(tmp_path / "fit", bnn).predict(x[128:], seed=0)
    assert bk.evaluate(prediction, y[128:])["accuracy"] > 0.8  # Collapsed scales give 0.5.
