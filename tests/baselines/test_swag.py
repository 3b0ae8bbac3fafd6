import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bnnkit as bk
from tests.architectures import example
from tests.baselines.problems import accuracy, line, linear_model, mlp, spirals


def collected(snapshots, rank=20):
    """A collector that has seen each row of `snapshots` as the weights of a linear net."""
    net = nn.Linear(snapshots.shape[1], 1, bias=False).to(snapshots.dtype)
    collector = bk.SWAGCollector(bk.lift(net, likelihood=bk.likelihoods.Gaussian(1.0)), rank=rank)
    for snapshot in snapshots:
        net.weight.data.copy_(snapshot)
        collector.add(net)
    return collector


def deviations_of(snapshots, rank):
    running = snapshots.cumsum(0) / np.arange(1, len(snapshots) + 1)[:, None]
    return (snapshots - running)[max(0, len(snapshots) - rank) :]


@given(count=st.integers(2, 12), rank=st.sampled_from([0, 2, 5, 20]), seed=st.integers(0, 99))
def test_moments_equal_those_of_the_snapshots(count, rank, seed):
    snapshots = np.random.default_rng(seed).normal(size=(count, 4))
    fit = collected(torch.tensor(snapshots), rank).posterior()
    assert np.allclose(fit.mean["weight"][0], snapshots.mean(0))
    assert np.allclose(fit.variance["weight"][0], snapshots.var(0))
    assert np.allclose(fit.deviations["weight"][:, 0], deviations_of(snapshots, rank))
    assert np.allclose(fit.swa.net().weight.detach()[0], snapshots.mean(0))
    assert np.allclose(fit.last.net().weight.detach()[0], snapshots[-1])


@pytest.mark.parametrize(("count", "rank"), [(3, 20), (8, 4), (8, 0)])
def test_draws_have_the_covariance_of_the_paper(count, rank):
    snapshots = np.random.default_rng(0).normal(size=(count, 3))
    draws = collected(torch.tensor(snapshots), rank).posterior().sample(4000, seed=0)["weight"]
    exact, deviations = np.diag(snapshots.var(0)), deviations_of(snapshots, rank)
    if rank:
        exact = exact / 2 + deviations.T @ deviations / (2 * (len(deviations) - 1))
    centred = draws[:, 0].numpy() - snapshots.mean(0)
    error = np.sqrt((np.outer(exact.diagonal(), exact.diagonal()) + exact**2) / 4000)
    assert (abs(centred.T @ centred / 4000 - exact) < 4 * error).all()


@pytest.mark.parametrize("centre", [0.0, 1000.0])
def test_snapshots_that_alternate_give_their_own_spread_in_float32(centre):
    snapshots = centre + torch.tensor([0.1, -0.1]).repeat(20)[:, None]
    draws = collected(snapshots).posterior().sample(1000, seed=0)["weight"]
    assert draws.std().item() == pytest.approx(0.1, rel=0.1)  # 4.5 standard errors


def test_swag_equals_the_collector_in_a_torch_loop():
    net, (x, y) = mlp().double(), spirals(30)
    bnn = bk.lift(net)
    with pytest.warns(UserWarning, match="Lower batch_size"):
        ours = bk.swag(bnn, (x, y), epochs=10, rank=3, lr=0.1, prior_weight=0, batch_size=None)
    collector, optimizer = (
        bk.SWAGCollector(bnn, rank=3),
        torch.optim.SGD(net.parameters(), 0.1, 0.9),
    )
    for epoch in range(10):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x.double()), y).backward()
        optimizer.step()
        if epoch >= 5:
            collector.add(net)
    torch.testing.assert_close(ours.sample(3, seed=0), collector.posterior().sample(3, seed=0))


def test_the_default_rate_suits_an_untrained_and_a_trained_net():
    data, test = spirals(150), spirals(600)
    first = bk.swag(bk.lift(mlp()), data, epochs=200, seed=0)
    second = bk.swag(bk.lift(first.swa.net()), data, epochs=4, seed=0)
    assert min(accuracy(fit, *test) for fit in (first, first.swa, second)) > 0.95
    assert first.predict(test[0]).epistemic.max() > 0


def test_swag_learns_the_noise():
    x, y = line(500)
    fit = bk.swag(linear_model(standardize=100 * y), (x, 100 * y), epochs=100)
    assert fit.mean["log_noise"].exp().item() == pytest.approx(50, rel=4 / 1000**0.5)


def test_each_draw_keeps_its_own_statistics_through_a_file(tmp_path):
    net, x, y = example("normalised", rows=32)
    fit = bk.swag(bk.lift(net), (x, y), epochs=8, draws=3, lr=0.1, batch_size=8, compile=False)
    fit.save(tmp_path / "swag")
    loaded = bk.load(tmp_path / "swag", net)
    drawn = [loaded.to_module(seed=seed) for seed in range(8)]
    assert len({module[0].bias[0].item() for module in drawn}) > 1
    for module in [*drawn, loaded.swa.net(), loaded.last.net()]:
        assert torch.allclose(module[1].running_mean, module[0](x).mean(0), atol=1e-5)
    with pytest.warns(UserWarning, match="draws=4"):
        assert len(loaded.predict(x, draws=4).draws) == 3
    assert len(loaded.sample(10)["0.bias"].unique(dim=0)) == 10


def test_the_collector_takes_noise_from_the_residuals_of_the_mean():
    x, y = line(200)
    net = nn.Linear(3, 1, bias=False).double()
    collector = bk.SWAGCollector(bk.lift(net, likelihood=bk.likelihoods.Gaussian()))
    for _ in range(3):
        net.reset_parameters()
        collector.add(net)
    with pytest.raises(ValueError, match="noise is unknown"):
        collector.posterior()
    fit = collector.posterior((x, 40 * y))
    residuals = 40 * y - x @ fit.mean["weight"][0]
    noise = fit.sample(5)["log_noise"].exp()
    assert torch.allclose(noise, residuals.square().mean().sqrt(), rtol=0.01)  # the prior's pull


def test_later_snapshots_leave_an_earlier_posterior_alone():
    collector = collected(torch.randn(3, 2))
    fit = collector.posterior()
    before = fit.sample(2, seed=0)
    collector.add(nn.Linear(2, 1, bias=False))
    torch.testing.assert_close(fit.sample(2, seed=0), before)
    assert "4 snapshots" in repr(collector)


@pytest.mark.parametrize(
    ("snapshots", "message"),
    [(torch.ones(0, 2), "has 0"), (torch.ones(1, 2), "has 1"), (torch.ones(3, 2), "no spread")],
)
def test_too_few_distinct_snapshots_are_refused(snapshots, message):
    with pytest.raises(ValueError, match=message):
        collected(snapshots).posterior()


def test_the_collector_refuses_what_it_would_get_wrong():
    net, x, _ = example("normalised")
    head_only = bk.SWAGCollector(bk.lift(net, {"4.*": bk.priors.Gaussian(), "*": None}))
    whole = bk.SWAGCollector(bk.lift(net))
    for _ in range(2):
        net(x)
        net[4].reset_parameters()
        whole.add(net)
    with pytest.raises(ValueError, match="BatchNorm"):
        whole.posterior()
    with pytest.raises(ValueError, match=r"1\.running_mean"):
        head_only.add(net)
    with pytest.raises(ValueError, match="not the net that was lifted"):
        whole.add(mlp())
    broken = copy.deepcopy(net)
    broken[0].bias.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"0\.bias"):
        whole.add(broken)
    assert len(whole) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 1},
        {"rank": 1},
        {"snapshots": 1},
        {"snapshots": 99, "epochs": 2},
        {"burn_in": 4, "epochs": 4},
        {"draws": 0},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        bk.swag(bk.lift(mlp()), spirals(30), **options)
