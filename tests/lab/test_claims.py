"""The intervals between priors, against closed forms and over fresh data sets."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from bnnkit.lab import noise
from bnnkit.lab.held_out import HeldOut
from tests.lab.exact import PLANTED, TOO_NARROW, TOO_WIDE, Problem, claim_rates, study_of

ROWS, TRAIN_ROWS = 200, 400
SPREAD = stats.norm.ppf((np.arange(ROWS) + 0.5) / ROWS)  # symmetric, so that no skew widens it
TRIALS = 150
MOST_FALSE = 0.05 + 2.5 * math.sqrt(0.05 * 0.95 / TRIALS)


def fit(nll=1.0, spread=0.0, chains=(), weights=None, train_rows=TRAIN_ROWS):
    return HeldOut(spread * SPREAD - nll, weights, [nll + each for each in chains], train_rows)


def margins(study):
    row = study.differences.iloc[0]
    return row["high"] - row["difference"], row["high_given_train"] - row["difference"]


def of_table(nll, temperatures=None, **options):
    """From NLLs [priors, temperatures, repeats], with a little noise in each row."""
    random = np.random.default_rng(0)
    fits = [
        None if np.isnan(each) else HeldOut(random.normal(-each, 0.01, ROWS), None, [], TRAIN_ROWS)
        for each in nll.ravel()
    ]
    return study_of(fits, "ABC"[: len(nll)], temperatures, nll.shape[2], **options)


@pytest.mark.parametrize(
    "problem",
    [
        replace(TOO_WIDE, test=1000),
        replace(TOO_NARROW, folds=3),
        replace(TOO_NARROW, priors=3, test=30),
        Problem(weight=0, train=1000, repeats=1, chains=4),
    ],
    ids=["test set", "folds", "three priors", "one repeat"],
)
def test_equally_good_priors_rarely_get_a_claim(problem):
    assert claim_rates(problem, TRIALS)[0] < MOST_FALSE


@pytest.mark.parametrize("options", [{"test": 1000}, {"folds": 3}])
def test_the_held_out_rows_alone_would_claim_far_too_often(options, monkeypatch):
    monkeypatch.setattr(noise, "_TRAIN_FACTOR", 0)
    monkeypatch.setattr(noise, "_FOLDS_FACTOR", 0)
    assert claim_rates(replace(TOO_NARROW, **options), 60)[0] > 0.15


@pytest.mark.parametrize("folds", [None, 5])
def test_a_planted_better_prior_is_found(folds):
    assert claim_rates(replace(PLANTED, folds=folds), 40)[1] >= 0.8


@pytest.mark.parametrize(("repeats", "chains"), [(1, 4), (2, 4), (2, 0), (4, 0)])
def test_where_only_the_seed_matters_the_rate_is_nearly_spent(repeats, chains):
    """An interval that was too wide would show too. A score here is a mean over the chains."""
    random, trials, claims = np.random.default_rng(0), 1000, 0

    def fits():
        each = random.normal(size=(repeats, chains or 1))
        rest = (each.sum(1, keepdims=True) - each) / max(1, chains - 1) - each.mean(1)[:, None]
        return [[fit(e.mean(), 0, r[:chains])] for e, r in zip(each, rest, strict=True)]

    for _ in range(trials):
        gap, found = noise.paired(fits(), fits())
        claims += abs(gap) > found.margin(0.025)
    error = 3 * math.sqrt(0.05 * 0.95 / trials)
    assert (0.005 if repeats > 1 and chains else 0.05 - error) < claims / trials < 0.05 + error


def test_the_interval_is_a_paired_t_interval_widened_for_the_training_rows():
    others = [fit(1.06, 0.3)] * 2  # a gap between the two margins, 0.051 and 0.072
    study = study_of([fit(), fit(), *others, *others], "ABC", repeats=2)
    plain = stats.ttest_rel(others[0].log_density, fit().log_density)
    half = np.ptp(plain.confidence_interval(1 - 0.05 / 3)) / 2
    assert margins(study) == pytest.approx(
        [half * math.sqrt(1 + 2 * ROWS / TRAIN_ROWS), half], 1e-4
    )
    table = study.differences
    assert (table["prior"] + table["reference"]).tolist() == ["BA", "CA", "CB"]
    assert table["difference"].tolist() == pytest.approx([0.06, 0.06, 0])
    assert table["decided"].tolist() == [False, False, False]
    assert "For these training rows alone" in study.findings[0]


def test_a_rows_weight_counts_in_the_difference_and_in_its_error():
    weights = np.where(np.abs(SPREAD) < 0.5, 1e-9, 7.0)
    kept = SPREAD[weights > 1]
    fits = [fit(weights=weights)] * 2 + [fit(1.1, 0.3, weights=weights)] * 2
    half = stats.t.isf(0.025, len(kept) - 1) * 0.3 * stats.sem(kept)
    assert margins(study_of(fits, "AB", repeats=2))[1] == pytest.approx(half, 1e-4)


def test_folds_double_the_plain_interval():
    fits = [fit(1, spread, train_rows=ROWS) for spread in (0, 0.3) for _ in range(4)]
    half = stats.t.isf(0.025, 2 * ROWS - 1) * 0.3 * stats.sem(np.tile(SPREAD, 2))
    full, given_train = margins(study_of(fits, "AB", repeats=2, folds=2))
    assert full == pytest.approx(2 * half, 1e-4)
    assert math.isnan(given_train)


def test_chains_that_agree_better_than_repeats_are_not_believed():
    chains = 1e-4 * np.arange(4)
    fits = [fit(1, 0, chains), fit(1.1, 0, chains), *[fit(1.5, 0, -chains)] * 2]
    assert margins(study_of(fits, "AB", repeats=2))[0] == pytest.approx(12.706 * 0.05, 1e-3)


@pytest.mark.parametrize(
    ("rival", "pattern", "option"),
    [
        (fit(1.01, 0, [0.01, -0.01, 0, 0]), r"About (\d+) repeats", "repeats"),
        (fit(1.03, 0.3, [1e-6, 0], train_rows=10**5), r"About 5 folds", None),
        (fit(1.03, 0.3, [1e-6, 0], train_rows=1000), r"About ([\d,]+) test rows", "test"),
        (fit(1.01, 0.3, [1e-6, 0]), r"training and ([\d,]+) test rows", "both"),
        (fit(1 + 1e-5, 0.3, [1e-6, 0]), "too small", None),
    ],
)
def test_an_undecided_difference_says_what_would_decide_it(rival, pattern, option):
    study = study_of([fit(1, 0, [0, 1e-6, 0, 0], train_rows=10**5), rival], "AB")
    (test,) = study._found.pairs
    assert re.search(pattern, study.findings[0])
    assert "assumes that it keeps its size" in " ".join(str(study).split())
    if option:
        count = int(re.search(pattern, test.note)[1].replace(",", ""))
        more = {"repeats": {"repeats": count}, "test": {"test": count / ROWS}}
        more["both"] = {"test": count / ROWS, "train": count / ROWS}
        assert 0.5 < test.noise.margin(test.level, **more[option]) / test.difference < 1


def test_planted_effects_are_named_and_only_they():
    nll = np.ones((3, 3, 3))
    nll[1] -= 0.2
    nll[0, 1] -= 0.1
    nll[2, 2] -= 0.1  # a warm effect
    study = of_table(nll, [0.01, 0.1, 1.0])
    best, cold, converged = study.findings
    assert re.match(r"Best prior: B\..*\(interval 0\.\d+ to 0\.1\d+\)", best)
    assert cold.startswith("Cold-posterior effect: A. For A, temperature = 0.1 lowers")
    assert converged == "27 of 27 cells converged."
    decided = study.cooling.query("decided")
    assert decided["prior"].tolist() == ["A", "C", "C"]
    assert decided["difference"].tolist() == pytest.approx([-0.1, 0.1, 0.1], abs=0.005)


def test_a_prior_that_wins_at_one_setting_only_does_not_win_overall():
    nll = np.ones((2, 2, 3))
    nll[0, 0] -= 0.1
    nll[1, 1] -= 0.1
    finding = of_table(nll, [0.1, 1.0]).findings[0]
    assert re.match(r"No prior wins overall.*A at temperature = 0.1; B at", finding)


def test_no_claim_rests_on_unknown_noise():
    nll = np.ones((2, 2, 5)) + np.array([[0.0, 0.5], [0.5, 0.5]])[..., None]
    lost, rival_lost = nll.copy(), nll.copy()
    lost[0, 0, 0] = rival_lost[1, 0, 0] = np.nan
    for table in (nll, rival_lost):
        assert of_table(table, [0.1, 1.0]).findings[0].startswith("Best prior: A")
    for table, reason in ((nll[..., :1], "one repeat and no chains"), (lost, "no result")):
        study = of_table(table, [0.1, 1.0])
        assert [text[:3] for text in study.findings[:2]] == ["No ", "No "]
        row = study.differences.iloc[0]
        assert (math.isnan(row["low"]), row["decided"]) == (True, False)
        assert reason in row["note"]


def test_the_printed_study_carries_the_caveats():
    fits = [fit(1, 0, [0, 1e-3, 0]), fit(2, 0.1, [1e-3, 0, 0])]
    study = study_of(fits, "AB", verdict="not converged")
    study._notes += ["Mind the gap."] * 7
    text = " ".join(str(study).split())
    assert "Best prior: A" in text
    assert text.endswith("page: 2.")
    for caveat in ("2 cells behind it, 2 did not", "independent draws", "chains share", "the gap"):
        assert caveat in text
        assert caveat in study._page()
    assert study.differences[["converged", "cells"]].to_numpy().tolist() == [[0, 2]]


def test_the_plot_shows_the_intervals_against_any_reference():
    study = of_table(np.arange(3.0).repeat(2).reshape(3, 1, 2))
    ax = study.plot_differences("B", Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["A", "C"]
    ends = np.array([bars.get_segments()[0][:, 0] for bars in ax.collections]).reshape(2, 4)
    table = study.differences[["low", "high", "low_given_train", "high_given_train"]].to_numpy()
    np.testing.assert_allclose(ends, [-table[0, [1, 0, 3, 2]], table[2]])
    with pytest.raises(ValueError, match="reference must be one of"):
        study.plot_differences("SGD")
