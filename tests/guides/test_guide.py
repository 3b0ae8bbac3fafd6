import copy
from functools import partial

import pyro
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from torch import nn

import bnnkit as bk
from tests.architectures import dense, example

GUIDES = [bk.guides.mean_field, bk.guides.low_rank, bk.guides.rank1]
BRIEF = {"schedule": bk.schedules.Cyclical(1, 3), "compile": False, "seed": 0}
every_guide = pytest.mark.parametrize("build", GUIDES)
every_pyro_model = pytest.mark.parametrize(
    "build", [*GUIDES, partial(bk.guides.rank1, components=2, objective="mixture")]
)


@pytest.fixture(autouse=True)
def _own_store():
    with pyro.get_param_store().scope():
        yield


def values(guide):
    return torch.cat([p.detach().flatten() for p in guide.parameters()])


def train_in_pyro(guide, x, y, steps, elbo=None):
    svi = SVI(guide.model, guide, pyro.optim.Adam({"lr": 0.05}), elbo or Trace_ELBO())
    return [svi.step(x, y, num_data=100 * len(x)) for _ in range(steps)]


@pytest.mark.parametrize("build", GUIDES[:2])
def test_starts_narrow_around_the_nets_weights(build):
    net = dense()
    guide = build(bk.lift(net))
    for name, weight in net.named_parameters():
        assert torch.equal(guide.mean[name], weight)
        assert guide.std[name].max() < 0.011 * guide.bnn.sites[name].std


@every_guide
def test_building_and_fitting_leave_global_state_and_the_guide_alone(build):
    net, x, y = example("dense")
    state = torch.get_rng_state()
    guide = build(bk.lift(net))
    before = values(guide)
    bk.svi(guide, (x, y), **BRIEF)
    assert not list(pyro.get_param_store().keys())
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(values(guide), before)
    with pytest.warns(UserWarning, match="left this one at its start"):
        Predictive(guide.model, guide=guide, num_samples=1)(x)


@every_guide
def test_pyro_trains_it_in_place_and_never_its_twin(build):
    net, x, _ = example("dense", rows=30)
    y = x[:, :3].argmax(1)
    bnn = bk.lift(net)
    guide, twin = build(bnn), build(bnn)
    copied, start = copy.deepcopy(guide), values(guide)
    losses = train_in_pyro(guide, x, y, 30)
    assert max(losses[-4:]) < 0.7 * losses[0]
    trained = values(guide)
    for other in (twin, copied):
        assert torch.equal(values(other), start)
        train_in_pyro(other, x, 2 - y, 1)
        assert not torch.equal(values(other), start)
    assert torch.equal(values(guide), trained)

    fit = bk.svi(guide, (x, y), lr=1e-7, **BRIEF)
    torch.testing.assert_close(values(fit.guide()), trained, atol=1e-5, rtol=0)


@every_pyro_model
@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_of_a_fitted_guide(build, parallel):
    net, x, y = example("dense")
    guide = bk.svi(build(bk.lift(net)), (x, y), **BRIEF).guide()
    draws = Predictive(guide.model, guide=guide, num_samples=5, parallel=parallel)(x)
    assert draws["obs"].shape == (5, 12)


@every_pyro_model
def test_pyros_other_elbos_and_particles(build):
    net, x, y = example("dense")
    guide = build(bk.lift(net))
    options = {"num_particles": 3, "vectorize_particles": True, "max_plate_nesting": 1}
    plain = Trace_ELBO().loss(guide.model, guide, x, y)
    for elbo in (Trace_ELBO(**options), TraceMeanField_ELBO()):
        # Wrong broadcasting would count something three times.
        assert elbo.loss(guide.model, guide, x, y) == pytest.approx(plain, rel=0.3)


@every_guide
def test_guide_and_model_move_together(build):
    net, x, y = example("dense")
    guide = build(bnn := bk.lift(net))
    bnn.double()
    assert {w.dtype for w in guide(x).values()} == {torch.float64}
    assert bk.svi(guide, (x, y), **BRIEF).sample(1)["0.weight"].dtype == torch.float64
    guide.to("meta")
    assert {bnn.device.type, guide.loc.device.type} == {"meta"}


@every_guide
def test_mean_and_std_are_those_of_the_draws(build):
    net, x, y = example("dense")
    guide = build(bk.lift(net))
    with torch.no_grad():
        for parameter in guide.parameters():
            parameter.normal_(std=0.3)
        guide.log_scale -= 1.5
    count = 2000
    draws = bk.svi(guide, (x, y), lr=1e-9, **BRIEF).sample(count, seed=0)["0.weight"]
    z = (draws - guide.mean["0.weight"]) / guide.std["0.weight"]
    assert z.mean(0).abs().max() < 5 / count**0.5
    assert ((z.square().mean(0) - 1).abs() < 5 * z.square().std(0) / count**0.5).all()


@pytest.mark.parametrize(
    ("build", "options", "error", "cause"),
    [
        (bk.guides.low_rank, {"rank": 0}, ValueError, "rank must be at least 1"),
        (bk.guides.low_rank, {"rank": 2.5}, TypeError, "whole number"),
        (bk.guides.low_rank, {"rank": 44}, ValueError, "more than the model's 43"),
        (bk.guides.rank1, {"components": 0}, ValueError, "components"),
        (bk.guides.rank1, {"objective": "sum"}, ValueError, "objective must be one of"),
        (bk.guides.rank1, {"prior": bk.priors.Matern()}, TypeError, "factors' prior"),
        (bk.guides.rank1, {"prior": bk.priors.Gaussian(center="net")}, ValueError, "centred at 1"),
    ],
)
def test_senseless_options(build, options, error, cause):
    with pytest.raises(error, match=cause):
        build(bk.lift(dense()), **options)


@every_guide
def test_a_plain_net_is_refused(build):
    with pytest.raises(TypeError, match=r"bk\.lift"):
        build(dense())


def test_low_rank_never_needs_a_dense_covariance():
    bnn = bk.lift(nn.Linear(1000, 500))  # a dense covariance would take 1,000 GB
    guide = bk.guides.low_rank(bnn, rank=2)
    x, y = torch.randn(4, 1000), torch.arange(4)
    assert bk.svi(guide, (x, y), **BRIEF).trace.elbo.isfinite().all()
    with pytest.raises(ValueError, match="GB"):
        guide.covariance()
