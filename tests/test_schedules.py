import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bnnkit.schedules import Constant, Cyclical


@given(st.integers(1, 8), st.integers(10, 30), st.floats(0, 0.6), st.integers(1, 4))
def test_cycles_explore_then_sample_up_to_their_last_step(cycles, epochs, explore, draws):
    schedule = Cyclical(cycles, epochs, explore=explore, draws=draws)
    steps, length = list(schedule.steps(per_epoch=2)), 2 * epochs
    kept = [t for t, step in enumerate(steps) if step.keep]
    assert len(kept) == schedule.total_draws == (cycles - cycles // 6) * draws
    assert all(steps[t].noisy for t in kept)
    assert kept[draws - 1 :: draws] == [(c + 1) * length - 1 for c in range(cycles // 6, cycles)]
    assert sum(not step.noisy for step in steps) == cycles * math.floor(explore * length)
    assert [steps[t].lr_factor for t in (0, epochs)] == pytest.approx([1, 0.5])


def test_constant_draws_are_evenly_spaced_after_the_burn_in():
    steps = list(Constant(10, draws=4, burn_in=2).steps(per_epoch=3))
    assert [t for t, step in enumerate(steps) if step.keep] == [11, 17, 23, 29]


def test_a_burn_in_that_leaves_nothing_is_refused():
    with pytest.raises(ValueError, match="discards all 3 cycles"):
        Cyclical(3, 10, burn_in=3)
