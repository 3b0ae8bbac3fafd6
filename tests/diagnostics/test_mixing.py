import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bnnkit.diagnostics.mixing import GLOBALS, Mixing, Quantities, measure_mixing, rhat_limits
from bnnkit.diagnostics.verdict import Advice, judge

ADVICE = Advice(drifting=("DRIFT",), disagreeing=("DISAGREE",), more_draws="MORE.")


def named(count):
    return [*GLOBALS, *(f"probe {i}" for i in range(count))][:count]


def diagnose(values, resolution=0.0):
    count = values.shape[-1]
    return judge(
        measure_mixing(Quantities(named(count), values, np.full(count, resolution))), None, ADVICE
    )


def normal(chains=4, draws=50, count=40, seed=0):
    return np.random.default_rng(seed).standard_normal((chains, draws, count))


def autoregressive(noise, correlation):
    values = noise.copy()
    for t in range(1, values.shape[1]):
        values[:, t] = correlation * values[:, t - 1] + np.sqrt(1 - correlation**2) * noise[:, t]
    return values


def reference_rhat(values):
    """Vehtari et al. (2021), for all quantities at once, and so fast enough for many repeats."""
    m = values.shape[1] // 2
    halves = np.concatenate([values[:, :m], values[:, -m:]])
    pooled = halves.reshape(-1, values.shape[-1])
    scores = stats.norm.ppf((np.arange(1, len(pooled) + 1) - 3 / 8) / (len(pooled) + 1 / 4))

    def of(pooled):
        z = scores[pooled.argsort(0).argsort(0)].reshape(halves.shape)
        return np.sqrt((m - 1) / m + z.mean(1).var(0, ddof=1) / z.var(1, ddof=1).mean(0))

    return np.maximum(of(pooled), of(np.abs(pooled - np.median(pooled, axis=0))))


def test_rhat_matches_the_formula():
    values = normal(draws=51, count=10) * np.array([1, 1, 1, 2])[:, None, None]
    rhat = diagnose(values).mixing.summary["r_hat"]
    # The two draws next to the median tie when folded, and the reference does not average ties.
    np.testing.assert_allclose(rhat, reference_rhat(values), atol=2e-3)


def test_ess_matches_that_of_an_autoregression():
    # ESS = n (1 - 0.5) / (1 + 0.5). One estimate is off by about 8%, the mean of 40 by 1.3%.
    summary = diagnose(autoregressive(normal(draws=1000), 0.5)).mixing.summary
    assert summary["ess_bulk"].mean() == pytest.approx(4000 / 3, rel=0.06)
    assert summary["ess_bulk"].mean() < summary["ess_tail"].mean() < 4000


@pytest.mark.parametrize(
    ("draws", "limits"), [(25, (1.140, 1.256)), (50, (1.064, 1.113)), (250, (1.05, 1.10))]
)
def test_limits_have_their_tabulated_values(draws, limits):
    assert rhat_limits(4, draws, 1000) == pytest.approx(limits, abs=6e-4)


@pytest.mark.parametrize(
    ("chains", "draws", "count"),
    [(2, 20, 4), (2, 20, 1000), (4, 25, 20), (4, 25, 1000), (8, 60, 60)],
)
def test_independent_draws_pass_95_times_in_100(chains, draws, count):
    names, passed = named(count), 0
    for seed in range(100):
        values = normal(chains, draws, count, seed)
        summary = pd.DataFrame({"r_hat": reference_rhat(values), "ess_bulk": chains * draws}, names)
        traces = dict(zip(names, np.moveaxis(values, -1, 0), strict=True))
        mixing = Mixing(summary, traces, [], chains, draws)
        passed += judge(mixing, None, ADVICE).verdict == "converged"
    assert passed >= 95


def stuck(values):
    values[2] = values[2, :1]


def shifted(values):
    values[2] += 1


def wide(values):
    values[2] *= 3


def drifting(values):
    values += np.linspace(0, 2, values.shape[1])[:, None]


def sluggish(values):
    values[:] = autoregressive(values, 0.9)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (stuck, "Chain 2 never moves"),
        (shifted, "DISAGREE."),
        (wide, "R-hat is above"),
        (drifting, "DRIFT."),
        (sluggish, "R-hat is above"),
    ],
)
def test_faulty_chains_fail(fault, words):
    values = normal()
    assert diagnose(values).verdict == "converged"
    fault(values)
    result = diagnose(values)
    assert result.verdict == "not converged"
    assert words in " ".join(result.reasons)


def test_one_bad_quantity_in_a_hundred_fails_and_is_named():
    values = normal(count=100)
    values[0, :, 50] += 2
    result = diagnose(values)
    assert result.verdict == "not converged"
    assert "probe 47" in result.reasons[0]


@pytest.mark.parametrize(
    ("name", "verdict"), [("log_prior", "not converged"), ("probe 7", "converged")]
)
def test_a_global_is_held_to_the_tighter_limit(name, verdict):
    mixing = diagnose(normal()).mixing
    mixing.summary.loc[name, "r_hat"] = np.mean(mixing.limits)
    assert judge(mixing, None, ADVICE).verdict == verdict


def test_many_slightly_high_probes_fail():
    mixing = diagnose(normal()).mixing
    mixing.summary.loc[["probe 1", "probe 2", "probe 3"], "r_hat"] = np.mean(mixing.limits)
    assert "for 3 of 40 quantities" in judge(mixing, None, ADVICE).reasons[0]


def test_a_constant_is_set_apart_and_a_frozen_quantity_fails():
    values = normal(count=3)
    values[..., 0] = 7.0
    result = diagnose(values)
    assert (result.verdict, result.mixing.constants) == ("converged", 1)
    assert "log_likelihood" not in result.mixing.summary.index

    values[..., 1] = np.arange(4)[:, None]
    result = diagnose(values)
    assert result.verdict == "not converged"
    assert result.mixing.summary.loc["log_prior", "r_hat"] == np.inf


def test_rounding_noise_is_not_variation():
    values = normal(count=4)
    step = np.spacing(np.float32(7))
    values[..., 3] = 7 + step * np.arange(4)[:, None]
    assert diagnose(values).verdict == "not converged"
    assert diagnose(values, resolution=step).verdict == "converged"
    assert diagnose(1 + 0 * values).verdict == "not assessed"


@given(draws=st.integers(1, 400), jump=st.floats(0, 5))
def test_one_chain_is_never_converged(draws, jump):
    values = normal(1, draws, count=3)
    values[:, draws // 2 :] += jump
    result = diagnose(values)
    assert result.verdict == "not assessed"
    assert len(result.reasons) == 1


@given(chains=st.integers(2, 5), draws=st.integers(1, 19))
def test_short_chains_are_not_assessed(chains, draws):
    result = diagnose(normal(chains, draws, count=3))
    assert result.verdict == "not assessed"
    assert f"this run has {draws}. MORE." in result.reasons[0]


@given(scale=st.floats(1e-30, 1e30), order=st.permutations(range(4)))
def test_units_and_the_order_of_chains_do_not_matter(scale, order):
    values = normal(count=3)
    columns = ["r_hat", "ess_bulk", "ess_tail"]
    np.testing.assert_allclose(
        diagnose(scale * values[order]).mixing.summary[columns],
        diagnose(values).mixing.summary[columns],
        rtol=2e-3,  # Rounding can break the tie of the two draws next to the median.
    )


def test_low_ess_warns_without_changing_the_verdict():
    result = diagnose(normal(2, 20))
    assert result.verdict == "converged"
    assert "effective sample size" in result.warnings[0]
    assert diagnose(normal()).warnings == []
