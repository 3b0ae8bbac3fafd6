import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bnnkit.diagnostics.mixing import Quantities, measure_mixing
from bnnkit.diagnostics.temperature import OVERALL, measure_temperatures
from bnnkit.diagnostics.verdict import Advice, judge

SIZES = {"0.weight": 600, "0.bias": 50, "2.weight": 50, "2.bias": 1}
ADVICE = Advice(too_cold=("COLD",), too_hot=("HOT",))


def exact_readings(seed=0, chains=4, draws=25, correlation=0.0):
    """For a centred Gaussian at T = 1, both thermometers read χ²(d) / d."""
    noise = np.random.default_rng(seed).standard_normal((2, chains, draws, len(SIZES)))
    for t in range(1, draws):
        noise[:, :, t] = (
            correlation * noise[:, :, t - 1] + (1 - correlation**2) ** 0.5 * noise[:, :, t]
        )
    size = np.array(list(SIZES.values()))
    kinetic, configurational = stats.chi2.ppf(stats.norm.cdf(noise), size) / size
    return {"kinetic": kinetic, "configurational": configurational}


def diagnose(readings, target=1.0):
    chains, draws, _ = readings["kinetic"].shape
    mixed = np.random.default_rng(0).standard_normal((chains, draws, 1))
    mixing = measure_mixing(Quantities(["potential"], mixed, np.zeros(1)))
    return judge(mixing, measure_temperatures(readings, SIZES, target), ADVICE)


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_exact_readings_pass_95_times_in_100(correlation):
    runs = (exact_readings(seed, correlation=correlation) for seed in range(100))
    assert sum(measure_temperatures(run, SIZES, 1.0).table["ok"].all() for run in runs) >= 95


def test_the_margin_grows_with_autocorrelation():
    # The error of a mean grows by sqrt((1 + r) / (1 - r)) = 3; its estimate is good to about 10%.
    independent, correlated = (
        measure_temperatures(exact_readings(draws=1000, correlation=r), SIZES, 1.0).table
        for r in (0.0, 0.8)
    )
    row = ("kinetic", "0.weight")
    assert correlated.loc[row, "error"] / independent.loc[row, "error"] == pytest.approx(3, rel=0.3)


def test_the_overall_reading_weighs_tensors_by_size():
    reading = np.broadcast_to([1.0, 2.0], (2, 5, 2))
    table = measure_temperatures({"kinetic": reading}, {"a": 3, "b": 1}, 0.5).table
    assert table.loc[("kinetic", OVERALL), "ratio"] == 2.5


@pytest.mark.parametrize(
    ("kind", "factor", "fix"),
    [("configurational", 0.25, "COLD."), ("kinetic", 0.8, "COLD."), ("kinetic", 1.2, "HOT.")],
)
def test_a_wrong_temperature_fails_though_rhat_passes(kind, factor, fix):
    readings = exact_readings()
    assert diagnose(readings).verdict == "converged"
    readings[kind] *= factor
    result = diagnose(readings)
    assert result.verdict == "not converged"
    assert len(result.reasons) == 1
    assert kind in result.reasons[0]
    assert result.reasons[0].endswith(fix)


def test_one_cold_tensor_fails_and_is_named():
    readings = exact_readings()
    readings["configurational"][..., 2] *= 0.25
    result = diagnose(readings)
    assert result.verdict == "not converged"
    assert "'2.weight'" in result.reasons[0]


@given(target=st.floats(1e-4, 10))
def test_readings_are_relative_to_the_target(target):
    readings = {kind: target * values for kind, values in exact_readings().items()}
    assert diagnose(readings, target).verdict == "converged"
    assert diagnose(readings, 2 * target).verdict == "not converged"


@pytest.mark.parametrize(
    ("chains", "draws", "verdict"),
    [
        (1, 50, "not converged"),
        (4, 10, "not assessed"),
        (4, 2, "not assessed"),
        (1, 1, "not assessed"),
    ],
)
def test_a_cold_run_that_rhat_cannot_judge(chains, draws, verdict):
    readings = exact_readings(chains=chains, draws=draws)
    assert diagnose(readings).verdict == "not assessed"
    result = diagnose(readings, target=4.0)
    assert result.verdict == verdict
    assert ("too cold" in " ".join(result.reasons + result.warnings)) == (draws > 1)


def test_a_reading_too_noisy_to_fail_says_so():
    readings = exact_readings()
    readings["configurational"] += 10 * np.random.default_rng(1).standard_normal((4, 25, 1))
    assert any("too noisy" in text for text in diagnose(readings).warnings)


def test_a_reading_that_passes_only_by_its_error_says_so():
    readings = exact_readings()
    assert not any("too noisy" in text for text in diagnose(readings).warnings)
    noise = 0.5 * np.random.default_rng(1).standard_normal((4, 25, 1))
    readings["configurational"] += noise - noise.mean() - 0.3
    result = diagnose(readings)
    assert result.verdict == "converged"
    assert any("too noisy" in text for text in result.warnings)
