"""`until` and `max_time`, on a clock that only steps move."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import bnnkit as bk
from benchmarks.convergence import slow
from bnnkit.mcmc import looks
from bnnkit.mcmc.recovery import Recovery
from bnnkit.run import checkpoint, driver, progress
from bnnkit.schedules import Constant, Cyclical
from bnnkit.storage import checkpoint_files

X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1)
PRECISION = X.T @ X / 0.25 + torch.eye(3)
MEAN, SD = PRECISION.inverse() @ X.T @ Y / 0.25, PRECISION.inverse().diagonal().sqrt()


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A step takes `per_step` seconds. Ctrl-C comes once the time is `ctrl_c`."""
    clock, advance = SimpleNamespace(now=0.0, per_step=1e-3, ctrl_c=float("inf")), Recovery.advance

    def timed(self, block):
        if clock.now >= clock.ctrl_c:
            clock.ctrl_c = float("inf")
            raise KeyboardInterrupt
        clock.now += clock.per_step * len(block.steps)
        return advance(self, block)

    monkeypatch.setattr(Recovery, "advance", timed)
    monkeypatch.setattr("os.fsync", lambda _: None)
    for module in (checkpoint, driver, progress, looks):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def sample(**options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Linear(3, 1, bias=False)
    bnn = bk.lift(net, bk.priors.Gaussian(1.0), bk.likelihoods.Gaussian(std=0.5))
    return bk.sgmcmc(bnn, (X, Y), **{"seed": 0, "progress": False, "compile": True} | options)


def assert_exact(samples):
    """A run that only just passes has about a third of its draws' worth."""
    weights = samples.weights["weight"][:, samples.draws_per_cycle - 1 :: samples.draws_per_cycle]
    weights = weights.reshape(-1, 3)
    error = (3 / len(weights)) ** 0.5
    assert ((weights.mean(0) - MEAN) / SD).abs().max() < 4 * error
    assert (weights.std(0) / SD - 1).abs().max() < 4 * error / 2**0.5


@pytest.mark.parametrize(("budget", "per_step"), [(3, 1e-3), (30, 1e-3), (150, 1e-3), (600, 0.5)])
def test_max_time_is_kept_and_used(clock, budget, per_step):
    clock.per_step = per_step
    samples = sample(max_time=budget)
    assert 0.85 * budget < clock.now <= 1.02 * budget
    assert (samples.settings["stopped"], samples.interrupted) == ("max_time", False)
    assert samples.schedule.total_epochs * per_step > 0.4 * budget
    assert samples.schedule.total_draws == samples.draws
    if per_step < 0.5:
        assert_exact(samples)


def test_max_time_only_cuts_a_given_schedule_and_more_time_finishes_it(clock, tmp_path):
    options = {"schedule": Cyclical(30, 200), "checkpoint": tmp_path / "run"}
    cut = sample(max_time=4, **options)
    assert 0 < cut.draws < 25
    before = clock.now
    assert sample(max_time=4, **options).draws == cut.draws
    assert clock.now == before
    whole = sample(max_time=100, **options)
    assert (whole.draws, whole.settings["stopped"]) == (25, "the schedule ended")
    assert torch.equal(whole.weights["weight"][:, : cut.draws], cut.weights["weight"])
    assert clock.now < 7


@pytest.mark.parametrize("schedule", [None, Cyclical(30, 500), Constant(5000)])
def test_too_little_time_for_a_draw_gives_the_chains_positions(clock, schedule, caplog):
    samples = sample(max_time=0.004, schedule=schedule)
    assert (samples.chains, samples.draws) == (4, 1)
    assert "before its first draw" in caplog.text
    assert bk.diagnose(samples, (X, Y)).verdict == "not assessed"


@pytest.mark.parametrize(
    "fault",
    [{"schedule": Cyclical(8, 300)}, {"lr": 1e-7, "schedule": Constant(600)}],
    ids=["few draws", "short step"],
)
def test_until_ends_at_the_exact_posterior(fault, monkeypatch):
    monkeypatch.setattr(looks, "_MARGIN", 1.0)  # which costs one healthy run in ten another round
    samples = sample(until="converged", **fault)
    assert samples.settings["stopped"] == bk.diagnose(samples, (X, Y)).verdict == "converged"
    assert (samples.settings["rounds"] == 1) == ("lr" not in fault)  # More draws keep the old ones.
    assert "stopped: converged" in repr(samples)
    assert_exact(samples)


def test_until_sees_one_slow_direction_that_r_hat_on_outputs_misses(monkeypatch):
    found = slow(34, None)
    assert (found["stopped"], found["false"]) == ("converged", False)
    monkeypatch.setattr(looks, "_MOST_AUTOCORRELATION", 1.0)
    assert slow(34, None)["false"]


def test_until_goes_on_from_a_plain_checkpoint_and_through_ctrl_c(clock, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_files, "_PART_BYTES", 200)
    options = {"lr": 1e-7, "schedule": Cyclical(24, 50), "checkpoint": tmp_path / "a" / "run"}
    sample(**options)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    began = clock.now
    whole = sample(until="converged", **options)
    assert whole.settings["rounds"] > 1
    took, options["checkpoint"] = clock.now - began, tmp_path / "b" / "run"
    clock.ctrl_c = clock.now + 0.7 * took
    assert sample(until="converged", **options).interrupted
    for _ in range(2):
        before, resumed = clock.now, sample(until="converged", **options)
        assert torch.equal(resumed.weights["weight"], whole.weights["weight"])
        assert resumed.settings == whole.settings
    assert clock.now == before


def test_the_isokinetic_sampler_takes_a_goal_advice_and_a_checkpoint(clock, tmp_path):
    options = {"sampler": "isokinetic", "momentum": 0.0, "schedule": Cyclical(24, 1, burn_in=0)}
    step = bk.diagnose(sample(**options), (X, Y)).next_step
    assert step["sampler"] == "isokinetic"
    assert bk.diagnose(sample(**step), (X, Y)).verdict == "converged"
    began, options["until"] = clock.now, "converged"
    whole = sample(**options)
    assert (whole.settings["stopped"], whole.settings["rounds"] > 1) == ("converged", True)
    assert_exact(whole)
    clock.ctrl_c = clock.now + 0.7 * (clock.now - began)
    assert sample(checkpoint=tmp_path / "run", **options).interrupted
    resumed = sample(checkpoint=tmp_path / "run", **options)
    assert torch.equal(resumed.weights["weight"], whole.weights["weight"])
    began = clock.now
    assert_exact(sample(sampler="isokinetic", max_time=10))
    assert 8.5 < clock.now - began <= 10.2


def test_until_stops_early_when_the_time_cannot_suffice(clock, caplog):
    samples = sample(until="converged", max_time=12, lr=1e-7, schedule=Cyclical(24, 300))
    assert samples.settings["stopped"].startswith("max_time cannot suffice")
    assert "cannot suffice" in caplog.text
    assert clock.now < 9


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"until": "done"}, "until must be one of"),
        ({"max_time": 0}, "max_time must be positive"),
        ({"until": "converged", "chains": 1}, "at least 2 chains"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        sample(**options)


def test_until_is_isokinetic_on_full_batches_unless_a_checkpoint_was_not(tmp_path):
    net = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 1))
    bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian(std=2.0))

    def sampler(**options):
        options |= {"schedule": Cyclical(24, 20), "seed": 0, "progress": False, "compile": True}
        return bk.sgmcmc(bnn, (X, Y), **options).settings.get("sampler", "langevin")

    goal = {"until": "converged", "max_time": 2}
    assert sampler(checkpoint=tmp_path / "plain") == "langevin"
    assert sampler(checkpoint=tmp_path / "plain", **goal) == "langevin"
    assert sampler(batch_size=6, **goal) == sampler(lr=0.01, **goal) == "langevin"
    assert sampler(**goal) == "isokinetic"
