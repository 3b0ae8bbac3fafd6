"""Rules of CUDA, cuDNN and MPS that the CPU does not have, and the choice between devices."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical

import bnnkit as bk
from bnnkit.lab import executors
from bnnkit.lab.plan import Cell
from bnnkit.mcmc.defaults import default_schedule
from bnnkit.run.context import start_run
from bnnkit.runtime import without_cudnn
from tests.architectures import dense, example
from tests.devices.methods import QUIET, STEPPING
from tests.devices.simulator import DEVICE, simulated_device


class Tagger(nn.Module):
    """An embedding, which is frozen, before a recurrent layer."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 2).requires_grad_(False)
        self.rnn = nn.LSTM(2, 3, batch_first=True)

    def forward(self, x):
        return self.rnn(self.embed(x))[0][:, -1]


class Table(nn.Module):
    """Each column has its own number of categories, which `look_up` reads."""

    def __init__(self, look_up, sizes=(9, 3)):
        super().__init__()
        self.look_up = look_up
        self.tables = nn.ParameterList(torch.randn(size, 3) for size in sizes)

    def forward(self, x):
        return sum(self.look_up(x[:, at], table) for at, table in enumerate(self.tables))


def test_the_simulator_keeps_these_rules():
    with simulated_device():
        outputs = nn.LSTM(1, 1).to(DEVICE).eval()(torch.ones(1, 1, device=DEVICE))[0]
        with pytest.raises(RuntimeError, match="training mode"):
            outputs.sum().backward()
        for place in (1, 0):
            with pytest.raises(RuntimeError, match="device-side assert"):
                outputs[torch.tensor([place])]
    with simulated_device(has_float64=False), pytest.raises(TypeError, match="float64"):
        torch.ones(1, device=DEVICE).double()


@pytest.mark.parametrize("method", ["sgmcmc", "mean field", "train"])
def test_a_frozen_embedding_before_a_recurrent_layer(method, device):
    x, y = torch.randint(5, (6, 2)), torch.arange(6) % 3
    fit = STEPPING[method](bk.lift(Tagger()), (x, y), device=device, compile=False)
    assert fit.predict(x, draws=2).probs.isfinite().all()


@pytest.mark.filterwarnings("ignore:The net looks untrained")
def test_laplace_on_a_recurrent_layer_leaves_cudnns_settings_alone(device, request):
    x, y, bnn = torch.randint(5, (3, 2)), torch.arange(3), bk.lift(Tagger().double())
    convolutions = torch.backends.cudnn.conv
    request.addfinalizer(
        partial(setattr, convolutions, "fp32_precision", convolutions.fp32_precision)
    )
    convolutions.fp32_precision = "ieee"
    options = {"structure": "diag", "subset": "all", "tune": None, **QUIET}
    ours, cpus = (bk.guides.laplace(bnn, (x, y), device=d, **options) for d in (device, "cpu"))
    torch.testing.assert_close(ours.output_moments(x), cpus.output_moments(x))
    assert torch.backends.cudnn.enabled
    assert convolutions.fp32_precision == "ieee"


def test_cudnn_comes_back_when_the_last_thread_leaves():
    first, second = without_cudnn(), without_cudnn()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert not torch.backends.cudnn.enabled
    second.__exit__(None, None, None)
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize(
    "look_up",
    [
        nn.functional.embedding,
        lambda index, table: table[index],
        lambda index, table: table.index_select(0, index),
        lambda index, table: table.gather(0, index[:, None].expand(-1, 3)),
    ],
)
def test_an_index_out_of_range_is_refused_and_the_device_lives_on(look_up, device):
    x, y = torch.tensor([[0, 0], [8, 1], [1, 2], [2, 2], [3, 3]]), torch.arange(5) % 3
    bnn, options = bk.lift(Table(look_up)), {"device": device, "compile": False}
    with pytest.raises(ValueError, match=r"cannot run on .*out of"):
        STEPPING["train"](bnn, (x, y), **options)
    assert STEPPING["train"](bnn, (x[:4], y[:4]), **options).bnn.device == device


def test_a_one_row_embedding_can_be_saved(device, tmp_path):
    net, x = nn.Sequential(nn.Embedding(1, 3), nn.Flatten()), torch.zeros(4, 1, dtype=torch.int64)
    fit = STEPPING["train"](bk.lift(net), (x, torch.arange(4) % 3), device=device, compile=False)
    fit.save(tmp_path / "fit.safetensors")
    loaded = bk.load(tmp_path / "fit.safetensors", net.to(device))
    torch.testing.assert_close(loaded.predict(x).probs, fit.predict(x).probs)


def test_a_likelihood_that_lacks_the_stored_targets_is_refused(device, tmp_path):
    def lifted(classes):
        law = bk.likelihoods.Custom(lambda f: Categorical(logits=f[:, :classes]))
        return bk.lift(nn.Linear(4, 9).to(device), likelihood=law)

    data = torch.randn(4, 4), torch.arange(4)
    fit = STEPPING["train"](lifted(9), data, compile=False)
    fit.save(tmp_path / "fit.safetensors")
    with pytest.raises(ValueError, match="other densities"):
        bk.load(tmp_path / "fit.safetensors", lifted(1))
    assert bk.load(tmp_path / "fit.safetensors", lifted(9)).bnn.device == device


@pytest.mark.parametrize("method", ["sgmcmc", "train", "swag"])
def test_a_small_dense_net_stays_on_the_cpu(method, device):
    net, x, y = example("dense")
    fits = [STEPPING[method](bk.lift(net), (x, y), device=place) for place in (None, "cpu")]
    assert fits[0].settings["device"] == "cpu"
    assert torch.equal(*(fit.predict(x, draws=2, seed=0).draws for fit in fits))


@pytest.mark.parametrize("why", ["wide", "no stack", "no compiler", "it is there"])
def test_other_nets_go_to_the_gpu(why, device, monkeypatch):
    net, x, y = example("in place" if why == "no stack" else "dense", rows=300)
    if why == "wide":
        net = nn.Sequential(nn.Linear(4, 6000), nn.Linear(6000, 3))
    if why == "no compiler":
        monkeypatch.setenv("CXX", "/missing/c++")
    bnn = bk.lift(net.to(device) if why == "it is there" else net)
    fit = bk.train(bnn, (x, y), epochs=1, batch_size=150, compile=False, **QUIET)
    assert fit.bnn.device == device


@pytest.mark.parametrize("net", [None, nn.Linear(4, 1)])
def test_estimators_and_linear_models_stay_in_the_kernel(net, device):
    x = np.random.default_rng(0).normal(size=(40, 4))
    options = {"schedule": bk.schedules.Constant(4, draws=2, burn_in=0), "compile": True}
    model = bk.BNNRegressor(net=net, random_state=0, options=options).fit(x, x.sum(1))
    assert model.posterior_.settings["gradient"] == "C++ kernel"


def test_the_default_schedule_is_that_of_the_cpu(device):
    schedules, (_, x, y) = [], example("dense")
    for place in ("cpu", device):
        with start_run(bk.lift(dense()), (x, y), device=place) as run:
            schedules.append(default_schedule(run))
    assert schedules[0] == schedules[1]
    assert schedules[0].epochs > 1000  # which nets outside the kernel get


def test_a_checkpoint_of_the_cpu_goes_on_there(device, tmp_path):
    net, x, y = example("normalised")
    options = {"compile": False, "checkpoint": tmp_path / "run.safetensors"}
    STEPPING["train"](bk.lift(net), (x, y), device="cpu", **options)
    assert STEPPING["train"](bk.lift(net), (x, y), **options).bnn.device.type == "cpu"


@pytest.mark.parametrize(
    ("is_usable", "asked", "workers"), [(True, None, 2), (True, "cpu", 5), (False, None, 5)]
)
def test_a_sweep_has_a_worker_for_each_gpu_that_it_will_use(is_usable, asked, workers, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_usable)
    monkeypatch.setattr(executors.loky, "cpu_count", lambda: 5)
    job = SimpleNamespace(cells=[Cell({}, None, bk.sgmcmc, {"device": asked}, 0)] * 9)
    assert executors.default_workers(job) == workers


def test_a_net_on_a_device_without_float64_is_fitted_on_the_cpu(tmp_path):
    net, x, y = example("dense")
    expected = STEPPING["sgmcmc"](bk.lift(net), (x, y)).predict(x).probs
    with simulated_device(has_float64=False):
        net, x, y = net.to(DEVICE), x.to(DEVICE), y.to(DEVICE)
        fit = STEPPING["sgmcmc"](bk.lift(net), (x, y))
        fit.save(tmp_path / "fit.safetensors")
        prediction = bk.load(tmp_path / "fit.safetensors", net).predict(x)
        assert torch.equal(prediction.probs, expected)
        assert bk.evaluate(prediction, y) == bk.evaluate(prediction, y.cpu())
        with pytest.raises(ValueError, match=r'lacks float64.*Try "cpu"'):
            STEPPING["sgmcmc"](bk.lift(net), (x, y), device=DEVICE)
