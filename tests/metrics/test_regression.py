import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import simpson
from scipy.stats import norm

from bnnkit import metrics


def test_one_gaussian_matches_closed_forms():
    rng = np.random.default_rng(0)
    mean, std, y = rng.normal(size=50), rng.uniform(0.5, 2, 50), rng.normal(size=50)
    z = (y - mean) / std
    crps = std * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)
    for m, s, t in [(mean, std, y), (mean[:, None], std, y), (mean, pd.Series(std), y[:, None])]:
        assert metrics.rmse(m, t) == pytest.approx(np.sqrt(np.mean((y - mean) ** 2)))
        assert metrics.gaussian_nll(m, s, t) == pytest.approx(-norm.logpdf(y, mean, std).mean())
        assert metrics.coverage(m, s, t, level=0.6) == np.mean(abs(z) <= norm.ppf(0.8))
        assert metrics.crps(m, s, t) == pytest.approx(crps.mean())


@pytest.mark.parametrize("draws", [3, 150])
def test_crps_matches_its_defining_integral(draws):
    # With 150 draws the first two rows take the route by nodes and the last the route by pairs.
    rng = np.random.default_rng(0)
    mean = rng.normal(size=(draws, 3)) * [0.1, 1.0, 8.0]
    std, y = rng.uniform(0.3, 0.6, (draws, 3)), np.array([0.2, -3.0, 1.0])

    def integral(row):
        def cdf(x):
            return norm.cdf(x[:, None], mean[:, row], std[:, row]).mean(1)

        left, right = np.linspace(-35, y[row], 4001), np.linspace(y[row], 35, 4001)
        return simpson(cdf(left) ** 2, x=left) + simpson((1 - cdf(right)) ** 2, x=right)

    assert metrics.crps(mean, std, y) == pytest.approx(np.mean([*map(integral, range(3))]), 1e-7)


def test_a_mixture_averages_densities_not_their_logs():
    expected = -np.log((norm.pdf(0, 0, 1) + norm.pdf(0, 5, 2)) / 2)
    assert metrics.gaussian_nll([[0.0], [5.0]], [[1.0], [2.0]], [0.0]) == pytest.approx(expected)
    assert metrics.gaussian_nll([0.0], 1.0, [100.0]) == pytest.approx(-norm.logpdf(100))


@given(st.integers(0, 10**6), st.integers(1, 80), st.floats(1e-4, 1e4), st.floats(-1e3, 1e3))
def test_scores_follow_the_units_of_y(seed, draws, scale, shift):
    rng = np.random.default_rng(seed)
    mean, y = rng.normal(size=(draws, 5, 2)), rng.normal(size=(5, 2))
    plain, moved = (mean, 1.5, y), (mean * scale + shift, 1.5 * scale, y * scale + shift)
    assert metrics.crps(*moved) / scale == pytest.approx(metrics.crps(*plain))
    nll = metrics.gaussian_nll(*plain)
    assert metrics.gaussian_nll(*moved) - np.log(scale) == pytest.approx(nll)
    assert metrics.coverage(*moved) == metrics.coverage(*plain)


@pytest.mark.parametrize(
    ("mean", "std", "y", "message"),
    [
        ([0.0, 1.0], 0.0, [0.0, 1.0], "std must be positive"),
        ([0.0, 1.0], [1.0, 1.0, 1.0], [0.0, 1.0], "std has shape"),
        ([0.0, 1.0], 1.0, [0.0], "lengths differ"),
        ([0.0, np.nan], 1.0, [0.0, 1.0], "mean has NaN in row 1"),
        ([], 1.0, [], "mean is empty"),
    ],
)
def test_bad_input_is_refused(mean, std, y, message):
    with pytest.raises(ValueError, match=message):
        metrics.crps(mean, std, y)
