"""Threads that share one model get the serial results, and leave it as it was."""

import copy
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit import runtime
from tests.architectures import example
from tests.cases.methods import METHODS
from tests.cases.test_state import global_state
from tests.devices.methods import STEPPING


@pytest.fixture
def switching_often(monkeypatch):
    monkeypatch.setattr(runtime, "_TURN_SECONDS", 0.0)
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.filterwarnings("ignore:The net looks untrained")
@pytest.mark.parametrize("frozen", [0, 1], ids=["all random", "fixed trunk"])
def test_eight_threads_that_fit_and_predict_give_the_serial_results(switching_often, frozen):
    net, x, y = example("normalised")
    net[:frozen].requires_grad_(False)
    bnn = bk.lift(net)
    before = copy.deepcopy(bnn.net.state_dict())
    fits = [METHODS[name] for name in ("rank 1", "swag", "dropout")]
    fits += [partial(STEPPING[name], compile=True) for name in ("sgmcmc", "train")]
    fits += [partial(bk.guides.laplace, progress=False, seed=0)]

    def predict(posterior):
        return posterior.predict(x, draws=2 if posterior.method == "SWAG" else 20, seed=1).draws

    tasks = [lambda fit=fit: fit(bnn, (x, y), batch_size=4).sample(2, seed=0) for fit in fits]
    tasks += [partial(predict, fit(bnn, (x, y), batch_size=4)) for fit in fits[1:]] * 4
    tasks = tasks[::2] + tasks[1::2]
    expected, state, filters = [task() for task in tasks], global_state(), list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda task: task(), tasks))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    torch.testing.assert_close(bnn.net.state_dict(), before, rtol=0, atol=0)
    assert not any(layer.training for layer in bnn.net.modules())
    assert (global_state(), warnings.filters) == (state, filters)


def test_predictions_run_side_by_side_and_beside_a_fit():
    _, x, y = example("dense")
    net, barriers = nn.Linear(4, 3), []

    def meet(*_):
        for barrier in barriers:
            barrier.wait(30)

    net.register_forward_hook(meet)
    ensemble = bk.train(bk.lift(net), (x, y), epochs=1, progress=False)
    expected = ensemble.predict(x).draws
    barriers.append(threading.Barrier(4))
    with ThreadPoolExecutor(4) as pool, runtime.seeded(0, x.device):  # as a fit holds it
        state = global_state()
        found = list(pool.map(lambda _: ensemble.predict(x).draws, range(4)))
        assert global_state() == state
    torch.testing.assert_close(found, [expected] * 4, rtol=0, atol=0)


def test_a_long_fit_lets_a_short_one_through(switching_often):
    _, x, y = example("dense")
    bnn, has_begun, is_done = bk.lift(nn.Linear(4, 3)), threading.Event(), threading.Event()

    def until_done(x, generator):
        has_begun.set()
        if is_done.is_set():
            raise InterruptedError
        return x

    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(bk.train, bnn, (x, y), epochs=50_000, augment=until_done, progress=False)
        has_begun.wait()
        bk.train(bnn, (x, y), epochs=2, progress=False)
        is_done.set()
        assert isinstance(long.exception(), InterruptedError)
