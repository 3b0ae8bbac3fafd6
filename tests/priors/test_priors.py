import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.gaussian_process.kernels import Matern as MaternKernel
from torch import nn

import bnnkit as bk
from bnnkit.priors import Gaussian, Laplace, Matern, StudentT

LAWS = [
    (Gaussian(0.3), stats.norm(scale=0.3)),
    (Laplace(0.3, gain=2), stats.laplace(scale=0.6 / math.sqrt(2))),
    (StudentT(3, std=0.3), stats.t(3, scale=0.3 / math.sqrt(3))),
    (StudentT(5, scale=0.2), stats.t(5, scale=0.2)),
    (StudentT(1, scale=0.2), stats.cauchy(scale=0.2)),
]


def site_of(layer, prior):
    return bk.lift(layer.double(), prior).sites["weight"]


def matern_covariance(kernel, nu, lengthscale):
    taps = np.stack(np.meshgrid(*map(np.arange, kernel), indexing="ij"), -1).reshape(
        -1, len(kernel)
    )
    return MaternKernel(lengthscale, nu=nu)(taps)


@pytest.mark.parametrize(("prior", "law"), LAWS)
def test_density_and_draws_match_scipy(prior, law):
    site = site_of(nn.Linear(100, 200), prior)
    draw = site.sample()
    assert site.log_prob(draw).item() == pytest.approx(law.logpdf(draw).sum(), rel=1e-12)
    # With 20,000 draws this catches a scale that is 7% off, and fails by chance once in 10,000.
    assert stats.kstest(draw.flatten(), law.cdf).pvalue > 1e-4


@given(
    kernel=st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple),
    nu=st.sampled_from([0.5, 1.5, 2.5]),
    lengthscale=st.floats(0.3, 3),
    groups=st.sampled_from([1, 2]),
)
def test_matern_density_matches_scikit_learn(kernel, nu, lengthscale, groups):
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(kernel) - 1](2, 4, kernel, groups=groups)
    site = site_of(layer, Matern(nu, lengthscale, std=0.7))
    law = stats.multivariate_normal(cov=0.49 * matern_covariance(kernel, nu, lengthscale))
    draw = site.sample()
    expected = law.logpdf(draw.reshape(-1, math.prod(kernel))).sum()
    assert site.log_prob(draw).item() == pytest.approx(expected, rel=1e-7, abs=1e-7)


def test_matern_draws_have_its_covariance():
    filters = site_of(nn.Conv2d(200, 200, (2, 3)), Matern(1.5, std=1.0)).sample().view(-1, 6)
    error = (filters.T @ filters / len(filters)).numpy() - matern_covariance((2, 3), 1.5, 1.0)
    assert np.abs(error).max() < 4.5 * math.sqrt(2 / len(filters))


def test_matern_gives_other_tensors_the_gaussian_and_needs_a_filter():
    sites = bk.lift(nn.Conv1d(2, 2, 3), Matern(gain=2)).sites
    assert sites["bias"].prior == Gaussian(gain=2)
    with pytest.raises(ValueError, match="meets no filter"):
        bk.lift(nn.Linear(2, 2), Matern())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Gaussian(0), "std must be positive"),
        (lambda: Laplace(gain=math.nan), "gain must be positive"),
        (lambda: Gaussian(center="mean"), "center must be one of"),
        (lambda: StudentT(2), "Give scale="),
        (lambda: StudentT(std=1, scale=1), "not both"),
        (lambda: Matern(nu=1), "nu must be one of"),
        (lambda: bk.lift(nn.Conv2d(1, 1, 7), Matern(2.5, 1e4)), "identical to rounding"),
    ],
)
def test_senseless_options_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
