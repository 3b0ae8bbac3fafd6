"""Hierarchical priors: their density, and the sampler and the guides against quadrature."""

import copy
import math

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from torch import nn

import bnnkit as bk
from bnnkit.gradients.joint import JointGradient
from bnnkit.model.scales import noncentred_log_prior
from bnnkit.priors import Gaussian, Hierarchical, Laplace, Matern, StudentT
from bnnkit.run.context import start_run
from bnnkit.schedules import Constant, Cyclical
from bnnkit.variational.prior_terms import WithScales
from tests.oracles import assert_mean_is

QUIET = {"seed": 0, "progress": False}
BASES = [Gaussian(), Laplace(gain=2.0), StudentT(df=4, center="net"), Matern(nu=1.5)]
BASES += [Matern(lengthscale=None, center="net")]
STD, NOISE, LOG_GAIN_STD = 0.3, 1.5, 0.7


def conv_problem(base):
    net = nn.Sequential(nn.Conv1d(1, 2, 3), nn.LayerNorm(3), nn.Flatten(), nn.Linear(6, 3))
    data = torch.randn(10, 1, 5).double(), torch.arange(10) % 3
    return bk.lift(net.double(), Hierarchical(base)), data


def linear_problem():
    """Weights that are three times as large as the base prior expects."""
    x = torch.randn(24, 8)
    y = x @ (3 * STD * torch.randn(8)) + NOISE * torch.randn(24)
    prior = Hierarchical(Gaussian(STD), log_gain_std=LOG_GAIN_STD)
    return bk.lift(nn.Linear(8, 1, bias=False), prior, bk.likelihoods.Gaussian(NOISE)), (x, y)


def test_the_density_is_that_of_scipy():
    bnn = bk.lift(nn.Linear(3, 2, bias=False).double(), Hierarchical(Laplace(0.4)))
    w, u = torch.randn(5, 2, 3).double(), torch.randn(5).double()
    scale = 0.4 * u.exp()[:, None, None] / math.sqrt(2)
    expected = stats.laplace.logpdf(w, scale=scale).sum((1, 2)) + stats.norm.logpdf(u, scale=0.5)
    np.testing.assert_allclose(bnn.log_prior({"weight": w, "weight.log_gain": u}), expected)


@pytest.mark.parametrize("base", BASES, ids=repr)
def test_pyro_reads_the_same_model(base):
    bnn, (x, y) = conv_problem(base)
    trace = pyro.poutine.trace(bnn).get_trace(x, y)
    weights = {name: trace.nodes[name]["value"] for name in bnn.sites}
    torch.testing.assert_close(trace.log_prob_sum(), bnn.log_joint(weights, x, y))


def test_pyro_draws_each_tensor_at_its_own_gain():
    bnn = bk.lift(nn.Linear(200, 2, bias=False), Hierarchical(Gaussian(0.1)))
    draws = pyro.infer.Predictive(bnn, num_samples=50, parallel=True)(torch.randn(1, 200))
    z = draws["weight"].reshape(50, -1) / (0.1 * draws["weight.log_gain"].reshape(50, 1).exp())
    assert stats.kstest(z.flatten(), "norm").pvalue > 1e-4


@settings(max_examples=12)
@given(base=st.sampled_from(BASES), seed=st.integers(0, 1000))
def test_both_gradients_are_those_of_autograd(base, seed):
    torch.manual_seed(seed)
    bnn, data = conv_problem(base)
    with start_run(bnn, data, compile=False, seed=seed) as run:
        sites, views, point = run.bnn.sites, run.layout.views, run.fresh_weights(2)
        batch = next(run.batches.endless(2))
        by_z, by_w = torch.zeros_like(point), torch.zeros_like(point)
        JointGradient(run, point).add_to(by_z, batch, 0.5)
        WithScales(list(sites.values()), point).add_gradient(by_w, 0.5)

        def joint(z):
            likelihood = run.bnn.log_likelihood(views(run.weights_at(z)), *data)
            return likelihood + noncentred_log_prior(sites, views(z))

        for chain in range(2):
            torch.testing.assert_close(2 * by_z[chain], torch.func.grad(joint)(point[chain]))
            expected = torch.func.grad(lambda w: run.bnn.log_prior(views(w)))(point[chain])
            torch.testing.assert_close(2 * by_w[chain], expected)


@pytest.mark.parametrize("temperature", [1.0, 0.2])
def test_the_sampler_matches_quadrature(temperature):
    bnn, (x, y) = linear_problem()
    # Given the log gain u, z = w / gain is Gaussian. Tempering acts on the density of z and u.
    u = np.linspace(-3, 4, 1401)
    eigenvalues, vectors = np.linalg.eigh((x.T @ x).double().numpy() / NOISE**2)
    pull, variance = vectors.T @ (x.T @ y).numpy() / NOISE**2, (STD * np.exp(u))[:, None] ** 2
    means = pull / (eigenvalues + 1 / variance)
    log_p = ((pull * means).sum(1) - (u / LOG_GAIN_STD) ** 2) / (2 * temperature)
    log_p -= np.log1p(eigenvalues * variance).sum(1) / 2
    p = np.exp(log_p - log_p.max()) / np.exp(log_p - log_p.max()).sum()
    mean_u, sd_u = p @ u, math.sqrt(p @ (u - p @ u) ** 2)
    assert mean_u > 2 * sd_u  # The data has moved the gain.

    bnn, schedule = bnn.double(), Cyclical(14, 200, burn_in=2)
    samples = bk.sgmcmc(bnn, (x, y), chains=60, temperature=temperature, schedule=schedule, **QUIET)
    z = (samples.weights["weight.log_gain"] - mean_u) / sd_u
    assert_mean_is(z, 0.0, 1.0, most_error=0.3)
    assert_mean_is(z**2, 1.0, math.sqrt(2), most_error=0.4)
    weights = samples.weights["weight"]
    assert_mean_is(weights, vectors @ (p @ means), weights.std((0, 1)).numpy(), most_error=0.15)


def test_mean_field_reaches_its_optimum():
    bnn, (x, y) = linear_problem()
    curvature, pull = (x.T @ x).double().numpy() / NOISE**2, (x.T @ y).numpy() / NOISE**2

    def optimum(u):
        """The best weights for q(log gain) = N(m, s²), and the negative ELBO there."""
        precision = math.exp(2 * math.exp(2 * u[1]) - 2 * u[0]) / STD**2
        mean = np.linalg.solve(curvature + precision * np.eye(8), pull)
        gain_kl = (u[0] ** 2 + math.exp(2 * u[1])) / (2 * LOG_GAIN_STD**2) - u[1]
        spread = np.log(curvature.diagonal() + precision).sum() / 2
        return mean, spread + 8 * u[0] - pull @ mean / 2 + gain_kl

    best = optimize.minimize(lambda u: optimum(u)[1], [0.0, -1.0]).x
    fit = bk.svi(bk.guides.mean_field(bnn), (x, y), chains=16, schedule=Constant(1500), **QUIET)
    guides = [fit.guide(chain) for chain in range(16)]
    found = np.array(
        [
            [
                g.mean["weight.log_gain"],
                g.std["weight.log_gain"].log(),
                *g.mean["weight"].flatten(),
            ]
            for g in guides
        ]
    )
    # Restarts are independent. A constant step adds a bias, allowed for as 4% of the gain's sd.
    tolerance = 5 * found.std(0) / math.sqrt(16) + 0.01
    assert tolerance.max() < 0.15
    np.testing.assert_array_less(abs(found.mean(0) - [*best, *optimum(best)[0]]), tolerance)


class Uniformish(bk.priors.Prior):
    def log_prob(self, z):
        return -(z**4)

    def sample(self, like):
        return torch.rand_like(like)


@pytest.mark.parametrize("base", [Matern(nu=1.5), Uniformish()], ids=repr)
@pytest.mark.parametrize("guide", [None, bk.guides.low_rank])
def test_results_are_stored_and_judged(base, guide, tmp_path):
    bnn, (x, y) = conv_problem(base)
    options = {"schedule": Cyclical(3, 4), "chains": 2, "compile": False, **QUIET}
    fit = bk.svi(guide(bnn), (x, y), **options) if guide else bk.sgmcmc(bnn, (x, y), **options)
    fit.save(tmp_path / "fit.safetensors")
    loaded = bk.load(tmp_path / "fit.safetensors", bnn if isinstance(base, Uniformish) else bnn.net)
    assert loaded.bnn.sites["0.weight"].prior == bnn.sites["0.weight"].prior
    assert torch.equal(loaded.predict(x, seed=0).probs, fit.predict(x, seed=0).probs)
    assert bk.diagnose(loaded, (x, y)).verdict != "converged"
    with pytest.raises(ValueError, match=r"0\.weight is Hierarchical"):
        bk.load(tmp_path / "fit.safetensors", bk.lift(bnn.net, base))


def test_a_run_goes_on_from_the_weights_of_another():
    bnn, data = linear_problem()
    first = bk.sgmcmc(bnn, data, schedule=Cyclical(2, 50), **QUIET)
    still = {"schedule": Constant(1, draws=1, burn_in=0), "lr": 1e-12, "mass": 1.0}
    second = bk.sgmcmc(bnn, data, init=first, **still, **QUIET)
    for name, weights in first.weights.items():
        torch.testing.assert_close(second.weights[name][:, 0], weights[:, -1])


def test_a_start_from_a_fit_with_fixed_gains_has_gains_of_one():
    bnn, data = linear_problem()
    first = bk.train(bk.lift(bnn.net, Gaussian(STD), bnn.likelihood), data, epochs=3, **QUIET)
    still = {"schedule": Constant(1, draws=1, burn_in=0), "lr": 1e-12, "mass": 1.0, "chains": 1}
    second = bk.sgmcmc(bnn, data, init=first, **still, **QUIET)
    torch.testing.assert_close(second.weights["weight"], first.weights["weight"])
    assert second.weights["weight.log_gain"].abs().max() < 1e-5


def collected(bnn, data):
    collector, net = bk.SWAGCollector(bnn), copy.deepcopy(bnn.net)
    for _ in range(2):
        net.weight.data += 0.1
        collector.add(net)
    return collector.posterior(data, seed=0)


def laplace_at_the_mode(bnn, data):
    mode = bk.train(bnn, data, epochs=100, lr=0.1, **QUIET)
    return bk.guides.laplace(bnn, data, at=mode, progress=False)


@pytest.mark.parametrize(
    "method",
    [
        lambda bnn, data: bk.train(bnn, data, epochs=3, **QUIET),
        lambda bnn, data: bk.swag(bnn, data, epochs=4, **QUIET),
        collected,
        laplace_at_the_mode,
        lambda bnn, data: bk.svi(bk.guides.rank1(bnn), data, schedule=Constant(3), **QUIET),
    ],
    ids=["train", "swag", "collector", "laplace", "rank1"],
)
def test_methods_that_seek_a_mode_say_that_they_use_the_base(method):
    bnn, (x, y) = linear_problem()
    with pytest.warns(UserWarning, match="uses the base prior"):
        fit = method(bnn, (x, y))
    plain = method(bk.lift(bnn.net, Gaussian(STD), bnn.likelihood), (x, y))
    assert torch.equal(fit.predict(x, seed=0).mean, plain.predict(x, seed=0).mean)


def test_bad_options_are_named():
    with pytest.raises(TypeError, match="fixed scale"):
        Hierarchical(Hierarchical(Gaussian()))
    with pytest.raises(TypeError, match="got <class"):
        Hierarchical(Gaussian)
    with pytest.raises(TypeError, match="Wrap each"):
        Hierarchical({"*": Gaussian()})
    with pytest.raises(ValueError, match="log_gain_std"):
        Hierarchical(Gaussian(), log_gain_std=0)
    with pytest.raises(ValueError, match="meets no filter"):
        bk.lift(nn.Linear(2, 2), Hierarchical(Matern()))
