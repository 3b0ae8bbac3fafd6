"""Starting a process costs seconds, so each test makes the most of the ones that it has."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor

import distributed
import loky
import pandas as pd
import psutil
import pytest
import torch

from bnnkit.lab import worker
from tests.lab.problems import BASELINE, PRIORS, SAMPLER, prior_draws, results, stored, sweep

GRID = {"grid": {"temperature": [0.1, 1.0]}, "baseline": BASELINE}


def assert_same(study, other):
    pd.testing.assert_frame_equal(results(study), results(other), check_exact=True)


@pytest.fixture(scope="module")
def serial():
    return sweep(method=SAMPLER, **GRID)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    folder = str(tmp_path_factory.mktemp("dask"))
    with (
        distributed.LocalCluster(n_workers=2, local_directory=folder, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


class Witness:
    """SAMPLER, with a line in a file for each time that a process unpacks it."""

    def __init__(self, path):
        self.path = path

    def __setstate__(self, state):
        vars(self).update(state)
        with self.path.open("a") as file:
            print(os.getpid(), file=file)

    def __call__(self, bnn, train, **options):
        return SAMPLER(bnn, train, **options)


class Counting(Executor):
    def __init__(self, inner):
        self.inner, self.parcels = inner, 0

    def submit(self, function, *arguments):
        self.parcels += any(isinstance(argument, bytes) for argument in arguments)
        return self.inner.submit(function, *arguments)


def test_threads_give_the_serial_table_and_copy_nothing(serial, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert_same(sweep(method=Witness(tmp_path / "log"), executor=pool, **GRID), serial)
        assert_same(sweep(repeats=4, executor=pool), sweep(repeats=4))
    assert not (tmp_path / "log").exists()


def test_dask_gives_the_serial_table_and_each_worker_the_job_once(client, serial, tmp_path):
    assert_same(sweep(method=Witness(tmp_path / "log"), executor=client, **GRID), serial)
    unpacked = (tmp_path / "log").read_text().split()
    assert len(unpacked) == len(set(unpacked)) > 0
    held = client.run(lambda dask_worker: [type(p).__name__ for p in dask_worker.plugins.values()])
    assert not any("_Supply" in names for names in held.values())


def test_any_executor_gives_the_serial_table_without_the_job_in_every_cell(client):
    def method(bnn, train, seed):
        time.sleep(0.05)
        return prior_draws(bnn, train, seed)

    executor = Counting(client.get_executor(pure=False))
    assert_same(sweep(method=method, repeats=8, executor=executor), sweep(method=method, repeats=8))
    assert 0 < executor.parcels <= 8  # 2 if each goes to the worker that asked, of 16 cells


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_on_a_worker_reaches_the_caller_and_is_not_stored(error, client, tmp_path):
    def method(bnn, train, seed):
        raise error

    with pytest.raises(error):
        sweep(method=method, executor=client, out=tmp_path)
    assert not stored(tmp_path)


def test_a_killed_dask_worker_loses_no_finished_cell(client, tmp_path):
    driver = os.getpid()

    def method(bnn, train, seed):
        if seed == 2 and os.getpid() != driver and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return prior_draws(bnn, train, seed)

    options = {"priors": {"Laplace": PRIORS["Laplace"]}, "method": method, "repeats": 4}
    assert_same(sweep(executor=client, **options), sweep(**options))
    assert (tmp_path / "killed").exists()


SCRIPT = """
import os, signal, time
import torch
import bnnkit as bk

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(3, 2)

    def forward(self, x):
        return self.head(x.sin() if "sin" in {"sin", "cos", "tan"} else x)

def method(bnn, train, seed):
    if os.environ.get("TROUBLE"):
        if seed == 1 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        if seed == 4:
            time.sleep(600)
    schedule = bk.schedules.Cyclical(2, 3)
    return bk.sgmcmc(bnn, train, seed=seed, schedule=schedule, lr=0.01, compile=False)

def run(**options):
    torch.manual_seed(0)
    x = torch.randn(16, 3)
    data = x, (x[:, 0] > 0).long()
    priors = {"Laplace": bk.priors.Laplace()}
    options |= {"method": method, "repeats": 5, "baseline": False, "progress": False}
    return bk.sweep(Net(), data, data, priors=priors, **options)
"""


def _wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_plain_script_outlives_a_worker_and_resumes_after_it_is_killed(tmp_path, ran):
    (tmp_path / "script.py").write_text(SCRIPT + "run(out='.', workers=2)\n")
    environment = os.environ | {"TROUBLE": "1", "PYTHONHASHSEED": "1"}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, env=environment) as driver:
        try:
            _wait_until(lambda: len(stored(tmp_path)) == 4 or driver.poll() is not None)
            workers = psutil.Process(driver.pid).children(recursive=True)
        finally:
            driver.kill()
    assert (tmp_path / "killed").exists()
    assert workers
    _wait_until(lambda: not any(map(_is_alive, workers)))

    notebook = {"__name__": "__main__"}
    exec(SCRIPT, notebook)
    resumed = notebook["run"](out=tmp_path, workers=1)
    assert [labels["repeat"] for labels in ran] == [4]
    assert_same(resumed, notebook["run"](workers=1))


class StandIn(ThreadPoolExecutor):
    """For a pool of one process, whose death is a BrokenExecutor."""

    def __init__(self, workers, **options):
        super().__init__(workers)

    def shutdown(self, kill_workers):
        super().shutdown()


def test_a_cell_that_kills_every_worker_is_named_once_the_rest_are_stored(
    tmp_path, monkeypatch, ran
):
    def method(bnn, train, seed):
        if seed == 0:
            raise BrokenExecutor
        return prior_draws(bnn, train, seed)

    monkeypatch.setattr(loky, "ProcessPoolExecutor", StandIn)
    options = {"priors": {"Laplace": PRIORS["Laplace"]}, "repeats": 4, "workers": 2}
    with pytest.raises(BrokenExecutor, match=r"repeat=0.*fewer workers"):
        sweep(method=method, out=tmp_path, **options)
    assert (len(ran), len(stored(tmp_path))) == (5, 3)
    assert_same(sweep(**options), sweep(**options | {"workers": 1}))


def test_workers_of_a_machine_take_different_gpus(tmp_path, monkeypatch):
    seats = [worker.claim_number(tmp_path) for _ in range(3)]
    monkeypatch.setattr(worker, "count_gpus", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", lambda index: f"cuda:{index}")
    chosen = []
    for seat in seats:
        monkeypatch.setattr(worker, "_own_number", lambda seat=seat: seat)
        chosen.append(worker.own_gpu())
    assert chosen == ["cuda:0", "cuda:1", "cuda:0"]
    seats[1][1].release()
    assert worker.claim_number(tmp_path)[0] == 1
