import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Normal, kl_divergence

import bnnkit as bk
from bnnkit.guides import factored
from tests.architectures import ARCHITECTURES, example

BRIEF = {"schedule": bk.schedules.Cyclical(1, 2), "compile": False, "seed": 0}


def assert_forms_agree(layer, x):
    bnn = bk.lift(layer.double())
    weights = bnn.net_weights()
    r, s = (torch.randn(width).double() for width in factored.widths(layer))
    each = factored.Factored(weights["weight"], r, s)
    on_activations = factored.acting_on_activations(bnn, {"weight": each})(weights, x.double())
    with torch.no_grad():
        layer.weight.copy_(factored.multiplied_out(layer, *each))
    torch.testing.assert_close(on_activations, layer(x.double()))
    assert "forward" not in vars(bnn.net)


@pytest.mark.parametrize("bias", [True, False])
def test_dense_factors_on_activations_equal_the_weights_multiplied_out(bias):
    assert_forms_agree(nn.Linear(4, 3, bias=bias), torch.randn(5, 2, 4))


@given(
    dimensions=st.integers(1, 3),
    groups=st.integers(1, 3),
    widths=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    stride=st.integers(1, 2),
    padding_mode=st.sampled_from(["zeros", "reflect"]),
)
def test_conv_factors_on_activations_equal_the_weights_multiplied_out(
    dimensions, groups, widths, stride, padding_mode
):
    inputs, outputs = (groups * width for width in widths)
    layer = getattr(nn, f"Conv{dimensions}d")(
        inputs, outputs, (3, 1, 2)[:dimensions], stride, 1, groups=groups, padding_mode=padding_mode
    )
    assert_forms_agree(layer, torch.randn(2, inputs, *[4] * dimensions))


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "tied"])
def test_training_and_prediction_see_the_same_net(name):
    net, x, y = example(name)
    family, start = bk.guides.rank1(bk.lift(net), components=3)._hand_over()
    latents = family.latents.views(family.layout.views(start.requires_grad_())["loc"])
    in_training = family.log_likelihood(latents, (x, y, torch.eye(3)[2]))
    weights = family.draw(start, torch.zeros(family.size), component=2)
    torch.testing.assert_close(in_training, family.bnn.log_likelihood(weights, x, y))


@pytest.mark.parametrize("objective", ["average", "mixture"])
def test_the_elbo_is_that_of_plain_nets_that_hold_the_components(objective, tmp_path):
    net = nn.Linear(3, 2, bias=False).double()
    x, y = torch.randn(8, 3).double(), torch.randn(8, 2).double()
    bnn = bk.lift(net, bk.priors.Gaussian(1.0), bk.likelihoods.Gaussian(0.2))
    guide = bk.guides.rank1(bnn, components=3, objective=objective)
    with torch.no_grad():
        guide.log_scale.fill_(-25.0)
    weight, r, s = guide.loc.detach().split([6, 6, 9])
    each = weight.view(2, 3) * r.view(3, 2, 1) * s.view(3, 1, 3)
    rows = Normal(x @ each.mT, 0.2).log_prob(y).sum(2)
    average, mixture = rows.mean(0).sum(), rows.exp().mean(0).log().sum()
    assert mixture > average + 1
    factors = Normal(torch.cat([r, s]), guide.log_scale.detach().exp())
    kl = kl_divergence(factors, Normal(1.0, 0.3)).sum() / 3 - Normal(0, 1).log_prob(weight).sum()

    fit = bk.svi(guide, (x, y), lr=1e-12, **BRIEF | {"schedule": bk.schedules.Cyclical(1, 3)})
    expected = (mixture if objective == "mixture" else average) - kl
    assert fit.trace.elbo.mean().item() == pytest.approx(expected.item())
    fit.save(tmp_path / "fit")
    assert f"trained on the {objective}" in repr(bk.load(tmp_path / "fit", net).guide())


def test_only_the_mixture_objective_lets_components_share_out_the_data():
    x = torch.randn(64, 1)
    y = x[:, 0] * torch.tensor([1.0, 3.0]).repeat(32)  # two lines through the origin
    bnn = bk.lift(
        nn.Linear(1, 1, bias=False), bk.priors.Gaussian(3.0), bk.likelihoods.Gaussian(0.3)
    )
    for objective, slopes in [("average", [2.0, 2.0]), ("mixture", [1.0, 3.0])]:
        guide = bk.guides.rank1(bnn, components=2, objective=objective)
        fit = bk.svi(guide, (x, y), schedule=bk.schedules.Cyclical(1, 600, draws=100), seed=0)
        found = fit.weights["weight"].view(50, 2).mean(0).sort().values
        assert found.tolist() == pytest.approx(slopes, abs=0.45)


def test_it_lists_what_it_cannot_factor():
    text = repr(bk.guides.rank1(bk.lift(example("attention")[0])))
    factors, points = text.split("point estimates:")
    assert all(name in factors for name in ("linear1.weight", "linear2.weight", "head.weight"))
    assert all(name in points for name in ("in_proj_weight", "out_proj.weight", "embed.weight"))


def test_a_net_with_nothing_to_factor_is_refused():
    with pytest.raises(ValueError, match="this net has none"):
        bk.guides.rank1(bk.lift(example("tied")[0]))


def test_a_weight_that_the_net_reads_directly_stays_a_point_estimate():
    class Bypassing(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 3)

        def forward(self, x):
            return self.second(self.first(x) @ self.first.weight)

    _, x, y = example("dense")
    with pytest.warns(UserWarning, match="reads 'first.weight' directly"):
        fit = bk.svi(bk.guides.rank1(bk.lift(Bypassing())), (x, y), **BRIEF)
    assert "point estimates: first.weight" in repr(fit)
    std = fit.guide().std
    assert std["first.weight"].max() == 0 < std["second.weight"].min()


def test_it_adds_under_three_percent_to_a_wide_resnet():
    with torch.device("meta"):
        bnn = bk.lift(bk.nets.wide_resnet())
    family = bk.guides.rank_one.RankOne(bnn, 4, bk.priors.Gaussian(), factored.factorable(bnn))
    assert len(family.layers) == 29  # 28 convolutions and the head
    assert 1 < family.layout.size / sum(p.numel() for p in bnn.net.parameters()) < 1.03
