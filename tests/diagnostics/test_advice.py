"""Whatever fails together, a report sends lr one way only, and each failure keeps a remedy."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from bnnkit.diagnostics.assess import _CONSTANT, _CYCLICAL
from bnnkit.diagnostics.causes import with_causes
from bnnkit.diagnostics.dynamics import Dynamics, Settling
from bnnkit.diagnostics.mixing import Quantities, measure_mixing
from bnnkit.diagnostics.temperature import measure_temperatures
from bnnkit.diagnostics.verdict import Status, judge

NOISE = np.random.default_rng(0).standard_normal((4, 25, 1))


def unmixed(kinetic=1.0, configurational=1.0, advice=_CYCLICAL):
    """Chains that disagree, which alone asks for a higher lr."""
    apart = NOISE + 5 * np.arange(4)[:, None, None]
    mixing = measure_mixing(Quantities(["potential"], apart, np.zeros(1)))
    readings = {"kinetic": kinetic + NOISE / 100, "configurational": configurational + NOISE / 100}
    return judge(mixing, measure_temperatures(readings, {"weight": 100}, 1.0), advice)


def dynamics(fault=None, heat=1.0, inflation=0.0, headroom=None, acceptance=None):
    settling = Settling(None, 1.0, 0.5, -1.0, 0.1, 2.0, fault)
    return Dynamics(settling, heat, 0.1, inflation, headroom, acceptance)


def directions(found):
    text = " ".join(found.reasons + found.warnings).lower()
    return {way for way in ("raise", "lower") if f"{way} lr" in text}


@pytest.mark.parametrize(
    ("temperatures", "records", "expected"),
    [
        ({}, {}, {"raise"}),
        ({"configurational": 0.3}, {}, {"raise"}),
        ({"configurational": 3.0}, {}, {"lower"}),
        ({"configurational": 0.3}, {"heat": 3.0}, {"lower"}),
        ({}, {"heat": 1.25}, {"lower"}),  # only a warning
        ({}, {"fault": "reheated"}, {"lower"}),
        ({}, {"inflation": 1.0}, {"lower"}),
        ({"configurational": 3.0}, {"headroom": 100.0}, {"raise"}),
        ({"kinetic": 0.5}, {}, set()),  # "no option will help"
    ],
)
def test_the_cause_decides_which_way_lr_goes(temperatures, records, expected):
    assert directions(with_causes(unmixed(**temperatures), dynamics(**records))) == expected


@pytest.mark.parametrize("advice", [_CYCLICAL, _CONSTANT], ids=["cyclical", "constant"])
def test_no_faults_together_give_conflicting_advice_or_none(advice):
    faults = None, "early draws", "reheated"
    records = list(itertools.product(faults, (1.0, 3.0), (0.0, 1.0), (None, 100.0), (None, 0.1)))
    for temperatures in itertools.product((0.5, 1.0, 2.0), repeat=2):
        before = unmixed(*temperatures, advice)
        for record in records:
            found = with_causes(before, dynamics(*record))
            assert len(directions(found)) <= 1, found.reasons
            failures = [f for f in found.findings if f.status == Status.FAILED]
            assert all(f.remedies or "no option will help" in f.fact for f in failures)


def test_a_sampler_without_momenta_or_lr_is_told_of_neither():
    mixing = unmixed().mixing
    readings = measure_temperatures({"configurational": 1 + NOISE / 100}, {"weight": 100}, 1.0)
    found = with_causes(judge(mixing, readings, _CYCLICAL), dynamics(heat=None), has_lr=False)
    assert (found.verdict, directions(found)) == ("not converged", set())


def test_too_long_a_step_that_no_option_sets_names_the_other_sampler():
    found = with_causes(unmixed(), dynamics(inflation=1.0), has_lr=False)
    assert found.reasons[0].endswith('. Pass sampler="langevin".')


def test_the_remedies_that_are_left_read_as_a_sentence():
    assert unmixed().reasons[0].endswith(". Run more epochs per cycle, or raise lr.")
    heated = with_causes(unmixed(), dynamics(heat=3.0))
    assert heated.reasons[0].endswith(". Lower lr, lower momentum, or use a larger batch_size.")
    assert heated.reasons[1].endswith(". Run more epochs per cycle.")


@pytest.mark.parametrize(("error", "warns"), [(0.1, True), (0.3, False)])
def test_heat_that_chance_explains_gives_no_warning(error, warns):
    found = with_causes(unmixed(), replace(dynamics(heat=1.25), minibatch_error=error))
    assert any("may bias" in warning for warning in found.warnings) == warns
