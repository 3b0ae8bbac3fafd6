"""Counts, heavy tails and custom laws against SciPy: densities, intervals, scores, posteriors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from torch import distributions as td
from torch import nn

import bnnkit as bk
from bnnkit.likelihoods import (
    Custom,
    Gaussian,
    Likelihood,
    NegativeBinomial,
    Poisson,
    ScalePrior,
    StudentT,
)
from tests.oracles import STANDARD_ERRORS, assert_mean_is

# Each with SciPy's law of outputs f and a log scale s.
LAWS = {
    "Poisson": (Poisson(), lambda f, s: stats.poisson(np.exp(f))),
    "negative binomial": (
        NegativeBinomial(),
        lambda f, s: stats.nbinom(np.exp(-s), 1 / (1 + np.exp(f + s))),
    ),
    "Student-t": (StudentT(), lambda f, s: stats.t(4, f, np.exp(s) / np.sqrt(2))),
    "Cauchy": (StudentT(df=1), lambda f, s: stats.cauchy(f, np.exp(s))),
    "gamma": (
        Custom(lambda f: td.Gamma(torch.full_like(f, 3), (-f).exp())),
        lambda f, s: stats.gamma(3, scale=np.exp(f)),
    ),
}


def log_density(law, y):
    return law.logpmf(y) if hasattr(law, "pmf") else law.logpdf(y)


def prediction_of(likelihood, f, s=None):
    """For outputs f [draws, rows] and log scales s [draws]."""
    bnn = bk.lift(nn.Linear(f.shape[1], 1, bias=False).double(), likelihood=likelihood)
    draws = {"weight": torch.tensor(f)[None, :, None]}
    draws |= {name: torch.tensor(s)[None, :, None] for name in likelihood.sites()}
    return bk.Samples(bnn, draws).predict(torch.eye(f.shape[1]).double())


@pytest.mark.parametrize("name", LAWS)
@given(st.integers(0, 10**6), st.floats(-4, 7), st.sampled_from([0.5, 0.9, 0.999]))
def test_densities_and_intervals_are_those_of_the_mixture(name, seed, centre, level):
    (likelihood, scipy_law), rng = LAWS[name], np.random.default_rng(seed)
    f, s = rng.normal(centre, 0.7, (5, 6)), rng.normal(-1, 0.7, 5)
    law, prediction = scipy_law(f, s[:, None]), prediction_of(likelihood, f, s)
    y, tail = law.rvs(random_state=rng)[0], (1 - level) / 2
    sites = [torch.tensor(s)[:, None] for _ in likelihood.sites()]
    found = likelihood.log_prob(torch.tensor(f), torch.tensor(y).double(), *sites)
    np.testing.assert_allclose(found, log_density(law, y), rtol=1e-7, atol=1e-9)
    nll = -np.log(np.exp(log_density(law, y)).mean(0)).mean()
    assert bk.evaluate(prediction, y)["nll"] == pytest.approx(nll, abs=1e-7)
    low, high = (end[:, 0].numpy() for end in prediction.interval(level))
    for end, p in ((low, tail), (high, 1 - tail)):
        if hasattr(law, "pmf"):
            assert ((end == end.round()) & (end >= 0)).all()
            assert (law.cdf(end - 1).mean(0) < p + 1e-7).all()
            assert (law.cdf(end).mean(0) > p - 1e-7).all()
        else:
            np.testing.assert_allclose(law.cdf(end).mean(0), p, atol=1e-6)
    covered = prediction.mixture.covers(torch.tensor(y)[:, None], level)[:, 0]
    assert covered.tolist() == ((low <= y) & (y <= high)).tolist()
    if name != "Cauchy":
        np.testing.assert_allclose(prediction.std[:, 0] ** 2, law.var().mean(0) + law.mean().var(0))


def test_sampled_scores_and_intervals_are_within_their_error():
    rows, law = 200, stats.poisson(np.array([[2.0], [9.0]]))
    prediction = prediction_of(
        Custom(lambda f: td.Poisson(f.exp())), np.log(law.mean()).repeat(rows, 1)
    )
    counts = np.arange(80)
    cdf = law.cdf(counts).mean(0)
    crps = bk.evaluate(prediction, np.full(rows, 4))["crps"]
    # Each of 4,096 samples a row adds a term whose sd is below that of y, 4.2.
    error = STANDARD_ERRORS * 4.2 / np.sqrt(4096 * rows)
    assert crps == pytest.approx(((cdf - (counts >= 4)) ** 2).sum(), abs=error)
    low, high = prediction.interval(0.8)
    assert (low.median(), high.median()) == (np.searchsorted(cdf, 0.1), np.searchsorted(cdf, 0.9))


@pytest.mark.parametrize("name", LAWS)
def test_fisher_information_is_the_variance_of_the_score(name):
    (likelihood, scipy_law), f, s, h = LAWS[name], 0.8, -0.5, 1e-5

    def squared_score(y):
        return (
            (log_density(scipy_law(f + h, s), y) - log_density(scipy_law(f - h, s), y)) / 2 / h
        ) ** 2

    law = scipy_law(f, s)
    if hasattr(law, "pmf"):
        expected = (law.pmf(np.arange(200)) * squared_score(np.arange(200))).sum()
    else:
        expected = integrate.quad(lambda y: law.pdf(y) * squared_score(y), *law.support())[0]
    outputs, sites = (
        torch.full((400, 1), f).double(),
        [torch.tensor([s]).double() for _ in likelihood.sites()],
    )
    own = likelihood.fisher(outputs, torch.full_like(outputs, 2), *sites)
    generic = Likelihood.fisher(likelihood, outputs, torch.full_like(outputs, 2), *sites)
    # The generic one has 128 samples a row, of a square whose sd is under 2.5 times its mean.
    error = STANDARD_ERRORS * 2.5 / np.sqrt(128 * 400)
    assert generic.total().item() / 800 == pytest.approx(expected, rel=error)
    assert own.total().item() / 800 == pytest.approx(
        expected, rel=error if name == "gamma" else 1e-5
    )


@pytest.mark.parametrize("name", ["Poisson", "negative binomial", "Student-t"])
def test_the_sampler_finds_the_posterior_of_a_grid(name):
    (likelihood, scipy_law), rng = LAWS[name], np.random.default_rng(0)
    x = rng.normal(size=60)
    y = scipy_law(0.6 * x + 1, -0.7).rvs(random_state=rng)
    axes = np.linspace(-0.3, 1.5, 31), np.linspace(0.1, 1.9, 31), np.linspace(-7, 1.5, 61)
    w, b, s = (axis[..., None] for axis in np.meshgrid(*axes, indexing="ij", sparse=True))
    log_joint = log_density(scipy_law(w * x + b, s), y).sum(-1, keepdims=True) - (w**2 + b**2) / 2
    for prior in likelihood.sites().values():
        log_joint = log_joint + stats.norm(np.log(prior.median), prior.log_std).logpdf(s)
    mass = np.exp(log_joint - log_joint.max())
    bnn = bk.lift(nn.Linear(1, 1), bk.priors.Gaussian(1.0), likelihood)
    schedule = bk.schedules.Constant(2000, draws=250, burn_in=400)
    samples = bk.sgmcmc(bnn, (x[:, None], y), schedule=schedule, seed=0, progress=False)
    for draws, grid in zip(samples.weights.values(), (w, b, s), strict=False):
        mean = (mass * grid).sum() / mass.sum()
        sd = np.sqrt((mass * (grid - mean) ** 2).sum() / mass.sum())
        z = (draws.double() - mean) / sd
        assert_mean_is(z, 0.0, 1.0, most_error=0.45)
        assert_mean_is(
            z**2,
            1.0,
            np.sqrt((mass * (((grid - mean) / sd) ** 2 - 1) ** 2).sum() / mass.sum()),
            0.9,
        )


@pytest.mark.parametrize("method", ["sgmcmc", "laplace"])
def test_a_custom_gaussian_is_the_built_in_one(method):
    x, net = torch.randn(50, 3).double(), nn.Linear(3, 2).double()
    y = net(x).detach() + 0.5 * torch.randn(50, 2)
    options = {"seed": 0, "progress": False}

    def fit(likelihood):
        bnn = bk.lift(net, likelihood=likelihood)
        if method == "laplace":
            return bk.guides.laplace(bnn, (x, y), structure="full", **options)
        same_steps = {"schedule": bk.schedules.Cyclical(4, 30), "sampler": "langevin", "mass": 1.0}
        return bk.sgmcmc(bnn, (x, y), **same_steps, **options)

    own, custom = fit(Gaussian(0.5)), fit(Custom(lambda f: td.Normal(f, 0.5)))
    if method == "laplace":
        torch.testing.assert_close(custom.output_moments(x), own.output_moments(x))
    else:
        torch.testing.assert_close(custom.weights, own.weights)
    scores = (bk.evaluate(posterior.predict(x, seed=0), y) for posterior in (custom, own))
    # Laplace has a formula for the built-in one, and 100 draws for any other.
    assert next(scores) == pytest.approx(next(scores), rel=1e-3 if method == "laplace" else 1e-6)


RNG = torch.Generator().manual_seed(0)  # No fixture seeds what is drawn at collection.


@pytest.mark.parametrize(
    ("function", "y"),
    [
        (
            lambda f: td.MultivariateNormal(f, torch.tensor([[1, 0.5], [0.5, 1]])),
            torch.randn(20, 2, generator=RNG),
        ),
        (lambda f: td.Dirichlet(f.exp()), torch.randn(20, 2, generator=RNG).softmax(1)),
        (lambda f: td.Beta(f[:, 0].exp(), f[:, 1].exp()), torch.rand(20, generator=RNG)),
        (lambda f: td.LogNormal(f[:, 0], f[:, 1].sigmoid()), torch.rand(20, generator=RNG)),
        (lambda f: td.Weibull(f[:, :1].exp(), 0.1 + f[:, 1:].exp()), torch.rand(20, generator=RNG)),
        (lambda f: td.Cauchy(f, 1.0), torch.randn(20, 2, generator=RNG)),
        (lambda f: td.Binomial(5, logits=f), torch.randint(6, (20, 2), generator=RNG).float()),
        (lambda f: td.Categorical(logits=f), torch.randint(2, (20,), generator=RNG).float()),
        (
            lambda f: td.MixtureSameFamily(td.Categorical(logits=f * 0), td.Normal(f, 1.0)),
            torch.randn(20, generator=RNG),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The net looks untrained")
def test_any_torch_law_with_missing_targets(function, y):
    x, y = torch.randn(20, 3), y.clone()
    y.view(-1)[3] = torch.nan
    bnn = bk.lift(nn.Linear(3, 2), likelihood=Custom(function, missing="skip"))
    trained = bk.train(bnn, (x, y), epochs=3, seed=0, progress=False)
    for posterior in (trained, bk.guides.laplace(bnn, (x, y), at=trained, progress=False)):
        prediction = posterior.predict(x, draws=4, seed=0)
        assert np.isfinite(list(bk.evaluate(prediction, y, ood=prediction).values())).all()
        assert prediction.to_frame().eval("low <= high").all()


def test_the_prior_of_the_noise_can_be_set(tmp_path):
    net, x = nn.Linear(3, 2), torch.randn(5, 3)
    bnn = bk.lift(net, likelihood=Gaussian(noise_prior=ScalePrior([0.1, 30], log_std=0.5)))
    value = torch.tensor([-2.0, 3.0])
    expected = stats.norm(np.log([0.1, 30]), 0.5).logpdf(value).sum()
    assert bnn.sites["log_noise"].log_prob(value).item() == pytest.approx(expected, rel=1e-5)
    bk.train(bnn, (x, x[:, :2]), epochs=1, progress=False).save(tmp_path / "fit")
    assert bk.load(tmp_path / "fit", net).bnn.likelihood == bnn.likelihood


COUNTS = torch.tensor([1.0, 0, 4, 2])


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (Poisson(), COUNTS - 1, r"whole numbers from 0, but row 1 .* -1.0"),
        (NegativeBinomial(), COUNTS / 2, r"whole numbers from 0, but row 0 .* 0.5"),
        (Poisson(), 1 / COUNTS * COUNTS, 'NaN in row 1.*missing="skip"'),
        (Custom(lambda f: td.LogNormal(f, 1.0)), COUNTS, "targets in GreaterThan.* row 1"),
        (Custom(lambda f: td.Gamma(f.exp(), 1.0)), COUNTS, "no finite density.* row 1"),
        (Custom(lambda f: td.Beta(2.0, f.exp())), (COUNTS + 1) / 5, "no finite density.* row 2"),
        (Custom(lambda f: td.Normal(f, 1.0)), torch.ones(4, 2), r"\(4, 2\).*\(4, 1\)"),
        (Custom(lambda f: td.Normal(f, f[:, 0].exp())), COUNTS, r"\(4, 1\).*\(4, 4\)"),
        (Custom(lambda f: td.Normal(f.sum(), 1.0)), COUNTS, r"\(4, 1\).*shape \(\)"),
        (Custom(lambda f: td.Normal(f, -f.abs())), COUNTS, "scale.*softplus"),
        (Custom(lambda f: f), COUNTS, "must return a torch distribution"),
        (Gaussian(noise_prior=ScalePrior([1, 2])), COUNTS, "median.* has 2 columns"),
    ],
)
def test_refusals_come_before_the_first_step(likelihood, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bk.sgmcmc(bk.lift(nn.Linear(3, 1), likelihood=likelihood), (torch.randn(4, 3), y))


def briefly(likelihood, y, net=None, *weights):
    bnn = bk.lift(net or nn.Linear(3, 1), likelihood=likelihood)
    return bk.train(bnn, (torch.ones(4, 3), y, *weights), epochs=1, progress=False)


def test_an_end_of_the_range_is_allowed_where_it_has_a_density():
    assert (COUNTS == 0).any()
    posterior = briefly(Custom(lambda f: td.Exponential(f.exp())), COUNTS)
    assert posterior.predict(torch.ones(4, 3)).mean.isfinite().all()


def test_a_parameter_that_custom_cannot_infer_gets_a_warning():
    scale = nn.Parameter(torch.zeros(1))
    with pytest.warns(UserWarning, match="keeps its value"):
        briefly(Custom(lambda f: td.Normal(f, scale.exp())), COUNTS)


def test_the_report_takes_weights_on_a_joint_law():
    law = Custom(lambda f: td.MultivariateNormal(f, torch.eye(2)))
    x, y, weights = torch.ones(4, 3), torch.randn(4, 2), torch.tensor([1.0, 0, 1, 1])
    y[1] = 100
    report = bk.diagnose(briefly(law, y, nn.Linear(3, 2), weights), (x, y, weights))
    assert report.metrics["nll"] < 100
    assert "far beyond" not in str(report)


@pytest.mark.parametrize("other", [lambda f: td.Normal(f, 2.0), lambda f: td.Poisson(f.exp())])
def test_a_file_refuses_another_custom_law(other, tmp_path):
    net = nn.Linear(3, 1)
    briefly(Custom(lambda f: td.Normal(f, 1.0)), COUNTS, net).save(tmp_path / "fit")
    bk.load(tmp_path / "fit", bk.lift(net, likelihood=Custom(lambda g: td.Normal(g, 1))))
    with pytest.raises(ValueError, match="the likelihood gives other densities"):
        bk.load(tmp_path / "fit", bk.lift(net, likelihood=Custom(other)))


def test_a_skipped_row_whose_density_overflows_adds_no_gradient():
    law = Custom(lambda f: td.Weibull(1.0, f.exp()), missing="skip")
    bnn = bk.lift(nn.Linear(1, 1, bias=False), likelihood=law)
    x, y = torch.tensor([[0.5], [200.0]]), torch.tensor([0.7, torch.nan])

    def gradient(rows):
        weights = {"weight": torch.ones(1, 1, requires_grad=True)}
        return torch.autograd.grad(bnn.log_joint(weights, x[:rows], y[:rows]), weights["weight"])

    torch.testing.assert_close(gradient(2), gradient(1))


def test_large_counts_that_the_net_has_not_reached_get_a_warning():
    x, y = torch.randn(40, 3), torch.poisson(torch.full((40,), 8000.0))
    net = nn.Linear(3, 1)
    with pytest.warns(UserWarning, match="Add the log of their mean"):
        bk.train(bk.lift(net, likelihood=Poisson()), (x, y), epochs=5, progress=False)
    net.weight.data.zero_()
    net.bias.data.fill_(np.log(8000))
    bk.train(bk.lift(net, likelihood=Poisson()), (x, y), epochs=5, init="net", progress=False)


def test_a_negative_scale_is_refused_even_if_torch_has_stopped_validating(monkeypatch):
    monkeypatch.setattr(td.Distribution, "_validate_args", False)
    bnn = bk.lift(nn.Linear(3, 1), likelihood=Custom(lambda f: td.Normal(f, -f.abs())))
    with pytest.raises(ValueError, match=r"scale.*softplus"):
        bk.sgmcmc(bnn, (torch.randn(4, 3), COUNTS))
