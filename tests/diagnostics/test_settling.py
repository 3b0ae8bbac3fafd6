"""The settling test, on profiles from a chain that relaxes at a known rate."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bnnkit.diagnostics.dynamics import measure_settling

DIGITS = np.array([-7.8, -9.3, -9.0, -6.9, -5.2, -3.6, -2.1, -1.0, -0.33, -0.05])
LR = (1 + np.cos(np.pi * (np.arange(1000) + 0.5) / 1000)) / 2


def measure(shape, seed=0, *, epochs=100, explore=0.0, earlier=None, **options):
    """Four chains of 25 cycles with that mean profile, whose draws have an sd of 7."""
    rng = np.random.default_rng(seed)
    draws = rng.normal(size=(4, 25, 1))
    profile = shape + 0.5 * draws + 0.5 * rng.normal(size=(4, 25, len(shape)))
    if earlier is not None:
        draws = np.concatenate([earlier + rng.normal(size=draws.shape), draws], axis=-1)
    return measure_settling(
        7 * profile - 300,
        7 * draws - 300,
        epochs=epochs,
        explore=explore,
        is_minibatch=True,
        **options,
    )


def relaxing(rate, *, heat=0.0, reheat_to=None):
    """dL/dt = -rate lr (L + heat lr) in its steady cycle: the profile, and the draw's true bias."""
    level = 0.0
    for _ in range(20):
        level, path = level if reheat_to is None else reheat_to, []
        for lr in LR:
            level -= rate * lr * (level + heat * lr) / len(LR)
            path.append(level)
    return np.reshape(path, (10, -1)).mean(1) - level, level


@pytest.mark.parametrize(
    "shape", [0 * DIGITS, DIGITS, 30 * DIGITS], ids=["flat", "digits", "large"]
)
def test_a_sag_that_follows_the_step_passes(shape):
    assert sum(measure(shape, seed).fault is not None for seed in range(40)) <= 1


@pytest.mark.parametrize(
    ("rate", "options", "fault"),
    [
        (2, {"reheat_to": -60}, "cooling"),
        (30, {"reheat_to": -60}, None),
        (2, {"heat": 40}, "lagging"),
        (400, {"heat": 3}, None),
    ],
)
def test_it_fails_where_the_draws_are_biased(rate, options, fault):
    shape, bias = relaxing(rate, **options)
    assert abs(bias) < 0.25 if fault is None else abs(bias) > 5
    assert measure(shape).fault == fault


def test_a_sag_fails_once_it_raises_inferred_noise_by_a_twentieth():
    # The earlier half of this profile lies 53 nats below the draws.
    assert measure(DIGITS, noisy_targets=500).fault == "reheated"
    assert measure(DIGITS, noisy_targets=5000).fault is None


def test_only_the_time_after_exploring_counts():
    assert measure(np.array([1, 3, 4, 4, 4, 1, 0, 0, 0, 0]), explore=0.5).fault is None
    assert measure(np.array([1, 3, 4, 4, 4, 3, 2, 1.5, 1, 0.2]), explore=0.5).fault == "recovering"


def test_draws_from_the_hot_part_of_a_cycle():
    assert measure(DIGITS, earlier=-0.5).fault is None
    assert measure(10 * DIGITS, earlier=-5.0).fault == "early draws"


@given(st.integers(3, 60))
def test_each_part_has_the_mean_lr_of_its_epochs(epochs):
    parts = min(10, epochs)
    steps = (1 + np.cos(np.pi * (np.arange(100 * epochs) + 0.5) / (100 * epochs))) / 2
    expected = [part.mean() for part in np.array_split(steps.reshape(epochs, -1), parts)]
    settling = measure(-20 * np.array(expected), epochs=epochs)
    np.testing.assert_allclose(settling.table["lr"], expected, atol=1e-4)
    assert settling.fault is None


def test_too_little_to_compare():
    assert measure(np.zeros(2), epochs=2) is None
    frozen = np.ones((4, 25, 10))
    assert (
        measure_settling(frozen, frozen[..., :1], epochs=10, explore=0, is_minibatch=False) is None
    )
