import copy
import math

import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.priors import Gaussian, Laplace
from tests.architectures import ARCHITECTURES, Attention, Tied, call, dense, example, normalised


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_draw_acts_like_a_plain_net_that_holds_it(name):
    net, x, _ = example(name)
    bnn = bk.lift(net)
    assert list(bnn.sites) == [name for name, _ in net.named_parameters()]
    for _ in range(2):  # A second draw shows any cached weights.
        weights = {n: bnn.network.pinned(n, site.sample()) for n, site in bnn.sites.items()}
        plain = copy.deepcopy(net).eval()
        for n, parameter in plain.named_parameters():
            parameter.data = weights[n]
        torch.testing.assert_close(bnn.network(weights, copy.deepcopy(x)), call(plain, x))


@pytest.mark.parametrize(
    ("layer", "name", "fan_in"),
    [
        (nn.Linear(5, 3), "weight", 5),
        (nn.Conv2d(6, 4, (5, 1), groups=2), "weight", 15),
        (nn.ConvTranspose2d(6, 4, 4, stride=2, groups=2), "weight", 12),
        (nn.LSTM(5, 3), "weight_ih_l0", 5),
        (nn.GRU(5, 3), "weight_hh_l0", 3),
        (nn.MultiheadAttention(8, 2), "in_proj_weight", 8),
        (nn.MultiheadAttention(8, 2, kdim=3), "k_proj_weight", 3),
    ],
)
def test_weights_get_the_he_scale(layer, name, fan_in):
    assert bk.lift(layer).sites[name].std == pytest.approx(math.sqrt(2 / fan_in))


def test_biases_embeddings_and_norms_get_std_one_and_norm_scales_centre_one():
    sites = bk.lift(Attention()).sites
    for name, centre in [("embed.weight", 0), ("head.bias", 0), ("layer.norm1.weight", 1)]:
        assert (sites[name].std, sites[name].loc) == (1, centre)


def test_a_prior_can_be_centred_on_the_net():
    net = dense()
    bnn = bk.lift(net, Gaussian(0.1, center="net"))
    size = sum(p.numel() for p in net.parameters())
    peak = -size * math.log(0.1 * math.sqrt(2 * math.pi))
    assert bnn.log_prior(dict(net.named_parameters())).item() == pytest.approx(peak)


def test_the_first_matching_rule_wins():
    net = normalised()
    net[0].bias.requires_grad_(False)
    bnn = bk.lift(net, {"4.bias": None, nn.Linear: Laplace(), "3.*": Gaussian(), "*": None})
    assert {name: site.prior for name, site in bnn.sites.items()} == {
        "0.weight": Laplace(),
        "3.weight": Gaussian(),
        "3.bias": Gaussian(),
        "4.weight": Laplace(),
    }
    assert bnn.fixed == ["0.bias", "1.weight", "1.bias", "4.bias"]
    assert all(name in repr(bnn) for name, _ in net.named_parameters())


def test_tied_weights_are_one_site_under_either_name():
    bnn = bk.lift(Tied(), {"head.*": Laplace()})
    assert {name: site.prior for name, site in bnn.sites.items()} == {"embed.weight": Laplace()}


@pytest.mark.parametrize(
    ("prior", "error", "message"),
    [
        ({"head.*": Gaussian(), "*": None}, ValueError, "'head.\\*' matches no parameter"),
        ({nn.Conv2d: Gaussian(), "*": None}, ValueError, "matches no parameter"),
        ({"0.*": Gaussian()}, ValueError, "No rule covers '2.weight'"),
        ({"*": None}, ValueError, "No weight is random"),
        (Gaussian, TypeError, "such as bk.priors.Gaussian\\(\\)"),
        (bk.likelihoods.Gaussian(), TypeError, "such as bk.priors.Gaussian\\(\\)"),
    ],
)
def test_bad_rules_are_refused(prior, error, message):
    with pytest.raises(error, match=message):
        bk.lift(dense(), prior)


def test_a_rule_that_never_wins_is_pointed_out():
    with pytest.warns(UserWarning, match="no effect"):
        bk.lift(dense(), {"*": Gaussian(), "0.*": Laplace()})


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (nn.LazyLinear(2), "Run the net once"),
        (nn.Linear(2, 2).half(), "float32 or all float64"),
        (nn.Embedding(3, 2, max_norm=1), "max_norm"),
    ],
)
def test_nets_that_cannot_work_are_refused(net, message):
    with pytest.raises(ValueError, match=message):
        bk.lift(net)


def test_converting_the_model_converts_its_priors_and_nothing_else():
    net = dense()
    bnn = bk.lift(net, Gaussian(center="net")).double()
    assert bnn.sites["0.weight"].sample().dtype == bnn(torch.randn(2, 4)).dtype == torch.float64
    assert net[0].weight.dtype == torch.float32
    assert bk.lift(net).to("meta").sites["0.weight"].sample().is_meta


@pytest.mark.parametrize("as_member", [nn.Parameter, lambda view: view])
def test_a_tie_through_a_view_gets_a_warning(as_member):
    net = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 3))
    del net[1].weight
    net[1].weight = as_member(net[0].weight.t())
    with pytest.warns(UserWarning, match=r"'0.weight', '1.weight' share their memory"):
        bk.lift(net)
