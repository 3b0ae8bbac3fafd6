import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example as also
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from torch import nn

import bnnkit as bk
from bnnkit.weights import fit_priors, weight_statistics
from tests.architectures import ARCHITECTURES, dense, example
from tests.weights.planting import holding


def normal(*shape, std=1.0):
    return std * torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_kind_of_net_lifts_with_its_fitted_priors(name):
    net, x, y = example(name)
    before, names = copy.deepcopy(net.state_dict()), list(dict(net.named_parameters()))
    rules = fit_priors(net)
    assert list(rules) == list(weight_statistics(net).index) == names
    bnn = bk.lift(net, rules)
    assert bnn.log_joint(bnn.net_weights(), x, y).isfinite()
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@given(
    arrays(
        np.float32,
        array_shapes(min_dims=2, max_dims=4, max_side=4),
        elements=st.floats(-(2.0**30), 2.0**30, width=32),
    )
)
@also(np.zeros((4, 4, 3, 3)))
@also(np.full((4, 4, 3, 3), 7.0))
@also(np.eye(9).reshape(3, 3, 3, 3))
@also(np.arange(16.0).reshape(4, 4, 1, 1))
@also(np.arange(16.0).repeat(9).reshape(4, 4, 3, 3))
def test_any_finite_weights_give_a_prior_under_which_they_are_possible(values):
    layer = holding(values).float()
    assert weight_statistics(layer).loc["weight", "shape"] == values.shape
    bnn = bk.lift(layer, fit_priors(layer))
    assert bnn.log_prior(bnn.net_weights()).isfinite()
    assert bnn.sites["weight"].std > 1e-8


@given(st.lists(st.text("a*?[]!", min_size=1, max_size=4), min_size=2, max_size=6, unique=True))
@also(["*", "a"])
@also(["a*", "a[*]", "aa"])
@also(["[a]", "a"])
def test_names_that_look_like_globs_keep_their_own_priors(names):
    net = nn.Module()
    for place, name in enumerate(names):
        net.register_parameter(name, nn.Parameter(torch.full((2,), place + 2.0)))
    sites = bk.lift(net, fit_priors(net)).sites
    assert [sites[name].std for name in names] == [place + 2 for place in range(len(names))]


def test_frozen_parameters_are_described_and_stay_fixed():
    net = dense()
    net[0].requires_grad_(False)
    assert weight_statistics(net).loc["0.weight", "values"] == 20
    assert bk.lift(net, fit_priors(net)).fixed == ["0.weight", "0.bias"]
    with pytest.raises(ValueError, match="Every parameter is frozen"):
        fit_priors(net.requires_grad_(False))


def test_untrained_and_tiny_tensors_keep_the_default_prior():
    net = nn.Sequential(nn.BatchNorm1d(50), nn.Linear(2, 1))
    net.empty = nn.Parameter(torch.empty(0))
    assert set(fit_priors(net).values()) == {bk.priors.Gaussian()}
    assert set(weight_statistics(net)["family"]) == {"default"}


def test_scales_of_norm_layers_are_fitted_around_one():
    norm = nn.LayerNorm(500)
    nn.init.normal_(norm.weight, 1.0, 0.01)
    spread = (norm.weight - 1).square().mean().sqrt().item()
    assert fit_priors(norm)["weight"].std == pytest.approx(spread, rel=1e-3)


def test_pruned_weights_and_the_padding_row_are_left_out():
    kept = normal(20, 30)
    pruned = holding(torch.cat([kept, 0 * kept, 1e-20 * kept, 0 * kept]))
    embedding = nn.Embedding.from_pretrained(torch.cat([kept, 99 + kept[:1]]), False, -1)
    assert fit_priors(pruned) == fit_priors(embedding) == fit_priors(holding(kept))
    assert weight_statistics(pruned).loc["weight", "zeros"] == 0.75


def test_nets_are_pooled_and_equal_copies_count_once():
    first, second = normal(10, 30), normal(10, 30)
    nets = (holding(values) for values in (first, second, first))
    columns = ["values", "spread", "kurtosis", "df"]
    pooled = weight_statistics(holding(torch.cat([first, second])))[columns]
    pd.testing.assert_frame_equal(weight_statistics(nets)[columns], pooled)


def test_nets_of_unequal_scale_are_warned_of():
    with pytest.warns(UserWarning, match="weight is .* times as wide in one net"):
        fit_priors([holding(normal(40, 40)), holding(normal(40, 40, std=3))])


def test_an_ensemble_is_its_members_and_its_priors_can_be_sampled_and_stored(tmp_path):
    net, x, y = example("convolutional")
    bnn = bk.lift(net, {"0.*": None, "*": bk.priors.Gaussian()})
    quick = {"seed": 0, "progress": False, "compile": False}
    trained = bk.train(bnn, (x, y), members=2, epochs=5, **quick)
    members = [trained.net(0), trained.net(1)]
    pd.testing.assert_frame_equal(weight_statistics(trained), weight_statistics(members))
    refitted = bk.lift(net, fit_priors(trained))
    assert refitted.fixed == bnn.fixed
    schedule = bk.schedules.Cyclical(2, 2)
    bk.sgmcmc(refitted, (x, y), schedule=schedule, lr=1e-4, **quick).save(tmp_path / "draws")
    assert repr(bk.load(tmp_path / "draws", net).bnn) == repr(refitted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_the_result_of_its_values(dtype):
    net = dense().to(dtype)
    assert fit_priors(net) == fit_priors(net.double())


@pytest.mark.parametrize("function", [weight_statistics, fit_priors])
@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e35])
def test_blown_up_weights_are_refused_by_name(function, value):
    nets = [dense(), dense()]
    nets[1][2].weight.data[1, 1] = value
    with pytest.raises(ValueError, match=r"2\.weight of net 1 has a value of"):
        function(nets)


@pytest.mark.parametrize(
    ("given_nets", "error", "message"),
    [
        (lambda: [], ValueError, "is empty"),
        (nn.ReLU, ValueError, "has no parameters"),
        (lambda: dense().state_dict(), TypeError, "Load a state dict"),
        (lambda: "net.pt", TypeError, "got str"),
        (lambda: bk.lift(dense()), TypeError, "got BNN. Train it"),
        (lambda: weight_statistics(dense()), TypeError, "got DataFrame. Pass the nets"),
        (lambda: [dense().state_dict()], TypeError, "a list that holds OrderedDict. Load"),
        (lambda: [nn.Linear(2, 3), nn.Linear(3, 3)], ValueError, "Net 1 differs .* in 'weight'"),
        (lambda: [nn.Linear(2, 3, bias=False), nn.Linear(2, 3)], ValueError, "in 'bias'"),
        (lambda: nn.LazyLinear(3), ValueError, "no shape yet"),
        (lambda: nn.Linear(2, 3, device="meta"), ValueError, "meta device"),
        (lambda: nn.Linear(2, 3, dtype=torch.complex64), ValueError, "is complex"),
    ],
)
def test_what_is_no_trained_net_is_refused(given_nets, error, message):
    with pytest.raises(error, match=message):
        weight_statistics(given_nets())
