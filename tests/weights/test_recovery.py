import math
from collections import Counter

import numpy as np
import pytest
from scipy import special, stats
from torch import nn

import bnnkit as bk
from bnnkit.weights import fit_priors, weight_statistics
from tests.oracles import STANDARD_ERRORS
from tests.weights.planting import holding, matern, matern_filters


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def row_of(values, kind=None):
    return weight_statistics(holding(values, kind)).loc["weight"]


def assert_within_fisher_error(found, planted, information):
    errors = np.sqrt(np.linalg.inv(information).diagonal())
    assert (errors < 0.03 * np.maximum(1, np.abs(planted))).all(), "the test has no power"
    np.testing.assert_array_less(np.abs(np.subtract(found, planted)), STANDARD_ERRORS * errors)


@pytest.mark.parametrize(("df", "scale"), [(1.5, 0.01), (3.0, 0.05), (6.0, 40.0)])
def test_planted_degrees_of_freedom_are_recovered(rng, df, scale):
    values = scale * rng.standard_t(df, (200, 200))
    prior = fit_priors(holding(values))["weight"]
    # The Fisher information in (df, log scale), from Lange, Little and Taylor (1989).
    trigammas = special.polygamma(1, df / 2) - special.polygamma(1, (df + 1) / 2)
    by_df = trigammas / 4 - (df + 5) / (2 * df * (df + 1) * (df + 3))
    mixed = -2 / ((df + 1) * (df + 3))
    information = values.size * np.array([[by_df, mixed], [mixed, 2 * df / (df + 3)]])
    found = prior.df, math.log(prior.scale)
    assert_within_fisher_error(found, (df, math.log(scale)), information)


@pytest.mark.parametrize(
    ("kernel", "lengthscale", "kind"),
    [
        ((3, 3), 1.0, None),
        ((2, 3), 4.0, None),
        ((5,), 0.7, None),
        ((2, 2, 3), 2.0, None),
        ((3, 1), 1.5, nn.ConvTranspose2d),
    ],
)
def test_planted_lengthscales_are_recovered(rng, kernel, lengthscale, kind):
    layer = holding(matern_filters(rng, (64, 64, *kernel), lengthscale, std=0.1), kind)
    prior = fit_priors(layer)["weight"]
    # For N(0, Σ) the information is tr(Σ⁻¹ ∂Σ Σ⁻¹ ∂Σ) / 2, here in log lengthscale and log std.
    correlation, derivative = matern(kernel, lengthscale)
    slopes = np.linalg.solve(correlation, derivative), 2 * np.eye(len(correlation))
    information = 64**2 * np.array([[np.trace(a @ b) / 2 for a in slopes] for b in slopes])
    found = np.log([prior.lengthscale, prior.std])
    assert_within_fisher_error(found, np.log([lengthscale, 0.1]), information)


def test_the_marginal_statistics_match_scipy(rng):
    values = 0.2 * rng.standard_t(4, 3000) + 0.01
    row = row_of(values.reshape(30, 100))
    assert row["mean"] == pytest.approx(values.mean())
    assert row["kurtosis"] == pytest.approx(stats.kurtosis(values))
    assert row["gain"] == pytest.approx(row["spread"] / math.sqrt(2 / 100))
    for name, law in {
        "gaussian": stats.norm,
        "laplace": stats.laplace,
        "student_t": stats.t,
    }.items():
        fitted = law.fit(values, floc=0)
        assert row[f"log_lik_{name}"] == pytest.approx(law.logpdf(values, *fitted).mean(), abs=1e-7)
    assert (row["df"], 0, row["scale"]) == pytest.approx(fitted, rel=1e-3)  # SciPy's tolerance
    assert row["spread"] == pytest.approx(stats.norm.fit(values, floc=0)[1])


def test_the_matern_likelihood_matches_scipy(rng):
    values = matern_filters(rng, (20, 10, 2, 3), 2.0)
    row, prior = row_of(values), fit_priors(holding(values))["weight"]
    law = stats.multivariate_normal(cov=prior.std**2 * matern((2, 3), prior.lengthscale)[0])
    expected = law.logpdf(values.reshape(-1, 6)).sum() / values.size
    assert row["log_lik_matern"] == pytest.approx(expected, abs=1e-6)  # the prior is rounded
    pairs = [(values[..., 0, :], values[..., 1, :]), (values[..., :-1], values[..., 1:])]
    first, second = (np.concatenate([pair[i].ravel() for pair in pairs]) for i in (0, 1))
    assert row["tap_correlation"] == pytest.approx(
        2 * first @ second / (first**2 + second**2).sum()
    )


LAWS = {
    "gaussian": lambda rng, shape: rng.normal(size=shape),
    "laplace": lambda rng, shape: rng.laplace(size=shape),
    "student_t": lambda rng, shape: rng.standard_t(3, shape),
    "matern": lambda rng, shape: matern_filters(rng, shape, 1.0),
}


@pytest.mark.parametrize("family", LAWS)
def test_each_family_is_told_from_the_others_and_lifts_with_its_likelihood(rng, family):
    values = 0.1 * LAWS[family](rng, (32, 32, 3, 3))
    # The table leaves out values that count as zeros, and log_prior does not.
    layer = holding(np.where(abs(values) < 1e-6, 1e-6, values))
    row = weight_statistics(layer).loc["weight"]
    assert row["family"] == family
    bnn = bk.lift(layer, fit_priors(layer))
    per_weight = bnn.log_prior(bnn.net_weights()).item() / layer.weight.numel()
    assert per_weight == pytest.approx(row[f"log_lik_{family}"], abs=1e-6)


def test_chance_rarely_picks_a_richer_family(rng):
    # The rate is 0.3% in 1,500 simulated layers, so five of 90 come once in 60,000 runs. With no
    # penalty it is 65%.
    shapes = [(2, 1, 3, 3), (4, 2, 3, 3), (16, 8, 3, 3)] * 30
    net = nn.ModuleList(holding(rng.normal(size=shape)) for shape in shapes)
    assert Counter(map(type, fit_priors(net).values()))[bk.priors.Gaussian] > len(shapes) - 5


def test_light_tails_reach_the_bound_that_means_gaussian(rng):
    row = row_of(rng.uniform(-1, 1, (50, 50)))
    assert (row["df"], row["family"]) == (pytest.approx(100), "gaussian")


@pytest.mark.parametrize(
    ("kind", "correlated", "free"),
    [(nn.Conv1d, "input", "output"), (nn.ConvTranspose1d, "output", "input")],
)
def test_correlated_units_are_found_on_the_right_side(rng, kind, correlated, free):
    # Each slice of the first dimension shares a term, which gives any two of the second a
    # correlation of 0.3. Its estimate has an sd of 0.21 sqrt(2 / 2000) = 0.007.
    shared = rng.normal(size=(1000, 1, 2))
    row = row_of(0.3**0.5 * shared + 0.7**0.5 * rng.normal(size=(1000, 100, 2)), kind)
    assert row[f"{correlated}_correlation"] == pytest.approx(0.3, abs=STANDARD_ERRORS * 0.007)
    assert row[f"{free}_correlation"] != pytest.approx(0.3, abs=STANDARD_ERRORS * 0.007)


def test_independent_filters_show_no_correlation_between_units(rng):
    # Smooth filters of unequal scale, whose raw correlations are about 0.15. A mean over P pairs
    # of squares near c has an sd of c sqrt(2 / P).
    values = matern_filters(rng, (100, 100, 3, 3), 10.0) * rng.uniform(0, 1, (100, 100, 1, 1))
    raw = np.corrcoef(values.reshape(100, -1))[np.triu_indices(100, 1)] ** 2
    most = math.sqrt(STANDARD_ERRORS * raw.mean() * math.sqrt(2 / raw.size))
    assert row_of(values)[["input_correlation", "output_correlation"]].max() < most
