"""Nets that change as they run: each chain has its own state, and each draw keeps its chain's."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import bnnkit as bk
from tests.architectures import example
from tests.cases.methods import OVER_WEIGHTS, STEPPERS, assert_same, each, only, predicted
from tests.cases.odd_layers import LateBlock, RunningNorm
from tests.devices.methods import STEPPING

QUIET = {"seed": 0, "progress": False}
CHANGING = {
    "buffer": lambda: RunningNorm(5),
    "buffer in place": lambda: RunningNorm(5, in_place=True),
    "counter": lambda: LateBlock(5),
}


def around(*layers):
    return nn.Sequential(nn.Linear(4, 5), *layers, nn.Tanh(), nn.Linear(5, 3))


@pytest.fixture
def data():
    _, x, y = example("dense")
    return x + 2, y


@pytest.mark.parametrize("name", CHANGING)
def test_training_equals_plain_pytorch_with_a_note(name, data, caplog, monkeypatch, tmp_path):
    net, (x, y) = around(CHANGING[name]()), data
    plain, before = copy.deepcopy(net), copy.deepcopy(net.state_dict())
    steps = bk.schedules.Cyclical.steps
    monkeypatch.setattr(
        bk.schedules.Cyclical, "steps", lambda *a: (s._replace(lr_factor=1.0) for s in steps(*a))
    )
    optimiser = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9)
    for _ in range(20):
        optimiser.zero_grad()
        nn.functional.cross_entropy(plain(x), y).backward()
        optimiser.step()
    expected = plain.eval()(x).detach()

    bnn, options = bk.lift(net), {"optimizer": "sgd", "lr": 0.1, "prior_weight": 0, "init": "net"}
    fit = bk.train(bnn, data, epochs=20, compile=True, **options, **QUIET)
    assert fit.settings["gradient"].startswith("loop (it changes '1.")
    assert ["will take about" in message for message in caplog.messages] == [True]
    bk.train(bnn, (-x, y), epochs=2, **QUIET)
    fit.save(tmp_path / "fit")
    for result in (fit, bk.load(tmp_path / "fit", net)):
        torch.testing.assert_close(result.predict(x).draws[0], expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(fit.net(0)(x), expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(bnn.net.state_dict(), before, rtol=0, atol=0)
    with torch.no_grad():
        centre = bk.guides.laplace(bnn, data, at=fit, progress=False).output_moments(x)[0]
    torch.testing.assert_close(centre, expected, rtol=1e-3, atol=1e-4)


def test_each_member_has_its_own_state(data):
    net, (x, _) = around(RunningNorm(5), LateBlock(5)), data
    fit = bk.train(bk.lift(net), data, members=3, epochs=120, **QUIET)
    for member in map(fit.net, range(3)):
        assert (member[2].steps, member[2].gate) == (120, 0.5)
        torch.testing.assert_close(member[1].mean, member[0](x).mean(0), rtol=0, atol=0.02)


@each(STEPPING)
@pytest.mark.filterwarnings("ignore:Only the")
def test_state_that_changes_in_any_mode_reaches_the_draws_of_every_method(fit, data):
    bnn = bk.lift(around(LateBlock(5, always_counts=True)))
    default, loop = (fit(bnn, data, batch_size=3, compile=c) for c in (True, False))
    assert_same(default, loop, data[0])
    assert_same(default, default, data[0])
    drawn = default.to_module(seed=0)
    assert (drawn[1].gate, bnn.net[1].gate, bnn.net[1].steps) == (0.5, 0.0, 0)


def test_a_checkpoint_holds_the_state(data, tmp_path):
    bnn = bk.lift(around(LateBlock(5, always_counts=True)))

    def sample(cycles, **options):
        schedule = bk.schedules.Cyclical(cycles, 4, burn_in=0)
        return bk.sgmcmc(bnn, data, chains=2, schedule=schedule, lr=0.01, **QUIET, **options)

    sample(1, checkpoint=tmp_path / "run")
    resumed, whole = sample(3, checkpoint=tmp_path / "run"), sample(3)
    torch.testing.assert_close(resumed.statistics, whole.statistics, rtol=0, atol=0)
    assert_same(resumed, whole, data[0])


class Odd(nn.Module):
    def __init__(self, twist, **attributes):
        super().__init__()
        self.linear, self.twist = nn.Linear(4, 3), twist
        vars(self).update(attributes)

    def forward(self, x):
        return self.twist(self, self.linear(x))


def _noting(net, h):
    net.latest, net.rows, net.log["h"] = h, len(h), h
    return h


def _caching(net, h):
    if net.cache is None:
        net.cache, net.is_cached = torch.arange(3.0), True
    return h + net.cache


@pytest.mark.parametrize("twist", [_noting, _caching])
def test_notes_and_caches_are_no_state(twist, data):
    bnn = bk.lift(Odd(twist, log={}, cache=None))
    assert "loop" not in STEPPING["train"](bnn, data, compile=True).settings["gradient"]
    assert (bnn.net.log, bnn.net.cache) == ({}, None)


def test_state_that_a_draw_cannot_keep_is_warned_of(data):
    def growing(net, h):
        net.seen += [0] * net.training
        return h * (1 + len(net.seen))

    with pytest.warns(UserWarning, match="changes 'seen' as it runs, and the draws cannot keep"):
        STEPPERS["train"](bk.lift(Odd(growing, seen=[])), data)


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (torch.Generator, lambda own: torch.rand((), generator=own)),
        (np.random.default_rng, lambda own: own.random()),
        (random.Random, lambda own: own.random()),
    ],
)
@pytest.mark.filterwarnings("ignore:In eval mode")
def test_a_nets_own_generator_is_not_frozen_and_follows_the_seed(generator, draw, data):
    bnn = bk.lift(Odd(lambda net, h: h + draw(net.own), own=generator()))
    default, loop = (STEPPING["train"](bnn, data, compile=c) for c in (True, False))
    assert "generator of its own" in default.settings["gradient"]
    assert_same(default, loop, data[0])
    assert len(default.predict(data[0], draws=20).draws[:, 0, 0].unique()) > 10


def test_a_net_that_rewrites_its_weights_is_trained_but_not_sampled(data):
    class Clipped(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.1, 0.1)
            return super().forward(x)

    bnn = bk.lift(Clipped(4, 3))
    before = bnn.net.weight.clone()
    with pytest.raises(ValueError, match="rewrites 'weight' as it runs"):
        STEPPERS["sgmcmc"](bnn, data)
    fit = bk.train(bnn, data, epochs=50, lr=0.01, **QUIET)
    stored = fit.weights["weight"].clone()
    fit.predict(data[0])
    assert stored.abs().max() < 0.11
    assert torch.equal(fit.weights["weight"], stored)
    assert torch.equal(bnn.net.weight, before)


@each(OVER_WEIGHTS)
@pytest.mark.parametrize("normalise", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_is_one_in_each_draw(fit, normalise, data):
    net, x = around(), data[0]
    normalise(net[0])
    bnn = bk.lift(net)
    posterior = fit(bnn, data)
    expected = predicted(posterior, x).draws
    for seed in range(2):
        drawn = posterior.to_module(seed=seed)
        assert torch.linalg.matrix_norm(drawn[0].weight, 2).item() == pytest.approx(1, abs=1e-5)
    if posterior.method != "Laplace":
        torch.testing.assert_close(posterior.predict(x, draws=1, seed=1).draws[0], drawn(x))
    torch.testing.assert_close(bnn.net.state_dict(), net.state_dict(), rtol=0, atol=0)
    assert torch.equal(predicted(posterior, x).draws, expected)


def test_the_gradient_through_spectral_norm_is_that_of_the_exact_norm(data):
    bnn = bk.lift(parametrizations.spectral_norm(nn.Linear(4, 3, bias=False)))
    [name], weight = bnn.sites, torch.randn(3, 4, requires_grad=True)
    found = bnn.log_joint({name: weight}, *data) - bnn.log_prior({name: weight})
    logits = data[0] @ weight.T / torch.linalg.matrix_norm(weight, 2)
    expected = -nn.functional.cross_entropy(logits, data[1], reduction="sum")
    torch.testing.assert_close(*(torch.autograd.grad(v, weight) for v in (found, expected)))


@each(only("sgmcmc", "mean field"))
def test_state_that_only_training_updates_is_refused_or_named(fit, data):
    def normalised(net, h):
        if net.training:
            net.norm = net.linear.weight.detach().norm()
        return h / net.norm

    with pytest.raises(ValueError, match="derives 'norm' from its weights"):
        fit(bk.lift(Odd(normalised, norm=torch.tensor(1.0))), data)
    with pytest.warns(UserWarning, match=r"updates '1\.mean' in training mode only"):
        fit(bk.lift(around(RunningNorm(5))), data)
    fit(bk.lift(nn.Sequential(RunningNorm(4), nn.Linear(4, 3))), data)  # It follows no weight.
