import logging
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import bnnkit as bk
from bnnkit.gradients.joint import JointGradient
from bnnkit.likelihoods import Bernoulli, Categorical, Gaussian
from bnnkit.mcmc.integrator import Move
from bnnkit.mcmc.samplers.base import Plan
from bnnkit.mcmc.samplers.langevin import Langevin
from bnnkit.mcmc.target import Target
from bnnkit.model.scales import apply_scales, noncentred_log_prior
from bnnkit.run.context import start_run
from tests.architectures import ARCHITECTURES, dense, example

KERNEL = "C++ kernel"
WIDTHS = st.sampled_from([1, 2, 5, 16, 17, 33, 48, 70, 130])


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def exact_gradient(run, position, x, y):
    """In the non-centred position, by autograd in float64. `y` is as the run holds it."""
    bnn, y = run.bnn.adapted().double(), y.double() if y.is_floating_point() else y
    with torch.enable_grad():
        flat = position.double().requires_grad_()
        views = [run.layout.views(z) for z in flat]
        values = torch.stack(
            [bnn.log_likelihood(apply_scales(bnn.sites, z), x.double(), y) for z in views]
        )
        prior = noncentred_log_prior(bnn.sites, run.layout.views(flat))
        return values.detach(), torch.autograd.grad((values + prior).sum(), flat)[0]


class PerUnit(bk.priors.Auto):
    def latent_scales(self, role):
        shape = (role.shape[0], *[1] * (len(role.shape) - 1))
        return super().latent_scales(role) | {"log_unit_gain": (bk.priors.Laplace(0.3), shape)}


PRIORS = [bk.priors.Gaussian, bk.priors.Laplace, bk.priors.StudentT, bk.priors.Auto]
PRIORS += [bk.priors.Horseshoe, PerUnit]
ACTIVATIONS = [nn.ReLU(True), nn.LeakyReLU(0.2), nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.GELU()]
TASKS = ["categorical", "bernoulli", "given noise", "inferred noise", "heteroscedastic", "counts"]


@settings(max_examples=60)
@given(
    widths=st.lists(WIDTHS, min_size=2, max_size=4),
    rows=st.sampled_from([2, 15, 16, 64, 65, 150]),
    activation=st.sampled_from(ACTIVATIONS),
    task=st.sampled_from(TASKS),
    prior=st.sampled_from(PRIORS),
    center=st.sampled_from(["zero", "net"]),
    bias=st.booleans(),
    is_weighted=st.booleans(),
)
def test_a_step_follows_the_gradient_of_log_joint(
    widths, rows, activation, task, prior, center, bias, is_weighted
):
    torch.manual_seed(rows)
    columns = widths[-1] + (task == "categorical")
    outputs, layers = columns * (1 + (task == "heteroscedastic")), [nn.Flatten()]
    for pair in zip(widths, [*widths[1:-1], outputs], strict=False):
        layers += [nn.Linear(*pair, bias=bias), activation]
    x, y = torch.randn(rows, 1, widths[0]), 3 + 5 * torch.randn(rows, columns)
    likelihood, y = {
        "categorical": (Categorical(), y.argmax(1)),
        "bernoulli": (Bernoulli(), y > 3),
        "given noise": (Gaussian(torch.rand(columns) + 1), y),
        "inferred noise": (Gaussian(standardize=y), y),
        "heteroscedastic": (bk.likelihoods.Heteroscedastic(standardize=y), y),
        "counts": (bk.likelihoods.Poisson(), y.abs().floor()),
    }[task]
    bnn = bk.lift(nn.Sequential(*layers[:-1]), prior(center=center), likelihood)
    data = (x, y, 2 * torch.rand(rows)) if is_weighted else (x, y)
    with start_run(bnn, data, batch_size=None, seed=0, compile=True) as run:
        position, y = run.fresh_weights(2), run.batches.rows.y
        start, (value, expected) = position.clone(), exact_gradient(run, position, x, y)
        gradient, found = JointGradient(run, position), torch.zeros_like(position)
        assert relative_error(gradient.add_to(found, next(run.batches.epoch(2)), 1.0), value) < 1e-5
        assert relative_error(found, expected) < 1e-4

        chains = native_chains(run, position)
        chains.redraw(0.0, torch.rand(len(bnn.sites)) + 0.5)
        chains.state.momentum.fill_(1.0)
        assert relative_error(chains.apply([Move(0.5, 0.0, 2.0, 0.1)])[0], value) < 1e-5
        assert relative_error(chains.state.momentum, 0.5 + 2 * expected) < 1e-4
        torch.testing.assert_close(
            position, start + 0.1 * chains.state.momentum * chains.inverse_mass
        )


def native_chains(run, position):
    target = Target(run, position, JointGradient(run, position), 1.0)
    assert target.kernel is not None
    plan = Plan(bk.schedules.Constant(2), 1.0, 0.9, 1, None, None, False)
    return Langevin(target, plan).state.integrator


def test_the_noise_is_standard_normal_and_independent():
    bnn = bk.lift(nn.Linear(1000, 500, bias=False))
    with start_run(bnn, (torch.zeros(2, 1000), [0, 1]), seed=0, compile=True) as run:
        chains, draws = native_chains(run, run.fresh_weights(2)), []
        for _ in range(2):
            chains.apply([Move(0.0, 1.0, 0.0, 0.0)])
            draws.append(chains.state.momentum.double())
    noise = torch.cat(draws)  # two steps of two chains
    assert stats.kstest(noise.flatten(), "norm").pvalue > 1e-4
    tail = 2 * stats.norm.sf(3.5) * noise.numel()
    assert abs((noise.abs() > 3.5).sum() - tail) < 4 * math.sqrt(tail)
    series = torch.cat([noise, *(noise[:1].roll(lag) for lag in (1, 4, 8, 16, 32))])
    for values in (series, series.square()):
        correlation = values.corrcoef() - torch.eye(len(series))
        assert correlation.abs().max() < 4.5 / math.sqrt(noise.shape[1])


def test_each_epoch_shows_each_row_once_in_a_new_order():
    # With one-hot rows, the gradient's support is the batch.
    bnn = bk.lift(nn.Linear(11, 1, bias=False), bk.priors.Gaussian(1e20), Gaussian(1.0))
    with start_run(bnn, (torch.eye(11), torch.ones(11)), batch_size=4, seed=0, compile=True) as run:
        chains, seen = native_chains(run, run.fresh_weights(2)), []
        chains.position.zero_()
        for _ in range(6):
            chains.apply([Move(0.0, 0.0, 1.0, 0.0)])
            seen.append(chains.state.momentum.clone())
    batches = torch.stack(seen).view(2, 3, 2, 11)  # epochs, batches, chains, rows
    assert ((batches > 0).sum(1) == 1).all()
    torch.testing.assert_close(batches.sum(-1), torch.full((2, 3, 2), 11.0))  # scaled by N / B
    assert len(batches[:, 0].flatten(0, 1).unique(dim=0)) == 4


class Functional(nn.Module):
    def __init__(self, twist=None):
        super().__init__()
        self.second, self.first, self.twist = nn.Linear(5, 3), nn.Linear(4, 5), twist

    def forward(self, x):
        hidden = torch.tanh(self.first(x.view(x.size(0), -1)))
        hidden = nn.functional.dropout(hidden, 0.5, self.training)
        return self.second(self.twist(hidden) if self.twist else hidden)


def way_taken(net, x, y, mode="sample"):
    with start_run(bk.lift(net), (x, y), seed=0, compile=True) as run:
        return JointGradient(run, run.fresh_weights(1), mode).likelihood.describe().split(" (")[0]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_only_plain_stacks_go_to_the_kernel(name):
    assert (way_taken(*example(name)) == KERNEL) == (name in ("dense", "used twice"))


def test_a_net_is_recognised_by_what_it_computes():
    data = example("dense")[1:]
    assert way_taken(Functional(), *data) == KERNEL
    assert way_taken(Functional(), *data, mode="train") != KERNEL
    for twist in (torch.relu, lambda h: 2 * h, lambda h: h if h.sum() > -99 else -h):
        assert way_taken(Functional(twist), *data) != KERNEL
    frozen = Functional()
    frozen.first.bias.requires_grad_(False)
    assert way_taken(frozen, *data) != KERNEL


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, hidden: hidden.view(hidden.shape))
    backward = staticmethod(lambda _, gradient: -gradient)


class Odd(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.a, self.b, self.compute = nn.Linear(4, 6), nn.Linear(4, 6), compute
        self.shift, self.vector = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.compute(self, x)


@pytest.mark.filterwarnings("ignore:In eval mode", "ignore:The net's outputs have no gradient")
@pytest.mark.parametrize(
    ("compute", "likelihood", "shape"),
    [
        (lambda net, x: net.a(x).view(-1, 2, 3), Categorical(), (2,)),
        (lambda net, x: net.a(x).view(-1, 2, 3), Gaussian(), (2, 3)),
        (lambda net, x: net.a(x).unsqueeze(-1), Gaussian(), (6,)),
        (lambda net, x: nn.functional.linear(x, net.a.weight, net.shift), Categorical(), ()),
        (lambda net, x: nn.functional.linear(x.view(-1, 2, 2), net.vector, None), Gaussian(), (2,)),
        (lambda net, x: Reversed.apply(net.a(x)), Categorical(), ()),
        (lambda net, x: net.a(x) if len(x) % 2 else net.b(x), Categorical(), ()),
    ],
    ids=["labels", "grid", "column", "one bias", "vector", "own backward", "branch on rows"],
)
def test_nets_that_only_resemble_a_stack_get_their_own_gradient(compute, likelihood, shape):
    bnn = bk.lift(Odd(compute), likelihood=likelihood)
    data = torch.randn(21, 4), torch.randint(3, (21, *shape))
    with start_run(bnn, data, batch_size=11, seed=0) as run:
        position = run.fresh_weights(1)
        gradient = JointGradient(run, position, steps=2000)
        assert KERNEL not in gradient.likelihood.describe()
        for batch in run.batches.epoch(1):
            found, flat = torch.zeros_like(position), position[0].clone().requires_grad_()
            gradient.add_to(found, batch, 1.0)
            with torch.enable_grad():
                weights = run.layout.views(flat)
                run.bnn.log_joint(weights, batch.x[0], batch.y[0], num_data=21).backward()
            assert relative_error(found[0], flat.grad) < 1e-4


def sample(**options):
    schedule = bk.schedules.Cyclical(2, 300)
    net, x, y = bk.nets.fcnn(20, 3, width=40), torch.randn(40, 20), torch.arange(40) % 3
    return bk.sgmcmc(bk.lift(net), (x, y), schedule=schedule, seed=0, progress=False, **options)


def test_threads_do_not_change_the_draws():
    runs = []
    for threads in (2, 1):
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        runs.append(sample())
    assert runs[0].settings["gradient"] == KERNEL
    torch.testing.assert_close(runs[0].weights, runs[1].weights, rtol=0, atol=0)


def test_the_settings_say_when_only_the_gradient_is_in_the_kernel():
    assert sample(augment=lambda x, _: x).settings["gradient"] == "C++ kernel (gradient only)"


def test_without_a_compiler_the_run_carries_on_with_one_note(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with caplog.at_level(logging.WARNING, "bnnkit"):
        assert sample().settings["gradient"] == "traced"
    assert ["no-such-compiler" in record.getMessage() for record in caplog.records] == [True]


def test_a_huge_step_is_noticed_in_the_kernel():
    with pytest.raises(bk.DivergenceError, match=r"Chain \d diverged at step \d+"):
        sample(lr=1e6)


def test_batches_of_another_width_never_reach_the_kernel():
    with pytest.raises(ValueError, match="takes 4 float32 features"):
        bk.sgmcmc(
            bk.lift(dense()), example("dense")[1:], augment=lambda x, _: x[:, :2], compile=True
        )
