import copy

import pandas as pd
import pyro
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

import bnnkit as bk
from bnnkit.schedules import Constant, Cyclical
from tests.architectures import ARCHITECTURES, Residual, call, dense, example

GUIDES = [bk.guides.mean_field, bk.guides.low_rank, bk.guides.rank1]
every_guide = pytest.mark.parametrize("build", GUIDES)


def fit_briefly(guide, data, **options):
    defaults = {"schedule": Cyclical(2, 2, draws=2), "compile": False, "seed": 0}
    return bk.svi(guide, data, **defaults | options)


def assert_same(first, second):
    torch.testing.assert_close(first.weights, second.weights)


@every_guide
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_any_net_fits_and_predicts_as_a_plain_net_that_holds_the_draw(name, build):
    if (name, build) == ("tied", bk.guides.rank1):
        build = bk.guides.low_rank  # That net has nothing to factor.
    net, x, y = example(name)
    before = copy.deepcopy(net.state_dict())
    fit = fit_briefly(build(bk.lift(net)), (x, y), schedule=Cyclical(1, 2, draws=15), chains=2)
    torch.testing.assert_close(fit.predict(x).draws[17], call(fit.net(1, 2), x))
    torch.testing.assert_close(net.state_dict(), before)
    assert net.training


@every_guide
def test_batched_restarts_equal_the_plain_loop(build, monkeypatch):
    net, x, y = example("normalised")
    guide = build(bk.lift(net.double(), bk.priors.StudentT()))
    monkeypatch.setattr("bnnkit.gradients.gradient._FEWEST_GRADIENTS", 0)
    traced = fit_briefly(guide, (x, y), chains=2, compile="auto")
    assert traced.settings["gradient"] == "traced"
    assert_same(traced, fit_briefly(guide, (x, y), chains=2))


@every_guide
@pytest.mark.parametrize("name", ["dense", "normalised"])
def test_save_and_load(build, name, tmp_path):
    net, x, y = example(name)
    fit = fit_briefly(build(bk.lift(net)), (x, y), chains=2)
    fit.save(tmp_path / "fit")
    loaded = bk.load(tmp_path / "fit", example(name)[0])
    assert repr(loaded) == repr(fit)
    assert_same(loaded, fit)
    torch.testing.assert_close(loaded.trace, fit.trace)
    torch.testing.assert_close(loaded.guide(1, 0).std, fit.guide(1, 0).std)
    assert torch.equal(loaded.predict(x, seed=1).probs, fit.predict(x, seed=1).probs)


def test_each_kept_cycle_adds_its_own_draws_and_fresh_ones_mix_all_guides():
    net, x, y = example("dense")
    schedule = Cyclical(3, 10, draws=50, burn_in=1)
    fit = fit_briefly(bk.guides.mean_field(bk.lift(net)), (x, y), chains=2, schedule=schedule)
    assert fit.weights["0.weight"].shape == (2, 100, 5, 4)
    means = torch.stack([fit.guide(c, k).mean["0.weight"] for c in range(2) for k in range(2)])

    def nearest_guide(draws):
        return torch.cdist(draws.reshape(-1, 20), means.view(4, 20)).argmin(1)

    assert torch.equal(nearest_guide(fit.weights["0.weight"]), torch.arange(200) // 50)
    fresh = fit.sample(400, seed=0)["0.weight"]
    assert len(fresh.unique(dim=0)) == 400
    assert nearest_guide(fresh).bincount().tolist() == [100] * 4
    assert len(fit.predict(x, draws=300).draws.unique(dim=0)) == 300
    with pytest.raises(ValueError, match="no cycle=2"):
        fit.guide(cycle=2)


def test_few_stored_draws_still_give_a_full_prediction():
    net, x, y = example("dense")
    fit = fit_briefly(bk.guides.mean_field(bk.lift(net)), (x, y), schedule=Constant(3, draws=1))
    assert len(fit.predict(x).draws) == 100


def test_batch_norm_predicts_with_each_draws_own_statistics_in_either_mode():
    net, x, y = example("normalised")
    fit, twin = (
        fit_briefly(bk.guides.mean_field(bk.lift(net.train(mode))), (x, y))
        for mode in (True, False)
    )
    assert_same(fit, twin)
    for plain in (fit.net(0, 1), fit.to_module(seed=0)):
        torch.testing.assert_close(plain[1].running_mean, plain[0](x).mean(0))
    with pytest.warns(UserWarning, match="Only the 4 stored draws"):
        fit.predict(x, draws=5)


@every_guide
def test_frozen_weights_never_change(build):
    net, x, y = example("dense")
    net[0].requires_grad_(False)
    fit = fit_briefly(build(bk.lift(net)), (x, y))
    assert list(fit.weights) == ["2.weight", "2.bias"]
    assert torch.equal(fit.to_module()[0].weight, net[0].weight)


@every_guide
def test_in_place_operations_change_nothing(build):
    net, x, y = example("in place")
    twin = Residual(in_place=False)
    twin.load_state_dict(net.state_dict())
    assert_same(*(fit_briefly(build(bk.lift(each)), (x, y)) for each in (net, twin)))


def test_every_form_of_data_gives_the_same_fit():
    class Rows(Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, row):
            return x[row], y[row]

    x, y = torch.randn(12, 3), torch.randn(12)
    guide = bk.guides.mean_field(bk.lift(nn.Linear(3, 1), likelihood=bk.likelihoods.Gaussian()))
    clean = fit_briefly(guide, (x, y))
    for data in [(x, y[:, None]), (pd.DataFrame(x.double().numpy()), y.tolist()), Rows()]:
        assert_same(fit_briefly(guide, data), clean)


@every_guide
def test_inferred_noise_gets_the_columns_that_the_data_has(build):
    net = nn.Sequential(nn.Linear(3, 4), nn.Unflatten(1, (1, 4)), nn.AvgPool1d(2), nn.Flatten())
    guide = build(bk.lift(net, likelihood=bk.likelihoods.Gaussian()))
    fit = fit_briefly(guide, (torch.randn(12, 3), torch.randn(12, 2)), lr=1e-8)
    assert (guide.mean["log_noise"].shape, fit.guide().mean["log_noise"].shape) == ((4,), (2,))
    torch.testing.assert_close(fit.guide().mean["0.weight"], guide.mean["0.weight"])


@every_guide
def test_unscaled_targets_are_reached(build):
    x = torch.randn(128, 2)
    y = 300 * x[:, 0] + 1000 + 20 * torch.randn(128)
    bnn = bk.lift(nn.Linear(2, 1), bk.priors.Gaussian(1000.0), bk.likelihoods.Gaussian())
    fit = bk.svi(build(bnn), (x, y), schedule=Cyclical(1, 2000), seed=0, progress=False)
    scores = bk.evaluate(fit.predict(x, seed=0), y)
    assert scores["rmse"] < 25
    assert scores["nll"] < 4.7  # the true law scores 4.41 ± 0.06


def test_init_says_where_restarts_begin():
    net, x, y = example("dense")
    guide = bk.guides.mean_field(bk.lift(net))

    def at_the_net(**options):
        fit = fit_briefly(guide, (x, y), chains=2, lr=1e-9, **options)
        return [fit.guide(c).mean["0.weight"].allclose(net[0].weight, atol=1e-6) for c in range(2)]

    assert at_the_net() == [True, False]
    assert at_the_net(init="net") == [True, True]
    assert at_the_net(init="fresh") == [False, False]
    other = bk.lift(nn.Linear(4, 3))
    with pytest.raises(ValueError, match="another model"):
        at_the_net(init=fit_briefly(bk.guides.mean_field(other), (x, y)))


@every_guide
def test_a_huge_step_names_the_chain_and_the_step(build):
    net, x, y = example("dense")
    with pytest.raises(bk.DivergenceError, match=r"Chain 0 diverged at step \d+: .*ELBO.*Lower lr"):
        fit_briefly(build(bk.lift(net)), (x, y), lr=1e6, schedule=Cyclical(1, 100))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"kl_weight": 0}, ValueError),
        ({"kl_weight": float("nan")}, ValueError),
        ({"anneal": 2}, ValueError),
        ({"chains": 0}, ValueError),
        ({"lr": -1}, ValueError),
        ({"schedule": 100}, TypeError),
        ({"init": "guide"}, ValueError),
    ],
)
def test_senseless_options(options, error):
    net, x, y = example("dense")
    with pytest.raises(error, match=next(iter(options))):
        fit_briefly(bk.guides.mean_field(bk.lift(net)), (x, y), **options)


def test_what_is_no_guide_for_this_data_is_refused():
    net, x, y = example("dense")
    bnn = bk.lift(net)
    for wrong in (bnn, pyro.infer.autoguide.AutoNormal(bnn)):
        with pytest.raises(TypeError, match="needs a guide from"):
            bk.svi(wrong, (x, y))
    with pytest.raises(ValueError, match="net"):
        bk.svi(bk.guides.mean_field(bk.lift(dense())), (x[:, :3], y))
    wide = bk.guides.mean_field(bk.lift(bk.nets.fcnn(4, 3, width=1000)))
    with pytest.raises(ValueError, match="GB"):
        bk.svi(wide, (x, y), schedule=Constant(1, draws=10**6))


@pytest.mark.parametrize("lr", [None, 0.02])
def test_weights_that_no_data_pulls_on_end_at_zero_and_not_denormal(lr):
    x = torch.randn(20, 2) * torch.tensor([0.0, 1.0])
    guide = bk.guides.rank1(bk.lift(nn.Linear(2, 2)))
    fit = fit_briefly(guide, (x, (x[:, 1] > 0).long()), schedule=Cyclical(1, 2000), lr=lr)
    assert (fit.weights["weight"][..., 0] == 0).all()
