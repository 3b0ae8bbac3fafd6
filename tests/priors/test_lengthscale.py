"""`Matern(lengthscale=None)`, against scikit-learn's kernel and a linear model's evidence."""

import math

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn.gaussian_process import kernels
from torch import nn

import bnnkit as bk
from bnnkit.gradients.joint import JointGradient
from bnnkit.mcmc.adaptation.scales import ScaleUpdate
from bnnkit.model.scales import noncentred_log_prior
from bnnkit.priors import Hierarchical, Matern
from bnnkit.run.context import start_run
from bnnkit.schedules import Constant, Cyclical
from bnnkit.variational.prior_terms import WithScales
from tests.oracles import STANDARD_ERRORS, assert_mean_is

QUIET = {"seed": 0, "progress": False}
U, STD, TAPS, FILTERS = "0.weight.log_lengthscale", 0.5, 4, 6
GRID = np.linspace(-7, 7, 701)


def correlation(kernel, nu, u):
    taps = np.array(list(np.ndindex(*kernel)))
    return 0.9999 * kernels.Matern(math.exp(u), nu=nu)(taps) + 1e-4 * np.eye(len(taps))


def conv(kernel, inputs=1, outputs=FILTERS):
    layer = [nn.Conv1d, nn.Conv2d, nn.Conv3d][len(kernel) - 1]
    return nn.Sequential(layer(inputs, outputs, kernel, bias=False), nn.Flatten()).double()


class WholeInput(nn.Conv1d):
    """Filters as long as the input. A product is far quicker than many tiny convolutions."""

    def forward(self, x):
        return x.flatten(1) @ self.weight.flatten(1).T


def linear_problem(noise):
    """Each output is one smooth filter times the whole input. Also X'X / σ² and X'y / σ²."""
    x = torch.randn(16, TAPS).double()
    root = torch.tensor(np.linalg.cholesky(correlation((TAPS,), 0.5, 1.2)))
    y = x @ (STD * root @ torch.randn(TAPS, FILTERS).double()) + noise * torch.randn(16, FILTERS)
    net = nn.Sequential(WholeInput(1, FILTERS, TAPS, bias=False)).double()
    bnn = bk.lift(net, Matern(0.5, None, std=STD), bk.likelihoods.Gaussian(noise))
    return bnn, (x[:, None], y), (x.T @ x).numpy() / noise**2, (x.T @ y).numpy() / noise**2


def assert_follows(draws, log_p, most_error, grid=GRID):
    p = np.exp(log_p - log_p.max()) / np.exp(log_p - log_p.max()).sum()
    mean, sd = p @ grid, math.sqrt(p @ (grid - p @ grid) ** 2)
    z, kurtosis = (draws - mean) / sd, p @ ((grid - mean) / sd) ** 4
    assert_mean_is(z, 0.0, 1.0, most_error)
    assert_mean_is(z**2, 1.0, math.sqrt(kurtosis - 1), most_error * math.sqrt(kurtosis))
    return p


@given(
    kernel=st.sampled_from([(5,), (2, 3), (3, 1), (2, 3, 2)]),
    nu=st.sampled_from([0.5, 1.5, 2.5]),
    u=st.floats(-6, 6),
)
def test_the_density_is_that_of_scipy(kernel, nu, u):
    bnn = bk.lift(conv(kernel, 2, 3), Matern(nu, None, std=STD))
    w = torch.randn(3, 2, *kernel).double()
    law = stats.multivariate_normal(cov=STD**2 * correlation(kernel, nu, u))
    expected = law.logpdf(w.view(6, -1)).sum() + stats.norm.logpdf(u, scale=1.5)
    assert float(bnn.log_prior({"0.weight": w, U: w.new_tensor(u)})) == pytest.approx(expected)


@pytest.mark.parametrize("kernel", [(255,), (15, 15)])
def test_wide_smooth_filters_survive_any_lengthscale_in_float32(kernel):
    site = bk.lift(conv(kernel).float(), Matern(2.5, None)).sites["0.weight"]
    values = {U: torch.tensor([-1e4, -5.0, 0.0, 3.0, 8.0, 1e4])}
    z, root = site.sample((6,)), site.root(values)
    w = site.transformed(z, None, root)
    torch.testing.assert_close(w[:2], z[:2])  # independent taps
    assert w[-1].flatten(1).std(1).max() < 0.02 * site.std  # equal taps
    torch.testing.assert_close(site.transformed(w, None, root, -1), z, atol=0.01 * site.std, rtol=0)


@settings(max_examples=4)
@given(nu=st.sampled_from([0.5, 1.5, 2.5]), has_gains=st.booleans(), seed=st.integers(0, 1000))
def test_both_gradients_are_those_of_autograd(nu, has_gains, seed):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(1, 2, (2, 3)), nn.ConvTranspose2d(2, 3, (2, 3)), nn.Conv2d(3, 2, 1)]
    net = nn.Sequential(*layers, nn.Conv2d(2, 3, 3), nn.Flatten()).double()
    prior = Hierarchical(Matern(nu, None), "input") if has_gains else Matern(nu, None)
    data = torch.randn(5, 1, 3, 3).double(), torch.arange(5) % 3
    with start_run(bk.lift(net, prior), data, compile=False, seed=seed) as run:
        sites, views = run.bnn.sites, run.layout.views
        assert [name[0] for name in sites if name.endswith("lengthscale")] == ["0", "1", "3"]
        point = run.layout.flatten({name: site.sample((2,)) for name, site in sites.items()})
        by_z, by_w = torch.zeros_like(point), torch.zeros_like(point)
        JointGradient(run, point).add_to(by_z, next(run.batches.endless(2)), 0.5)
        WithScales(list(sites.values()), point).add_gradient(by_w, 0.5)

        def joint(z):
            likelihood = run.bnn.log_likelihood(views(run.weights_at(z)), *data)
            return likelihood + noncentred_log_prior(sites, views(z))

        torch.testing.assert_close(2 * by_z[1], torch.func.grad(joint)(point[1]))
        expected = torch.func.grad(lambda w: run.bnn.log_prior(views(w)))(point[1])
        torch.testing.assert_close(2 * by_w[1], expected)


def test_pyro_and_the_prior_predictive_draw_filters_at_their_own_lengthscale():
    bnn = bk.lift(conv((3,)), Matern(1.5, None, std=STD), bk.likelihoods.Gaussian(1.0))
    x = torch.eye(3).double()[:, None]
    draws = pyro.infer.Predictive(bnn, num_samples=100, parallel=True)(x)
    z = [
        np.linalg.solve(STD * np.linalg.cholesky(correlation((3,), 1.5, u)), w.view(-1, 3).T)
        for u, w in zip(draws[U].flatten(), draws["0.weight"], strict=True)
    ]
    assert stats.kstest(np.ravel(z), "norm").pvalue > 1e-4
    # The output for the difference of two taps has the variance 2 std² (1 - E K₀₁).
    p = stats.norm.pdf(GRID, scale=1.5)
    expected = 2 * STD**2 * np.average([1 - correlation((2,), 1.5, u)[0, 1] for u in GRID], 0, p)
    squares = bk.prior_predictive(bnn, x[:1] - x[1:2], draws=400, seed=0).draws.square()
    squares = squares.reshape(400, -1).mean(1)
    assert abs(squares.mean() - expected) < STANDARD_ERRORS * squares.std() / 20


@pytest.mark.parametrize("temperature", [1.0, 0.3])
def test_the_centred_move_reaches_the_law_given_the_filters(temperature):
    bnn, data, _, pull = linear_problem(1.0)
    w = pull.T / 16
    log_p = np.array(
        [
            -((w @ np.linalg.inv(k) * w).sum() / STD**2 + (u / 1.5) ** 2) / (2 * temperature)
            - FILTERS * np.linalg.slogdet(k)[1] / 2
            for u in GRID
            for k in [correlation((TAPS,), 0.5, u)]
        ]
    )
    with start_run(bnn, data, seed=0) as run:
        start = torch.tensor([*w.flatten(), -3.0]).repeat(400, 1)
        position, update, draws = run.position_of(start), ScaleUpdate(run, temperature), []
        for _ in range(9):
            update(position)
            draws.append(position[:, -1].clone())
        torch.testing.assert_close(run.weights_at(position)[:, :-1], start[:, :-1])
    assert_follows(torch.stack(draws[5:], 1), log_p, most_error=0.2)


@pytest.mark.parametrize(
    ("sampler", "noise", "temperature"),
    [("langevin", 0.02, 1.0), ("langevin", 2.0, 0.3), ("isokinetic", 2.0, 1.0)],
    ids=["pinned filters", "cold", "free filters"],
)
def test_the_samplers_match_the_evidence(sampler, noise, temperature):
    bnn, data, curvature, pull = linear_problem(noise)
    covariances = STD**2 * np.array([correlation((TAPS,), 0.5, u) for u in GRID])
    means = np.linalg.solve(curvature + np.linalg.inv(covariances), pull[None])
    log_p = ((pull * means).sum((1, 2)) - (GRID / 1.5) ** 2) / (2 * temperature)
    log_p -= FILTERS * np.linalg.slogdet(np.eye(TAPS) + covariances @ curvature)[1] / 2
    options = {"sampler": sampler, "temperature": temperature, "chains": 48}
    samples = bk.sgmcmc(bnn, data, schedule=Cyclical(10, 70, burn_in=2), **options, **QUIET)
    p = assert_follows(samples.weights[U], log_p, most_error=0.5)
    w = samples.weights["0.weight"]
    assert_mean_is(w, np.tensordot(p, means, 1).T, w.std((0, 1)).numpy(), most_error=0.3)


def test_gain_and_lengthscale_together_match_the_evidence_once_converged():
    bnn, data, curvature, pull = linear_problem(1.0)
    bnn = bk.lift(bnn.net, Hierarchical(Matern(0.5, None, std=STD)), bnn.likelihood)
    u, gain = GRID[::10], np.linspace(-2, 2, 41)
    covariances = np.array([correlation((TAPS,), 0.5, each) for each in u])[:, None]
    covariances = covariances * (STD * np.exp(gain)[:, None, None]) ** 2
    means = np.linalg.solve(curvature + np.linalg.inv(covariances), pull[None, None])
    log_p = ((pull * means).sum((2, 3)) - (u[:, None] / 1.5) ** 2 - (gain / 0.5) ** 2) / 2
    log_p -= FILTERS * np.linalg.slogdet(np.eye(TAPS) + covariances @ curvature)[1] / 2
    p = np.exp(log_p - log_p.max())
    options = {"sampler": "isokinetic", "until": "converged", "chains": 32, **QUIET}
    samples = bk.sgmcmc(bnn, data, schedule=Cyclical(24, 100, burn_in=4), **options)
    assert samples.settings["stopped"] == "converged"
    for name, grid, marginal in [(U, u, p.sum(1)), ("0.weight.log_gain", gain, p.sum(0))]:
        assert_follows(samples.weights[name], np.log(marginal), most_error=0.4, grid=grid)


def test_mean_field_reaches_its_optimum():
    bnn, data, curvature, pull = linear_problem(0.5)
    nodes, shares = np.polynomial.hermite_e.hermegauss(21)

    def loss(q):
        """The negative ELBO with q(u) = N(m, s²), at the best q(w)."""
        each = np.array([correlation((TAPS,), 0.5, q[0] + math.exp(q[1]) * t) for t in nodes])
        precision = curvature + np.average(np.linalg.inv(each), 0, shares) / STD**2
        volume = (
            np.average(np.linalg.slogdet(each)[1], 0, shares) + np.log(precision.diagonal()).sum()
        )
        kl = (q[0] ** 2 + math.exp(2 * q[1])) / (2 * 1.5**2) - q[1]
        return (FILTERS * volume - (pull * np.linalg.solve(precision, pull)).sum()) / 2 + kl

    best = optimize.minimize(loss, [0.0, -1.0]).x
    fit = bk.svi(bk.guides.mean_field(bnn), data, chains=16, schedule=Constant(1200), **QUIET)
    found = np.array([[g.mean[U], g.std[U].log()] for g in map(fit.guide, range(16))])
    # Restarts are independent. A constant step adds a bias, allowed for as 4% of the sd of u.
    tolerance = STANDARD_ERRORS * found.std(0) / 4 + 0.04 * np.array([math.exp(best[1]), 1])
    assert tolerance.max() < 0.2
    np.testing.assert_array_less(abs(found.mean(0) - best), tolerance)


def test_a_run_resumes_is_stored_and_is_reported(tmp_path):
    net, data = conv((TAPS,)).float(), linear_problem(1.0)[1]
    bnn = bk.lift(net, Hierarchical(Matern(lengthscale=None)), bk.likelihoods.Gaussian(1.0))
    options = {"schedule": Cyclical(2, 110, burn_in=1), "chains": 2, "lr": 0.02, **QUIET}
    whole = bk.sgmcmc(bnn, data, cycles=3, **options)
    for cycles in (2, 3):
        resumed = bk.sgmcmc(bnn, data, cycles=cycles, checkpoint=tmp_path / "run", **options)
    resumed.save(tmp_path / "samples")
    for model in (net, bnn):
        loaded = bk.load(tmp_path / "samples", model)
        torch.testing.assert_close(loaded.weights, whole.weights)
        torch.testing.assert_close(
            loaded.bnn.log_prior(whole.weights), bnn.log_prior(whole.weights)
        )
    report = bk.diagnose(loaded, data)
    median = float(whole.weights[U].flatten().quantile(0.5).exp())
    assert report.lengthscales.loc["0.weight", "median"] == pytest.approx(median, rel=1e-5)
    assert f"0.weight {median:.3g} (" in str(report)
    report.save(tmp_path / "report.json")
    assert '"lengthscales"' in (tmp_path / "report.json").read_text()


def test_chains_that_disagree_only_on_the_lengthscale_have_not_converged():
    bnn, data, *_ = linear_problem(1.0)
    weights = {name: site.sample((4, 100)) for name, site in bnn.sites.items()}
    totals = {name: torch.randn(4, 100) for name in ("log_likelihood", "log_prior", "potential")}

    def diagnosed():
        return bk.diagnose(bk.Samples.of_run(bnn, weights, "SG-MCMC", {}, stats=totals), data)

    assert diagnosed().verdict == "converged"
    weights[U][0] += 4
    report = diagnosed()
    assert report.verdict == "not converged"
    assert U in report.reasons[0]


def test_a_method_that_seeks_a_mode_uses_one_pixel(tmp_path):
    bnn, data, *_ = linear_problem(1.0)
    with pytest.warns(UserWarning, match="cannot infer a lengthscale, so it uses lengthscale=1"):
        found = bk.train(bnn, data, epochs=5, **QUIET)
    fixed = bk.lift(bnn.net, Matern(std=STD), bnn.likelihood)
    torch.testing.assert_close(found.weights, bk.train(fixed, data, epochs=5, **QUIET).weights)
    found.save(tmp_path / "net")
    assert list(bk.load(tmp_path / "net", bnn).bnn.sites) == ["0.weight"]


def test_refusals():
    with pytest.raises(ValueError, match="more than the 512 taps for which Matern can infer"):
        bk.lift(conv((23, 23)), Matern(lengthscale=None))
    with pytest.raises(ValueError, match="meets no filter"):
        bk.lift(nn.Linear(2, 2), Hierarchical(Matern(lengthscale=None)))

    class PerTap(Matern):
        def latent_scales(self, role):
            return {"log_gain": (bk.priors.Gaussian(1.0), role.kernel)}

    with pytest.raises(ValueError, match="varies within a filter"):
        bk.lift(conv((3,)), PerTap(lengthscale=None))
