"""Forward passes that recompute, differentiate, squeeze, change dtype or leave the copy."""

import copy
import pickle

import pytest
import torch
from torch import nn

import bnnkit as bk
from tests.architectures import example
from tests.cases.methods import (
    LAPLACES,
    METHODS,
    OVER_WEIGHTS,
    STEPPERS,
    assert_same,
    each,
    only,
    predicted,
    without,
)
from tests.cases.odd_layers import LoRA, Recomputed, Squeeze, WithSlope, WithSlopeByHand
from tests.devices.methods import STEPPING
from tests.gradients.test_paths import gradients


def twins(*extra):
    """One net with a plain block, and with a recomputed one."""
    layers = nn.Linear(4, 5), nn.Tanh(), *extra, nn.Linear(5, 5), nn.Tanh()
    head = nn.Linear(5, 3)
    return [bk.lift(nn.Sequential(kind(*layers), head)) for kind in (nn.Sequential, Recomputed)]


def assert_close(first, second, x):
    found, expected = (predicted(posterior, x).draws for posterior in (first, second))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_recomputed_block_has_the_plain_blocks_gradient_even_with_two_calls_open():
    (plain, recomputed), (_, *data) = twins(), example("dense")
    draws = [{n: s.sample().requires_grad_() for n, s in plain.sites.items()} for _ in range(2)]
    leaves = [weight for draw in draws for weight in draw.values()]
    totals = (sum(bnn.log_joint(draw, *data) for draw in draws) for bnn in (recomputed, plain))
    torch.testing.assert_close(*(torch.autograd.grad(total, leaves) for total in totals))


@each(OVER_WEIGHTS)
def test_recomputation_changes_no_result(fit):
    _, x, y = example("dense")
    assert_close(*(fit(bnn, (x, y)) for bnn in twins()), x)


@pytest.mark.parametrize(("mode", "way"), [("sample", "traced"), ("train", "loop (the net resets")])
def test_a_recomputed_block_is_traced_unless_it_draws_masks(mode, way):
    (plain, recomputed), (_, *data) = twins(nn.Dropout()), example("dense")
    found, taken = gradients(recomputed, data, mode=mode)
    assert taken.startswith(way)
    expected, _ = gradients(plain, data, mode=mode, compile=False)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_recomputation_is_refused(monkeypatch):
    monkeypatch.setattr(Recomputed, "reentrant", True)
    with pytest.raises(ValueError, match=r"0\.0\.weight.*Pass use_reentrant=False"):
        STEPPERS["train"](twins()[1], example("dense")[1:])


class Wired(nn.Module):
    def __init__(self, wire):
        super().__init__()
        self.first, self.head = nn.Linear(4, 4), nn.Linear(4, 3)
        self.body = wire(self)

    def forward(self, x):
        return self.head(self.body(x))


@each(only("sgmcmc", "mean field", "train", "swag", "last-layer Laplace", "own dropout"))
def test_layers_outside_the_copy_are_refused(fit):
    net = Wired(lambda net: lambda x: net.first(x))
    with pytest.raises(ValueError, match=r"outside bnnkit's copy of it, and not 'first\.weight"):
        fit(bk.lift(net), example("dense")[1:])
    layers = nn.Sequential(nn.Linear(4, 3))
    layers.forward = lambda x: layers[0](x)
    with pytest.raises(ValueError, match="A lambda, a closure"):
        fit(bk.lift(layers), example("dense")[1:])


class Helper:
    def __init__(self, layers):
        self.layers = layers

    def __call__(self, x):
        return self.layers[0](x)


def _compiled(net):
    return torch.compile(net.first, backend="eager")


@pytest.mark.parametrize(
    "wire", [lambda net: net.first.forward, lambda net: Helper([net.first]), _compiled]
)
def test_layers_behind_methods_and_objects_get_the_draws_weights(wire):
    bnn, x = bk.lift(Wired(wire)), torch.randn(3, 4)
    w = {name: site.sample() for name, site in bnn.sites.items()}
    expected = (x @ w["first.weight"].T + w["first.bias"]) @ w["head.weight"].T + w["head.bias"]
    torch.testing.assert_close(bnn.network(w, x), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@each(only("sgmcmc", "train", "full Laplace"))
def test_a_fixed_trunk_may_be_scripted(fit):
    net, x, y = example("dense")
    net[0].requires_grad_(False)
    expected = fit(bk.lift(net), (x, y))
    net[0] = torch.jit.script(net[0])
    assert_close(fit(bk.lift(net), (x, y)), expected, x)


def test_a_site_with_no_gradient_is_named_unless_other_rows_reach_it():
    _, x, y = example("dense")
    with pytest.warns(UserWarning, match=r"with respect to 'first\.weight', 'first\.bias', so"):
        STEPPERS["train"](bk.lift(Wired(lambda net: nn.Identity())), (x, y))

    class Routed(Wired):
        def forward(self, x):
            chosen = x[:, :1] > 5
            return self.head(torch.where(chosen, self.first(x), x) if chosen.any() else x)

    x[-1] = 6
    STEPPERS["train"](bk.lift(Routed(lambda net: None)), (x, y))


def slopes(**options):
    """A net that differentiates, its twin that does not, and their data."""
    net, twin, t = WithSlope(**options).double(), WithSlopeByHand().double(), torch.randn(12, 1)
    twin.load_state_dict(net.state_dict())
    lifted = [bk.lift(each, likelihood=bk.likelihoods.Gaussian(0.5)) for each in (net, twin)]
    return *lifted, t.double(), torch.cat([t.sin(), t.cos()], dim=1)


@each(without(STEPPERS, "rank 1", "rank 1 mixture") | {"traced": STEPPING["sgmcmc"]})
@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_net_that_differentiates_fits_as_its_twin_does(fit, only_in_training):
    bnn, twin, t, y = slopes(only_in_training=only_in_training)
    posterior = fit(bnn, (t, y))
    with torch.inference_mode():
        assert_close(posterior, fit(twin, (t, y)), t)


def test_full_laplace_of_a_net_that_differentiates_is_the_textbooks():
    bnn, twin, t, y = slopes()
    weights = twin.net_weights()
    parts = torch.func.jacrev(lambda w: torch.func.functional_call(twin.net, w, t))(weights)
    jacobian = torch.cat([part.reshape(24, -1) for part in parts.values()], dim=1)
    prior = torch.cat([torch.full((s.size,), s.std**-2.0) for s in bnn.sites.values()])
    covariance = (jacobian.T @ jacobian / 0.5**2 + prior.double().diag()).inverse()
    found = LAPLACES["full Laplace"](bnn, (t, y), tune=None).output_moments(t)[1]
    found = found.diagonal(dim1=1, dim2=2) if found.ndim == 3 else found
    expected = (jacobian @ covariance @ jacobian.T).diag().view(12, 2)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-8)


@each(METHODS)
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_squeezed_output_is_as_one_that_keeps_its_rows(fit, outputs):
    x, y = torch.randn(13, 4), torch.randn(13, outputs).squeeze(1)
    layers = nn.Linear(4, 5), nn.Dropout(), nn.Linear(5, outputs)
    ends = Squeeze(), nn.Flatten(0) if outputs == 1 else nn.Identity()
    likelihood = bk.likelihoods.Gaussian(1.0)
    fits = [fit(bk.lift(nn.Sequential(*layers, e), likelihood=likelihood), (x, y)) for e in ends]
    assert_close(*fits, x)
    assert_close(*fits, x[:1])


@each(OVER_WEIGHTS | {"traced": STEPPING["sgmcmc"]})
def test_float32_adapters_on_a_bfloat16_trunk(fit, tmp_path):
    trunk = nn.Linear(4, 6).requires_grad_(False).bfloat16()
    net, (_, x, y) = nn.Sequential(trunk, nn.Tanh(), LoRA(6, 3)), example("dense")
    posterior = fit(bk.lift(net), (x, y))
    posterior.save(tmp_path / "fit")
    assert_same(posterior, bk.load(tmp_path / "fit", net), x)
    assert predicted(posterior, x).draws.dtype == torch.float32
    if posterior.method != "Laplace":
        plain = posterior.to_module(seed=0)(x.bfloat16()).float()
        torch.testing.assert_close(posterior.predict(x, draws=1, seed=0).draws[0], plain)
    assert posterior.bnn.log_joint(posterior.bnn.net_weights(), x, y).isfinite()


@each(only("sgmcmc", "train", "mean field", "swag", "diagonal Laplace"))
def test_a_pickle_holds_each_draw_once(fit, tmp_path):
    _, x, y = example("dense")
    net = nn.Sequential(nn.Linear(4, 40), *(nn.Linear(40, 40) for _ in range(8)), nn.Linear(40, 3))
    posterior = fit(bk.lift(net), (x, y))
    posterior.save(tmp_path / "fit")
    pickled = pickle.dumps(posterior)
    assert len(pickled) < 2.5 * (tmp_path / "fit").stat().st_size
    assert_same(posterior, pickle.loads(pickled), x)
    assert_same(posterior, copy.deepcopy(posterior), x)
