"""What a method must leave alone, and what must not reach its result."""

import copy
import random

import numpy as np
import pandas as pd
import pyro
import torch

import bnnkit as bk
from tests.architectures import Residual, example, normalised
from tests.cases.methods import METHODS, OVER_WEIGHTS, STEPPERS, assert_same, each, only, predicted


def global_state():
    states = torch.get_rng_state(), np.random.get_state()[1], random.getstate()[1]
    return [list(map(int, state)) for state in states], set(pyro.get_param_store())


@each(METHODS)
def test_neither_the_nets_mode_nor_another_fit_reaches_a_result(fit):
    net, x, y = example("normalised")
    inputs, tensors, state = x.clone(), copy.deepcopy(net.state_dict()), global_state()
    first = fit(bk.lift(net), (x, y))
    expected = predicted(first, x).draws
    assert all(layer.training for layer in net.modules())
    fit(bk.lift(net), (-x, y))
    assert_same(first, fit(bk.lift(net.eval()), (x, y)), x)
    assert not any(layer.training for layer in net.modules())
    assert torch.equal(predicted(first, x).draws, expected)
    assert global_state() == state
    torch.testing.assert_close((net.state_dict(), x), (tensors, inputs), rtol=0, atol=0)


@each(METHODS)
def test_frozen_layers_keep_their_values_flags_and_statistics(fit):
    net, x, y = example("normalised")
    net(x + 3)
    net[:2].requires_grad_(False)
    posterior = fit(bk.lift(net), (x, y))
    drawn = posterior.to_module(seed=0)
    torch.testing.assert_close(drawn[:2].state_dict(), net[:2].state_dict(), rtol=0, atol=0)
    flags = [[p.requires_grad for p in each.parameters()] for each in (net, drawn)]
    assert flags == [[False] * 4 + [True] * 4] * 2
    assert list(posterior.sample(1)) == ["3.weight", "3.bias", "4.weight", "4.bias"]


@each(OVER_WEIGHTS)
def test_in_place_operations_change_nothing(fit):
    net, x, y = example("in place")
    twin, inputs = Residual(in_place=False), x.clone()
    twin.load_state_dict(net.state_dict())
    assert_same(*(fit(bk.lift(each), (x, y)) for each in (net, twin)), x)
    assert torch.equal(x, inputs)


@each(METHODS)
def test_float64_stays_float64(fit, tmp_path):
    net, x, _ = example("normalised")
    x, y = x.double(), 1 + 1e-9 * torch.randn(12, 3).double()  # all 1 in float32
    likelihood = bk.likelihoods.Gaussian(standardize=y)
    fit(bk.lift(net.double(), likelihood=likelihood), (x, y)).save(tmp_path / "fit")
    posterior = bk.load(tmp_path / "fit", normalised())
    prediction = predicted(posterior, x)
    results = *posterior.sample(2).values(), prediction.draws, *prediction.interval()
    assert {tensor.dtype for tensor in results} == {torch.float64}
    assert 1e-10 < bk.evaluate(prediction, y)["rmse"] < 1e-8


@each(METHODS | {"SWA": lambda bnn, data: STEPPERS["swag"](bnn, data).swa})
def test_labels_and_columns_survive_a_file(fit, tmp_path):
    net, x, y = example("normalised")
    frame, labels = pd.DataFrame(x, columns=list("abcd")), ["uvw"[label] for label in y]
    posterior = fit(bk.lift(net), (frame, labels))
    posterior.save(tmp_path / "fit")
    loaded = bk.load(tmp_path / "fit", normalised())
    assert (type(loaded), repr(loaded)) == (type(posterior), repr(posterior))
    assert loaded.settings == posterior.settings
    assert_same(posterior, loaded, frame, frame[list("dcba")])
    assert bk.diagnose(loaded, (frame, labels)).verdict == "not assessed"


def warm_starts(fit):
    """Runs from an earlier fit: on its own data, and on the same in another order."""
    net, x, y = example("dense")
    bnn, frame = bk.lift(net), pd.DataFrame(x, columns=list("abcd"))
    labels = pd.Categorical.from_codes(y, ["low", "medium", "high"])
    earlier = STEPPERS["train"](bnn, (frame, labels))
    for data in [(frame, labels), (frame[list("dcba")], list(labels))]:
        yield fit(bnn, data, init=earlier), frame


@each(only("sgmcmc", "train", "swag"))
def test_a_start_from_an_earlier_fit_keeps_its_columns_and_labels(fit):
    (same, frame), (reordered, _) = warm_starts(fit)
    assert_same(same, reordered, frame)
    assert predicted(reordered, frame).classes == ("low", "medium", "high")
