"""Layers that break tools which rewrite a net or hook into it."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bnnkit as bk
from tests.architectures import ARCHITECTURES, call, example, normalised
from tests.cases.methods import LAPLACES, OVER_WEIGHTS, STEPPERS, each, only, predicted, without


def assert_predicts_as_a_plain_net(posterior, x):
    """Laplace linearises around its centre, and all other methods run each draw."""
    if posterior.method == "Laplace":
        plain = posterior.to_module(seed=0)
        plain.load_state_dict(posterior.mean, strict=False)
        found = posterior.output_moments(x)[0]
    else:
        plain, found = posterior.to_module(seed=0), posterior.predict(x, draws=1, seed=0).draws[0]
    torch.testing.assert_close(found, call(plain, x).detach(), rtol=1e-4, atol=1e-5)


# tests/mcmc, tests/variational and tests/guides take their own methods through every architecture.
@each(only("swag", "collector", "last-layer Laplace"))
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_predicts_as_a_plain_net(name, fit):
    net, x, y = example(name)
    posterior = fit(bk.lift(net), (x, y))
    assert_predicts_as_a_plain_net(posterior, x)
    assert posterior.method == "Laplace" or predicted(posterior, x).draws.std(0).min() > 0


@each(without(OVER_WEIGHTS, "last-layer Laplace"))
@pytest.mark.parametrize("name", ["attention", "lstm"])
def test_each_weight_gets_uncertainty_or_is_listed_as_a_point_estimate(name, fit):
    net, x, y = example(name)
    posterior = fit(bk.lift(net), (x, y), batch_size=6)
    listed = "".join(fact for fact in posterior.describe() if fact.startswith("point estimates"))
    for site, draws in posterior.sample(4, seed=0).items():
        is_constant = all(torch.equal(draws[0], draw) for draw in draws)
        assert not is_constant or site in listed, site


@each(without(OVER_WEIGHTS, "rank 1", "rank 1 mixture"))  # which have nothing to factor here
def test_tied_weights_are_one_site_with_one_draw(fit):
    net, x, y = example("tied")
    posterior = fit(bk.lift(net), (x, y))
    drawn = posterior.to_module(seed=0)
    assert list(posterior.sample(1)) == ["embed.weight"]
    assert drawn.head.weight is drawn.embed.weight
    assert not torch.equal(drawn.head.weight, net.head.weight)


@each(OVER_WEIGHTS)
def test_odd_kernels_under_the_matern_prior(fit):
    kernels = nn.Conv2d(2, 2, (5, 1)), nn.Conv2d(2, 4, 1), nn.Conv2d(4, 4, 2, groups=4)
    net = nn.Sequential(*kernels, nn.Flatten(), nn.Linear(4, 3))
    x, y = torch.randn(12, 2, 6, 2), torch.arange(12) % 3
    posterior = fit(bk.lift(net, bk.priors.Matern()), (x, y))
    shapes = {name: draws.shape[1:] for name, draws in posterior.sample(2).items()}
    assert shapes == {name: tensor.shape for name, tensor in net.named_parameters()}
    assert_predicts_as_a_plain_net(posterior, x)


@each(OVER_WEIGHTS)
def test_a_loader_of_several_inputs_for_a_net_with_hugging_face_habits(fit):
    net, x, y = example("several inputs")
    before = call(net, x)
    items = [{key: t[row] for key, t in (x | {"labels": y}).items()} for row in range(12)]
    posterior = fit(bk.lift(net), DataLoader(items, 5, drop_last=True))
    assert posterior.settings["rows"] == 12
    assert_predicts_as_a_plain_net(posterior, x)
    assert torch.equal(call(net, x), before)


@each(STEPPERS)
def test_no_row_is_left_alone_under_batch_norm(fit):
    net, x, y = example("normalised", rows=9)
    sizes = set()

    def note(x, generator):
        sizes.add(len(x))
        return x

    posterior = fit(bk.lift(net), (x, y), batch_size=2, augment=note)
    assert 3 * min(sizes) == 2 * max(sizes)  # 2, 2, 2 and 3 rows for each chain
    assert_predicts_as_a_plain_net(posterior, x[:1])


@each(STEPPERS)
@pytest.mark.filterwarnings("ignore:Each batch holds all 1 rows")
def test_batches_of_one_row_under_batch_norm_are_refused_unless_they_can_work(fit):
    net, x, y = example("normalised", rows=3)
    with pytest.raises(ValueError, match=r"BatchNorm needs at least two.*Raise batch_size"):
        fit(bk.lift(net), DataLoader(TensorDataset(x, y)))
    with pytest.raises(ValueError, match=r"BatchNorm needs at least two.*Pass more rows"):
        fit(bk.lift(net), (x[:1], y[:1]), epochs=4)
    net[1].requires_grad_(False)
    images, *data = example("convolutional", rows=3)
    for bnn, rows in [(bk.lift(net), (x, y)), (bk.lift(images), data)]:
        assert fit(bnn, rows, batch_size=1).settings["batch_size"] == 1


@each(LAPLACES)
def test_laplace_takes_single_rows_under_batch_norm(fit):
    _, x, y = example("normalised")
    assert_predicts_as_a_plain_net(fit(bk.lift(normalised()), (x, y), batch_size=1), x)
