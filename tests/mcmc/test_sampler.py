import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.schedules import Cyclical
from tests.architectures import ARCHITECTURES, Residual, call, dense, example


def sample(bnn, data, **options):
    defaults = {"chains": 2, "schedule": Cyclical(2, 4), "seed": 0, "progress": False}
    return bk.sgmcmc(bnn, data, **defaults | options)


def assert_same(first, second):
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_net_is_sampled_and_left_untouched(name):
    net, x, y = example(name)
    state, inputs = copy.deepcopy(net.state_dict()), copy.deepcopy(x)
    samples = sample(bk.lift(net), (x, y), batch_size=5)
    draws = samples.predict(x).draws
    torch.testing.assert_close(draws[2], call(samples.net(chain=1, draw=0), x))
    torch.testing.assert_close((net.state_dict(), x), (state, inputs), rtol=0, atol=0)
    assert all(layer.training for layer in net.modules())


def test_a_seed_repeats_the_run_and_leaves_the_caller_alone():
    net, *data = example("dense")
    bnn = bk.lift(net)
    torch.set_num_threads(2)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    first, second, other = (sample(bnn, data, seed=seed, batch_size=5) for seed in (1, 1, 2))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    assert_same(first, second)
    assert not torch.equal(first.weights["0.bias"], other.weights["0.bias"])
    assert threads == 2
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    assert np.array_equal(states[2], np.random.get_state()[1])


def test_the_mode_of_the_net_does_not_matter():
    net, *data = example("normalised")
    assert_same(sample(bk.lift(net.train()), data), sample(bk.lift(net.eval()), data))


def test_in_place_operations_do_not_matter():
    _, *data = example("dense")
    twins = (sample(bk.lift(Residual(in_place)), data) for in_place in (True, False))
    assert_same(*twins)


def test_each_draw_predicts_with_its_own_batch_statistics():
    net, x, y = example("normalised")
    samples = sample(bk.lift(net), (x, y))
    hidden = x @ samples.weights["0.weight"].mT + samples.weights["0.bias"].unsqueeze(-2)
    torch.testing.assert_close(samples.statistics["1.running_mean"], hidden.mean(-2))
    torch.testing.assert_close(samples.statistics["1.running_var"], hidden.var(-2))


def test_fixed_layers_keep_their_values_and_statistics():
    net, x, y = example("normalised")
    net(x + 3)
    net[0].requires_grad_(False)
    drawn = sample(bk.lift(net, {"4.*": bk.priors.Gaussian(), "*": None}), (x, y)).net()
    torch.testing.assert_close(drawn[:4].state_dict(), net[:4].state_dict(), rtol=0, atol=0)
    assert not drawn[0].weight.requires_grad


def test_the_padding_row_stays_zero():
    net, *data = example("attention")
    table = sample(bk.lift(net), data).weights["embed.weight"]
    assert not table[:, :, 0].any()
    assert table[:, :, 1:].all()


def test_float64_stays_float64():
    net, x, y = example("dense")
    samples = sample(bk.lift(net.double()), (x.double(), y))
    assert samples.weights["0.weight"].dtype == samples.predict(x).probs.dtype == torch.float64


def test_recorded_densities_are_those_of_the_draws():
    net, x, y = example("dense")
    bnn = bk.lift(net.double())
    samples = sample(bnn, (x, y), batch_size=5)
    last = {name: w[1, -1] for name, w in samples.weights.items()}
    torch.testing.assert_close(samples.stats["potential"][1, -1], -bnn.log_joint(last, x, y))
    torch.testing.assert_close(samples.stats["log_likelihood"], samples.log_likelihood((x, y)))
    torch.testing.assert_close(samples.stats["log_prior"], samples.log_prior())


def test_chains_start_where_init_says():
    net, *data = example("dense")
    bnn = bk.lift(net)
    fresh, own = (sample(bnn, data, lr=1e-12, init=init) for init in ("fresh", "net"))
    again = sample(bnn, data, lr=1e-12, init=fresh)
    assert (own.weights["0.weight"] - net[0].weight).abs().max() < 1e-4
    assert (again.weights["0.weight"] - fresh.weights["0.weight"]).abs().max() < 1e-4
    assert fresh.weights["0.weight"][:, 0].diff(dim=0).std() > 0.5


def test_the_noise_site_follows_the_targets_where_lift_guessed_wrong():
    net = nn.Sequential(nn.Linear(4, 6), nn.AvgPool1d(3))
    x, y = torch.randn(9, 4), torch.randn(9, 2)
    samples = sample(bk.lift(net, likelihood=bk.likelihoods.Gaussian()), (x, y))
    assert samples.weights["log_noise"].shape == (2, 2, 2)


@pytest.mark.parametrize("prior", [bk.priors.Gaussian(), bk.priors.Laplace()])
def test_a_huge_step_raises_with_the_chain_and_the_step(prior):
    net, *data = example("dense")
    with pytest.raises(bk.DivergenceError, match=r"Chain \d diverged at step \d+.*Lower lr"):
        sample(bk.lift(net, prior), data, lr=1e6, schedule=Cyclical(2, 30))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 0}, "chains must be at least 1"),
        ({"temperature": -1}, "temperature must be positive"),
        ({"momentum": 1}, "momentum must be at least 0 and below 1"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"metropolis": "no"}, "metropolis must be one of True, False, got 'no'"),
        ({"init": "prior"}, "init must be"),
        ({"mass": {"0.weight": 1}}, "needs those of the sites"),
        ({"device": "gpu"}, "device='gpu' cannot be used"),
        ({"schedule": Cyclical(2, 2, draws=5)}, "draws=5 is more than"),
        ({"schedule": Cyclical(10**7, 2), "chains": 10**4}, "would take .* GB"),
    ],
)
def test_senseless_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sample(bk.lift(dense()), example("dense")[1:], **options)


def test_the_records_of_a_long_table_cover_every_row():
    x = torch.randn(20_500, 10)
    data, net = (x, x[:, 0]), nn.Sequential(nn.Linear(10, 3), nn.Tanh(), nn.Linear(3, 1))
    bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian(1.0))
    options = {"schedule": bk.schedules.Cyclical(1, 1), "compile": True, "progress": False}
    samples = bk.sgmcmc(bnn, data, seed=0, **options)
    assert samples.settings["gradient"] == "C++ kernel"
    expected = samples.log_likelihood(data).double()
    assert torch.allclose(samples.stats["log_likelihood"], expected, rtol=1e-5)
