import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import bnnkit as bk
from tests.architectures import Attention, Recurrent, dense, example
from tests.baselines.problems import line

SHARE_ERROR = 4 * 0.5 / 6000**0.5  # of `dropped_share`


class Encoder(nn.Module):
    """In eval mode, torch would run this on nested tensors and the fused kernel."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.3, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, x):
        padding = (torch.arange(4) == 3).expand(len(x), -1)
        return self.encoder(x, src_key_padding_mask=padding)[:, 0]


def only_in_attention():
    net = Attention()
    net.layer.dropout.p = net.layer.dropout1.p = net.layer.dropout2.p = 0.0
    return net


def only_outside_attention():
    net = Attention()
    net.layer.self_attn.dropout = 0.0
    return net


class OwnCalls(nn.Module):
    """Calls `drop` on ones, and counts its runs in training mode."""

    def __init__(self, drop, layer=None):
        super().__init__()
        self.drop, self.layer, self.head = drop, layer or nn.Identity(), nn.Linear(3, 3)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.steps += 1
        ones = torch.ones_like(x)
        parts = [self.drop(ones, self.training), self.layer(ones), self.head(x) + self.steps]
        return torch.cat(parts, 1)


def dropped_share(fit):
    """Of the values that go through the call, and of those that go through the layer."""
    zero = fit.predict(torch.randn(100, 3), draws=20, seed=0).draws == 0
    return zero[..., :3].double().mean(), zero[..., 3:6].double().mean()


def regression(p=0.25):
    return nn.Sequential(nn.Dropout(p), nn.Linear(3, 1)).double()


def test_draws_have_the_moments_of_the_masks():
    net, x = regression(), torch.randn(1, 3, dtype=torch.float64)
    fit = bk.mc_dropout(bk.lift(net, likelihood=bk.likelihoods.Gaussian(1.0)))
    draws = fit.predict(x.expand(400, 3), draws=10, seed=0).draws
    variance = (net[1].weight * x).square().sum() * 0.25 / 0.75
    z = (draws - net[1](x)) / variance.sqrt()
    assert z.mean().abs() < 4 / 4000**0.5
    assert (z.square().mean() - 1).abs() < 4 * (2 / 4000) ** 0.5


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda: nn.Sequential(nn.Dropout2d(), nn.Flatten(), nn.Linear(8, 3)), (6, 2, 2, 2)),
        (lambda: nn.Sequential(nn.AlphaDropout(), nn.Linear(4, 3)), (6, 4)),
        (Recurrent, (6, 4, 2)),
        (lambda: Recurrent(nn.GRU), (6, 4, 2)),
        (Encoder, (6, 4, 8)),
        (only_in_attention, None),
        (only_outside_attention, None),
    ],
)
def test_each_kind_of_dropout_acts_as_in_training(build, x):
    net, x = build(), torch.randint(7, (6, 5)) if x is None else torch.randn(x)
    bnn = bk.lift(net)
    torch.manual_seed(1)
    ours = bnn.network(bnn.net_weights(), x, "dropout")
    torch.manual_seed(1)
    torch.testing.assert_close(ours, net.train()(x))
    draws = bk.mc_dropout(bnn).predict(x, draws=2, seed=0).draws
    assert not torch.allclose(*draws, atol=1e-4)


@pytest.mark.parametrize(
    ("drop", "rate"),
    [
        (lambda x, on: functional.dropout(x, 0.2, training=on), 0.2),
        (lambda x, on: functional.dropout(x, training=on), 0.5),
        (lambda x, on: functional.dropout1d(x[..., None], 0.2, on)[..., 0], 0.2),
        (lambda x, on: torch.dropout(x, 0.2, on), 0.2),
        (lambda x, on: functional.dropout(x, 0.5, training=False), 0.0),
    ],
)
def test_calls_in_forward_act_as_in_training_and_nothing_else_does(drop, rate):
    net, x = OwnCalls(drop, nn.Dropout(0.5)), torch.randn(4, 3)
    fit = bk.mc_dropout(bk.lift(net))
    by_call, by_layer = dropped_share(fit)
    assert abs(by_call - rate) < SHARE_ERROR
    assert abs(by_layer - 0.5) < SHARE_ERROR
    first, second = (fit.predict(x, draws=3, seed=1).draws.float() for _ in range(2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first[..., 6:], net.head(x).expand(3, 4, 3))


def test_a_net_with_calls_alone_needs_rows_and_survives_a_file(tmp_path):
    def build(rate):
        return OwnCalls(lambda x, on: functional.dropout(x, rate, training=on))

    bnn = bk.lift(build(0.2))
    with pytest.raises(ValueError, match="pass rows"):
        bk.mc_dropout(bnn)
    bk.mc_dropout(bnn, (torch.randn(9, 3), torch.arange(9)), seed=0).save(tmp_path / "fit")
    loaded = bk.load(tmp_path / "fit", build(0.2))
    assert "dropout(p=0.2)" in repr(loaded)
    assert abs(dropped_share(loaded)[0] - 0.2) < SHARE_ERROR
    with pytest.raises(ValueError, match="other dropout"):
        bk.load(tmp_path / "fit", build(0.3))


def test_a_call_that_is_always_on_survives_a_file(tmp_path):
    net = OwnCalls(lambda x, _: functional.dropout(x, 0.2, training=True))
    with pytest.warns(UserWarning, match="is random"):
        fit = bk.mc_dropout(bk.lift(net), (torch.randn(9, 3), torch.arange(9)), seed=0)
    fit.save(tmp_path / "fit")
    assert abs(dropped_share(bk.load(tmp_path / "fit", net))[0] - 0.2) < SHARE_ERROR


@pytest.mark.parametrize(
    "drop",
    [
        lambda x, on: functional.dropout(x, 0.5) if on else x,
        lambda x, on: functional.dropout(functional.dropout(x, 0.5, False), 0.5, on),
        lambda x, on: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * on),
    ],
)
def test_a_call_that_cannot_be_switched_on_is_named(drop):
    fit = bk.mc_dropout(bk.lift(OwnCalls(drop, nn.Dropout(0.5))))
    with pytest.warns(UserWarning, match=r"\(p=0\.5\).*stays off") as caught:
        assert dropped_share(fit)[0] == 0
    assert caught[0].filename == __file__


def test_batch_norm_keeps_the_trained_statistics():
    net, x, _ = example("normalised")
    net(5 + x)
    net[2].p = 1e-12
    net.append(nn.Dropout(0.5))
    draws = bk.mc_dropout(bk.lift(net)).predict(x, draws=5).draws.float()
    assert torch.allclose(draws, 2 * net.eval()(x) * (draws != 0), atol=1e-5)


def test_each_member_of_an_ensemble_gets_its_share_of_draws():
    net, x, y = example("normalised")
    ensemble = bk.train(bk.lift(net), (x, y), members=3, epochs=2, compile=False)
    fit = bk.mc_dropout(ensemble)
    _, counts = fit.sample(fit.default_draws)["0.bias"].unique(dim=0, return_counts=True)
    assert counts.tolist() == [34, 34, 34]
    assert torch.equal(ensemble.predict(x).draws, ensemble.predict(x).draws)


def test_inferred_noise_comes_from_residuals_or_is_refused():
    net, (x, y) = regression(), line(200)
    bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian())
    with pytest.raises(ValueError, match="noise is unknown"):
        bk.mc_dropout(bnn)
    noise = bk.mc_dropout(bnn, (x, 40 * y)).sample(1)["log_noise"].exp()
    residuals = 40 * y - net.eval()(x)[:, 0]
    assert torch.allclose(noise, residuals.square().mean().sqrt(), rtol=0.01)  # the prior's pull


def test_nets_without_active_dropout_are_refused():
    with pytest.raises(ValueError, match="no dropout layer"):
        bk.mc_dropout(bk.lift(dense()))
    with pytest.raises(ValueError, match="p=0"):
        bk.mc_dropout(bk.lift(regression(p=0.0)))
    with pytest.raises(TypeError, match=r"bk\.lift"):
        bk.mc_dropout(regression())


def test_dropout_that_is_never_called_is_named():
    net = nn.Linear(4, 3)
    net.unused = nn.Dropout()
    with pytest.warns(UserWarning, match="changed none"):
        bk.mc_dropout(bk.lift(net)).predict(torch.randn(5, 4))


def test_a_file_refuses_a_net_with_other_rates(tmp_path):
    net = example("normalised")[0]
    bk.mc_dropout(bk.lift(net)).save(tmp_path / "fit")
    other = copy.deepcopy(net)
    other[2].p = 0.1
    with pytest.raises(ValueError, match=r"0\.5 in the file and 0\.1 in the net"):
        bk.load(tmp_path / "fit", other)
