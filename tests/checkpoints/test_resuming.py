"""The oracle throughout is the same call without a checkpoint."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bnnkit as bk
from bnnkit.files import read_stored
from bnnkit.mcmc.samplers.langevin import Langevin
from bnnkit.run import checkpoint
from bnnkit.run.context import start_run
from bnnkit.storage import checkpoint_files
from bnnkit.storage.state import capture, decode, restore
from tests.checkpoints.runs import (
    Constant,
    Counter,
    Cyclical,
    assert_same,
    ctrl_c,
    data,
    fit,
    jitter,
    model,
    sample,
    swag,
    train,
)

NORMED, DROPPING = model(nn.BatchNorm1d(4), nn.Tanh()), model(nn.Tanh(), nn.Dropout(0.3))
EXPLORING = Cyclical(3, 4, explore=0.3, draws=2, burn_in=1)
# Each is (the run, a word in the path of its gradient, from how many places it is resumed).
RUNS = {
    "kernel": (partial(sample, compile=True, lr=None, schedule=EXPLORING), "C++", 6),
    "traced": (partial(sample, compile="auto"), "traced", 2),
    "kernel and augment": (partial(sample, compile=True, lr=None, augment=jitter), "C++", 6),
    "constant": (partial(sample, schedule=Constant(6, draws=5), refresh=4), "loop", 3),
    "metropolis": (
        partial(sample, compile=True, metropolis=True, lr=None, schedule=EXPLORING),
        "C++",
        6,
    ),
    "batch norm and augment": (partial(sample, NORMED, augment=jitter), "loop", 3),
    "svi": (partial(fit, NORMED, augment=jitter), "loop", 4),
    "svi, averaged": (partial(fit, schedule=Constant(10), lr=0.01, chains=1), "loop", 3),
    "svi, low rank": (partial(fit, guide=bk.guides.low_rank, chains=1), "loop", 3),
    "svi, rank 1": (partial(fit, guide=bk.guides.rank1, chains=1), "loop", 3),
    "train": (partial(train, DROPPING, optimizer="sgd"), "loop", 4),
    "train, traced": (partial(train, DROPPING, compile="auto"), "traced", 2),
    "swag": (partial(swag, NORMED), "loop", 6),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_from_anywhere_to_the_very_same_result(name, history):
    run, way, places = RUNS[name]
    expected = run()
    assert way in expected.settings["gradient"]
    recorded, copies = history(run)
    assert_same(recorded, expected)
    unfinished = len(copies) - 2
    for place in {unfinished * (i + 1) // places - 1 for i in range(places)} | {-1}:
        assert_same(run(checkpoint=copies[place]), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.usefixtures("at_every_milestone")
def test_twenty_kills_lose_only_the_cycle_in_flight(path, monkeypatch):
    monkeypatch.setattr(checkpoint_files, "_PART_BYTES", 1000)
    context, cycles = multiprocessing.get_context("fork"), 60
    batches = context.RawValue("q", 0)

    def count(x, generator):
        batches.value += 1
        return x

    run = partial(sample, augment=count, schedule=Cyclical(cycles, 1, burn_in=0), chains=1)
    expected = run()
    batches.value, began = 0, time.process_time()
    with mock.patch.object(
        Langevin, "final_diagnostics", return_value={}
    ):  # so that all batches belong to a cycle
        run()
    seconds, per_cycle = (time.process_time() - began) / cycles, batches.value // cycles
    moments = random.Random(0)

    def saved():
        state = read_stored(path).header["state"]["parts"] if path.exists() else None
        return state["chains"]["parts"]["draws"] if state else 0

    for _ in range(20):
        before, batches.value = saved(), 0
        child = context.Process(target=partial(run, checkpoint=path))
        child.start()
        enough = moments.randint(1, 2 * per_cycle)
        while batches.value < enough and child.is_alive():
            time.sleep(0.0005)
        time.sleep(moments.random() * seconds)  # so that some land in a write
        if child.is_alive():
            os.kill(child.pid, signal.SIGKILL)
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        assert saved() >= min(cycles, before + batches.value // per_cycle - 1)
    assert saved() > 0
    assert_same(run(checkpoint=path), expected)
    assert not list(path.parent.rglob("*.partial"))


@pytest.mark.parametrize("run", [sample, fit, train, swag])
def test_a_finished_run_takes_no_step_and_brings_its_seed(run, path):
    first = run(checkpoint=path, seed=None, augment=Counter())
    content, counter = path.read_bytes(), Counter()
    assert_same(run(checkpoint=path, seed=None, augment=counter), first)
    assert (counter.count, path.read_bytes()) == (0, content)
    assert_same(run(seed=first.settings["seed"], augment=counter), first)


@pytest.mark.parametrize("run", [sample, fit])
def test_more_cycles_extend_a_run_and_keep_its_burn_in(run, path):
    run(checkpoint=path, schedule=Cyclical(6, 1), augment=Counter())
    rest, whole = Counter(), Counter()
    expected = run(schedule=Cyclical(12, 1, burn_in=1), augment=whole)
    for _ in range(2):
        assert_same(run(checkpoint=path, schedule=Cyclical(12, 1), augment=rest), expected)
    assert 0 < rest.count <= whole.count - 6 * 3  # three batches a cycle
    with pytest.raises(ValueError, match="burn_in is 1 there and 3 here"):
        run(checkpoint=path, schedule=Cyclical(18, 1, burn_in=3), augment=rest)
    with pytest.raises(ValueError, match="cycles is 12 there and 6 here"):
        run(checkpoint=path, schedule=Cyclical(6, 1), augment=rest)


def test_the_default_schedule_is_extended_by_one_option(path):
    run = partial(bk.sgmcmc, model(), data(4), chains=1, seed=0, progress=False)
    first = run(checkpoint=path)
    cycles = read_stored(path).header["run"]["schedule"]["cycles"]
    longer = run(checkpoint=path, cycles=cycles + 7)
    assert longer.draws == first.draws + 7 * first.draws_per_cycle
    assert torch.equal(longer.weights["0.weight"][:, : first.draws], first.weights["0.weight"])
    with pytest.raises(ValueError, match="cycles=9 needs a Cyclical schedule"):
        run(schedule=Constant(10), cycles=9)


@pytest.mark.parametrize("method", ["sgmcmc", "svi"])
def test_a_trial_shorter_than_the_default_burn_in_runs_and_is_extended(method, path):
    start = model() if method == "sgmcmc" else bk.guides.mean_field(model())
    run = partial(getattr(bk, method), start, data(4), chains=1, seed=0, progress=False)
    first = run(checkpoint=path, cycles=1)
    assert run(checkpoint=path, cycles=2).draws == 2 * first.draws
    with pytest.raises(ValueError, match="burn_in=2 discards all 2 cycles"):
        run(schedule=Cyclical(6, 1, burn_in=2), cycles=2)
    with pytest.raises(ValueError, match="cycles must be at least 1"):
        run(cycles=0)


def test_a_script_may_build_its_net_anew(path):
    def anew():
        return bk.lift(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)))

    assert_same(sample(anew(), checkpoint=path), sample(anew(), checkpoint=path))
    path.unlink()
    first = fit(anew(), checkpoint=path)
    with pytest.warns(UserWarning, match="started from other weights"):
        assert_same(fit(anew(), checkpoint=path), first)


@pytest.mark.usefixtures("at_every_milestone")
def test_a_dataset_whose_transform_ignores_the_seed_is_still_recognised(path):
    x, y = data()
    own = random.Random(0)

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return len(y)

        def __getitem__(self, row):
            return x[row] + own.random(), y[row]

    first = sample(rows=Noisy(), checkpoint=path)
    assert_same(sample(rows=Noisy(), checkpoint=path), first)
    y[0] = 1 - y[0]
    with pytest.raises(ValueError, match="the data's targets"):
        sample(rows=Noisy(), checkpoint=path)


@pytest.mark.usefixtures("at_every_milestone")
@pytest.mark.parametrize("run", [partial(sample, NORMED), fit])
def test_large_draws_are_written_once(run, path, monkeypatch):
    monkeypatch.setattr(checkpoint_files, "_PART_BYTES", 800)
    run = partial(run, schedule=Cyclical(9, 1, burn_in=0))
    expected = run(augment=(counter := Counter()))
    assert run(checkpoint=path, augment=Counter(counter.count * 3 // 5, ctrl_c)).interrupted
    folder = path.with_name(f"{path.name}.draws")
    written = {part: part.read_bytes() for part in folder.iterdir()}
    for _ in range(2):
        assert_same(run(checkpoint=path, augment=counter), expected)
    assert all(part.read_bytes() == content for part, content in written.items())
    assert sum(t.nbytes for n, t in read_stored(path).tensors.items() if "newest" in n) < 800
    min(written).write_bytes(max(folder.iterdir()).read_bytes())
    with pytest.raises(ValueError, match=r"00000\.safetensors, which is missing or of another"):
        run(checkpoint=path, augment=counter)


@pytest.mark.parametrize(
    ("step", "write", "is_milestone", "steps_per_write"),
    [(1, 1 / 64, True, 1), (1 / 64, 1 / 64, True, 4), (2, 8, True, 1), (1, 1 / 64, False, 5)],
)
def test_how_often_it_writes(step, write, is_milestone, steps_per_write, path, monkeypatch):
    clock, writes = SimpleNamespace(now=0.0, steps=0), []

    def slow_write(*_):
        clock.now += write
        writes.append(clock.steps)

    monkeypatch.setattr(checkpoint, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(checkpoint_files.CheckpointFiles, "write", slow_write)
    saved = checkpoint.Checkpoint(path, "test")
    with start_run(model(), data()) as run:
        saved.begin(run, {}, None)
        saved.track(None, str)
        saved.resume()
        for clock.steps in range(20):
            clock.now += step
            saved.offer(is_milestone)
    assert {b - a for a, b in itertools.pairwise(writes)} == {steps_per_write}


TENSORS = st.lists(st.integers(0, 2), max_size=2).map(lambda shape: torch.rand(shape))
STATES = st.recursive(
    TENSORS | st.integers() | st.floats(allow_nan=False) | st.none(),
    lambda part: (
        st.lists(part, max_size=3)
        | st.dictionaries(st.sampled_from(["tensor", "parts", "stacked"]), part)
    ),
)


@given(STATES)
def test_any_state_comes_back(state):
    tensors = {}
    record = capture(state, "state", tensors)
    found = restore(None, decode(record, tensors, torch.device("cpu")))
    assert repr(found) == repr(state)
