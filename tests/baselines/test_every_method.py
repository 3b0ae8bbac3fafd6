"""What each of these methods promises as a Posterior."""

import copy

import pandas as pd
import pytest
import torch
from torch import nn

import bnnkit as bk
from tests.architectures import ARCHITECTURES, call, example


def ensemble(bnn, data):
    return bk.train(bnn, data, members=2, epochs=2, seed=0, compile=False)


def swag(bnn, data):
    return bk.swag(bnn, data, epochs=4, draws=4, seed=0, compile=False)


def swa(bnn, data):
    return swag(bnn, data).swa


def collector(bnn, data):
    snapshots, nets = bk.SWAGCollector(bnn), ensemble(bnn, data)
    snapshots.add(nets.net(0))
    snapshots.add(nets.net(1))
    return snapshots.posterior(data, draws=4, seed=0)


def dropout(bnn, data):
    return bk.mc_dropout(ensemble(bnn, data))


def own_dropout(bnn, data):
    return bk.mc_dropout(bnn, data)


every_method = pytest.mark.parametrize(
    "method", [ensemble, swag, swa, collector, dropout, own_dropout]
)


def draws(posterior, x):
    return posterior.predict(x, draws=4, seed=0).draws


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("method", [swag, collector])
def test_each_architecture_predicts_as_its_plain_net(method, name):
    net, x, y = example(name)
    fit = method(bk.lift(net), (x, y))
    plain = call(fit.swa.net(), x)
    assert torch.allclose(fit.swa.predict(x).draws[0].float(), plain, atol=1e-5)
    assert draws(fit, x).std(0).min() > 0


@every_method
def test_labels_and_predictions_survive_a_file(method, tmp_path):
    net, x, y = example("normalised")
    frame, labels = pd.DataFrame(x, columns=list("abcd")), ["uvw"[label] for label in y]
    fit = method(bk.lift(net), (frame, labels))
    fit.save(tmp_path / "fit")
    loaded = bk.load(tmp_path / "fit", example("normalised")[0])
    assert (type(loaded), repr(loaded), loaded.settings) == (type(fit), repr(fit), fit.settings)
    assert torch.equal(draws(loaded, frame[list("dcba")]), draws(fit, frame))
    assert bk.diagnose(loaded, (frame, labels)).verdict == "not assessed"


@every_method
def test_a_run_is_repeatable_in_either_mode_and_leaves_all_else_alone(method):
    net, x, y = example("normalised")
    before, random_state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    first = method(bk.lift(net), (x, y))
    expected = draws(first, x)
    assert net.training
    method(bk.lift(net), (-x, y))
    assert torch.equal(draws(method(bk.lift(net.eval()), (x, y)), x), expected)
    assert torch.equal(draws(first, x), expected)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(net.state_dict(), before)


@every_method
def test_float64_regression_with_a_frozen_layer(method):
    net = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1)).double()
    net[0].requires_grad_(False)
    x, y = torch.randn(12, 3).double(), torch.randn(12).double()
    bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian())
    fit, from_column = method(bnn, (x, y)), method(bnn, (x, y[:, None]))
    assert torch.equal(draws(fit, x), draws(from_column, x))
    assert {w.dtype for w in fit.sample(2).values()} == {torch.float64}
    frozen = fit.to_module()[0].weight
    assert torch.equal(frozen, net[0].weight)
    assert not frozen.requires_grad
    assert 0.5 < bk.evaluate(fit.predict(x, seed=0), y)["coverage"] <= 1
