"""Steps that are replayed from a graph, against the plain steps that the CPU takes."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bnnkit as bk
from bnnkit.data.batches import ArrayRows, Minibatches
from bnnkit.gradients import capture
from bnnkit.gradients.graphs import graphs_for
from bnnkit.gradients.joint import JointGradient
from bnnkit.mcmc.integrator import Integrator
from bnnkit.mcmc.samplers.isokinetic import Isokinetic
from bnnkit.run.context import start_run
from tests.architectures import example, with_dropout
from tests.devices.conftest import CUDA
from tests.devices.methods import QUIET, STEPPING
from tests.devices.simulator import DEVICE, simulated_device


def test_a_replay_follows_the_step_size_the_mass_and_the_batch(device):
    _, x, y = example("dense", rows=26)  # 8 batches of 3 rows, which are a block, and one of 2
    bnn, ends = bk.lift(nn.Linear(4, 3).double(), bk.priors.StudentT()), []
    for is_captured in (False, True):
        with start_run(bnn, (x, y), batch_size=3, seed=0, device=device) as run:
            position, calls = run.fresh_weights(2), []
            joint = JointGradient(run, position)

            def add_gradient(*args, joint=joint, calls=calls):
                calls.append(args)
                return joint.add_to(*args)

            graphs = graphs_for(run, joint.likelihood) if is_captured else None
            batches = run.batches.endless(2)
            steps = Integrator(
                position, run.layout, add_gradient, batches, run.generator, None, graphs
            )
            for epoch in range(1, 6):
                calls.clear()
                steps.redraw(1.0, position.new_tensor([epoch, 1 / epoch]))
                values = steps.advance(
                    [0.01 * (epoch + t) for t in range(9)], epoch, 1 - 0.1 * epoch
                )
            assert len(calls) == (0 if is_captured else 9)
            ends.append((position, steps.state.momentum, values))
    torch.testing.assert_close(*ends)


@given(st.integers(2, 30), st.integers(1, 12), st.lists(st.booleans(), min_size=30, max_size=30))
def test_indices_name_the_batches_that_would_have_been_read(rows, batch_size, by_index):
    data = ArrayRows(torch.arange(rows), torch.arange(rows))
    ours, plain = (
        Minibatches(data, batch_size, torch.Generator().manual_seed(0)).endless(2) for _ in range(2)
    )
    expected = [batch.y for batch in itertools.islice(plain, 60)]
    for step, is_by_index in enumerate(by_index):
        assert len({y.shape for y in expected[step : step + min(30, ours.alike())]}) == 1
        assert torch.equal(ours.next_indices() if is_by_index else next(ours).y, expected[step])


def with_and_without_graphs(fit, x, monkeypatch):
    """The path of the first, once their predictions are found equal."""
    captured = fit()
    with monkeypatch.context() as patch:
        patch.setattr(capture, "DEVICE_TYPES", ())
        plain = fit()
    draws = [each.predict(x, draws=2, seed=0).draws for each in (captured, plain)]
    torch.testing.assert_close(*draws, rtol=1e-5, atol=1e-6)  # Adam's lr is float32 in a graph.
    if hasattr(plain, "trace"):  # It is computed between steps, from what a replay has left.
        torch.testing.assert_close(captured.trace, plain.trace, rtol=1e-5, atol=1e-6)
    return captured.settings["gradient"]


@pytest.mark.parametrize(
    ("method", "prior", "options"),
    [
        ("sgmcmc", bk.priors.Auto(), {"batch_size": 6, "refresh": 2}),
        ("sgmcmc", bk.priors.Laplace(), {"augment": lambda x, _: x + torch.rand_like(x)}),
        ("mean field", bk.priors.Laplace(), {"batch_size": 6}),
        ("low rank", {"0.*": bk.priors.Gaussian(), "*": bk.priors.StudentT()}, {}),
        ("rank 1", bk.priors.Gaussian(), {}),
        ("train", bk.priors.Gaussian(), {}),
        ("swag", bk.priors.Gaussian(), {}),
    ],
)
def test_a_captured_run_equals_a_plain_one(method, prior, options, device, monkeypatch):
    _, x, y = example("dense")
    bnn, epochs = bk.lift(with_dropout().double(), prior), 6 if "batch_size" in options else 12

    def fit():
        return STEPPING[method](bnn, (x, y), epochs, device=device, **options)

    assert with_and_without_graphs(fit, x, monkeypatch) == "traced; CUDA graph"


def test_a_run_does_not_depend_on_when_its_graphs_were_captured(device, tmp_path):
    net, x, y = example("dense")
    options = {"chains": 2, "lr": 1e-3, "batch_size": 6, "compile": True, "device": device, **QUIET}

    def fit(cycles, checkpoint=None):
        schedule = bk.schedules.Cyclical(cycles, 3, burn_in=0)
        return bk.sgmcmc(bk.lift(net), (x, y), schedule=schedule, checkpoint=checkpoint, **options)

    fit(1, tmp_path / "run.safetensors")
    resumed, whole = fit(2, tmp_path / "run.safetensors"), fit(2)
    assert resumed.settings["gradient"] == "traced; CUDA graph"
    torch.testing.assert_close(dict(resumed.weights), dict(whole.weights), rtol=0, atol=0)


def test_a_generator_is_not_registered_where_torch_deprecates_that(monkeypatch):
    net, x, y = example("dense")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.14.0"))
    with simulated_device():
        fit = STEPPING["sgmcmc"](bk.lift(net), (x, y), 4, device=DEVICE, compile=True)
    assert fit.settings["gradient"] == "traced; CUDA graph"


def test_isokinetic_steps_are_captured_too(device, monkeypatch):
    net, x, y = example("dense")
    monkeypatch.setattr(Isokinetic, "warm_up", lambda self: [2, 3])
    options = {"schedule": bk.schedules.Constant(4, draws=2, burn_in=0), "chains": 2, **QUIET}
    bnn = bk.lift(net.double(), bk.priors.Auto())

    def fit():
        return bk.sgmcmc(bnn, (x, y), sampler="isokinetic", device=device, compile=True, **options)

    assert with_and_without_graphs(fit, x, monkeypatch) == "traced; CUDA graph"


@pytest.mark.parametrize("real_device", [pytest.param("cuda", marks=CUDA.marks)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("method", ["sgmcmc", "mean field"])
@pytest.mark.parametrize("make", [bk.nets.fcnn, bk.nets.cnn, bk.nets.resnet20])
def test_the_reference_nets_are_captured(make, method, precision, real_device):
    x = torch.rand(256, *((3, 32, 32) if make is bk.nets.resnet20 else (1, 28, 28)))
    options = {"batch_size": 32, "precision": precision, "compile": True, "device": real_device}
    fit = STEPPING[method](bk.lift(make()), (x, torch.arange(256) % 10), 8, **options)
    assert fit.settings["gradient"].endswith("CUDA graph")


class Fading(bk.priors.Gaussian):
    """Python changes its pull from batch to batch, which a graph cannot follow."""

    def scorer(self, std):
        return lambda out, deviation, alpha: out.sub_(
            deviation, alpha=100 * alpha / max(1, SEEN[0])
        )


SEEN = [0]


def counting(x, generator):
    SEEN[0] += 1
    return x


class Reading(bk.priors.Gaussian):
    def scorer(self, std):
        return lambda out, deviation, alpha: out.sub_(deviation, alpha=alpha / float(std.max()))


# The last case breaks a real capture, so it stays at the end of this file.
@pytest.mark.parametrize(
    ("prior", "is_screened", "reason"),
    [
        (Fading(), True, "disagrees with plain steps"),
        (Reading(), True, "needs the host"),
        (Reading(), False, "when stream is capturing"),
    ],
)
def test_without_a_graph_the_run_goes_on_with_one_note(
    prior, is_screened, reason, device, monkeypatch, caplog
):
    net, x, y = example("dense")
    if not is_screened:
        monkeypatch.setattr(capture, "_needs_host", lambda *_: False)

    def fit():
        SEEN[0], bnn = 0, bk.lift(net.double(), prior)
        return bk.train(
            bnn, (x, y), epochs=5, augment=counting, device=device, compile=True, **QUIET
        )

    assert with_and_without_graphs(fit, x, monkeypatch) == "traced"
    (note,) = caplog.messages
    assert "cannot be replayed as a CUDA graph" in note
    assert reason in note
