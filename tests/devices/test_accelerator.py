"""What must hold on a GPU. Each test runs on a simulated one, and on CUDA if there is one."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import bnnkit as bk
from bnnkit import loading, memory
from bnnkit.data.batches import Batch
from bnnkit.data.inputs import map_inputs, named_inputs
from bnnkit.gradients.joint import JointGradient
from bnnkit.run.context import start_run
from tests.architectures import ARCHITECTURES, dense, example
from tests.devices.methods import QUIET, STEPPING


def regression(likelihood=bk.likelihoods.Gaussian, outputs=2, rows=12):
    x, y = torch.randn(rows, 2, 3, 3), 50 + 9 * torch.randn(rows, 2)
    net = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, outputs))
    return net, likelihood(standardize=y), (x, y)


def assert_travels(posterior, net, x, device, path):
    """Saved from `device` and loaded on the CPU, then back, it holds the same and predicts."""
    posterior.save(path)
    on_cpu = bk.load(path, net)
    on_cpu.save(path)
    back = bk.load(path, on_cpu.bnn.adapted().to(device))
    assert (on_cpu.bnn.device.type, back.bnn.device) == ("cpu", device)
    expected = posterior.predict(x, seed=1).draws
    torch.testing.assert_close(back.predict(x, seed=1).draws, expected)
    found = on_cpu.predict(x, seed=1).draws
    if type(posterior) is bk.Samples:  # Fresh draws differ, as each device has its own generator.
        torch.testing.assert_close(found, expected)
    assert found.shape == expected.shape


def test_faults_are_noticed(device, waits):
    ones = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="two devices"):
        ones + torch.ones(2)
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(2, device=device, generator=torch.Generator())
    with pytest.raises(TypeError, match="numpy"):
        ones.numpy()
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close((ones,), (2 * ones,))
    for waiting in (ones.sum().item, ones.tolist, ones.nonzero, lambda: ones.new_tensor([2.0])):
        before = waits()
        waiting()
        assert waits() > before


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients_and_predictions_equal_the_cpus(name, device):
    # Tracing these, or running blocks of draws, takes the simulator many seconds.
    is_brief = device.type != "cuda" and name in ("lstm", "gru", "attention", "convolutional")
    net, x, y = example(name)
    bnn = bk.lift(net.double(), bk.priors.StudentT())
    weights = {name: site.sample((2, 1 if is_brief else 8)) for name, site in bnn.sites.items()}
    results = []
    for place, compile in [(torch.device("cpu"), False), (device, not is_brief and "auto")]:
        with start_run(bnn, (x, y), device=place, compile=compile) as run:
            position = run.layout.flatten(weights)[:, 0].contiguous().to(place, copy=True)
            rows = next(run.batches.in_order())
            batch = Batch(*(map_inputs(lambda t: torch.stack([t, t]), part) for part in rows))
            gradient, joint = torch.zeros_like(position), JointGradient(run, position)
            for _ in range(1 if is_brief else 2):  # A trace must follow the position as it moves.
                position.mul_(0.5)
                joint.add_to(gradient, batch, 1.0)
        moved = {name: w.to(place) for name, w in weights.items()}
        samples = bk.Samples.of_run(run.bnn, moved, "the prior", {})
        results.append((gradient.cpu(), samples.predict(x).draws))
    torch.testing.assert_close(*results)


def test_arrays_are_moved_to_the_device_once(device, waits):
    net, x, y = example("several inputs")
    with start_run(bk.lift(net), (x, y.numpy()), batch_size=4, device=device) as run:
        before = waits()
        for batch in run.batches.epoch(2):
            assert {t.device for t in [*named_inputs(batch.x).values(), batch.y]} == {device}
        assert waits() == before


def waits_in_steps(fit, bnn, data, waits, augment=lambda x, generator: x, **options):
    """The waits in three batches of a long run, once its set-up and its graph's check are over."""
    counts = []

    class EnoughError(Exception):
        pass

    def note(x, generator):
        counts.append(waits())
        if len(counts) == 13:
            raise EnoughError
        return augment(x, generator)

    with pytest.raises(EnoughError):
        fit(bnn, data, epochs=200, batch_size=len(data[1]) // 8, augment=note, **options)
    return [later - earlier for earlier, later in itertools.pairwise(counts[9:])]


@pytest.mark.parametrize("method", STEPPING)
def test_no_step_waits_for_the_device(method, device, waits):
    net, likelihood, data = regression(rows=32)
    bnn = bk.lift(net, {"0.weight": bk.priors.Matern(), "*": bk.priors.StudentT()}, likelihood)
    augment = bk.augment.crop(padding=1, flip=True)
    assert waits_in_steps(STEPPING[method], bnn, data, waits, augment, device=device) == [0] * 3


@pytest.mark.parametrize("compile", ["auto", False])
@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (bk.likelihoods.Categorical(), torch.arange(32) % 2),
        (bk.likelihoods.Bernoulli(), torch.eye(32, 2)),
        (bk.likelihoods.Gaussian([0.5, 2.0]), torch.eye(32, 2)),
        (bk.likelihoods.Heteroscedastic(standardize=[1.0, 4.0]), torch.ones(32)),
    ],
)
def test_no_likelihood_waits_for_the_device(likelihood, y, compile, device, waits):
    bnn, data = bk.lift(nn.Linear(4, 2), bk.priors.Laplace(), likelihood), (torch.randn(32, 4), y)
    found = waits_in_steps(STEPPING["sgmcmc"], bnn, data, waits, device=device, compile=compile)
    assert found == [0] * 3


@pytest.mark.parametrize("method", STEPPING)
def test_each_result_can_be_saved_on_one_device_and_loaded_on_another(method, device, tmp_path):
    net, likelihood, (x, y) = regression()
    bnn = bk.lift(net.double(), likelihood=likelihood)
    posterior = STEPPING[method](bnn, (x, y), device=device)
    assert (bnn.device.type, posterior.bnn.device) == ("cpu", device)
    assert {w.device for w in posterior.sample(2).values()} == {device}
    assert {w.device for w in posterior.to_module().parameters()} == {device}
    assert_travels(posterior, net, x, device, tmp_path / "fit.safetensors")


@pytest.mark.filterwarnings("ignore:The net looks untrained")
@pytest.mark.parametrize(
    ("name", "structure", "subset"),
    [("convolutional", "kron", "all"), ("dense", "full", "last_layer"), ("lstm", "diag", "all")],
)
def test_laplace_equals_the_cpus(name, structure, subset, device, tmp_path):
    if name == "lstm" and device.type != "cuda":
        pytest.skip("The case is for cuDNN, which differentiates only in training mode.")
    net, x, y = example(name, rows=4)
    options = {"structure": structure, "subset": subset, "tune": None, **QUIET}
    ours, cpus = (
        bk.guides.laplace(bk.lift(net.double()), (x, y), device=place, **options)
        for place in (device, "cpu")
    )
    torch.testing.assert_close(ours.output_moments(x), cpus.output_moments(x))
    assert_travels(ours, net, x, device, tmp_path / "fit.safetensors")


@pytest.mark.parametrize("method", ["sgmcmc", "mean field", "train"])
def test_a_seed_repeats_a_run_and_leaves_the_global_stream_alone(method, device):
    net, x, y = example("normalised")  # Its dropout draws from the device's global generator.
    bnn, data = bk.lift(net), TensorDataset(x, y)

    def predictions():
        fit = STEPPING[method](bnn, data, batch_size=6, device=device, compile=False)
        return fit.predict(x, draws=2, seed=0).draws

    torch.manual_seed(1)
    first, after = predictions(), torch.rand(3, device=device)
    torch.manual_seed(1)
    assert torch.equal(after, torch.rand(3, device=device))
    assert torch.equal(first, predictions())


def test_augmentation_on_the_device_only_shifts_and_mirrors(device):
    image = torch.arange(1.0, 37).view(1, 1, 6, 6)
    padded = nn.functional.pad(image, [1] * 4)
    shifts = [padded[..., i : i + 6, j : j + 6] for i in range(3) for j in range(3)]
    expected = torch.cat([*shifts, *(shift.flip(-1) for shift in shifts)])
    augment, generator = bk.augment.crop(padding=1, flip=True), torch.Generator(device)
    found = augment(image.repeat(600, 1, 1, 1).to(device), generator.manual_seed(0))
    assert found.device == device
    assert torch.equal(found.cpu().unique(dim=0), expected.unique(dim=0))


@pytest.mark.parametrize("method", ["sgmcmc", "train", "swag"])
def test_draws_that_outgrow_the_device_wait_on_the_host(method, device, monkeypatch, tmp_path):
    x, y = torch.randint(5, (12, 1)), torch.arange(12) % 3
    net = nn.Sequential(nn.Embedding(5, 3, padding_idx=0), nn.Flatten(), nn.BatchNorm1d(3))
    bnn, fit = bk.lift(net.double()), STEPPING[method]
    expected = fit(bnn, (x, y), device=device, compile=False).predict(x, seed=0).draws
    for module in (memory, loading):
        monkeypatch.setattr(module, "fits_with_room", lambda size, device: False)
    posterior = fit(bnn, (x, y), device=device, compile=False)
    posterior.save(tmp_path / "fit.safetensors")
    for each in (posterior, bk.load(tmp_path / "fit.safetensors", posterior.bnn)):
        torch.testing.assert_close(each.predict(x, seed=0).draws, expected)
        if isinstance(each, bk.Samples):
            assert {w.device.type for w in each.weights.values()} == {"cpu"}
    assert fit(bnn, (x, y), init=posterior, device=device, compile=False).bnn.device == device


def test_the_default_sampler_tunes_itself_and_is_diagnosed(device):
    _, x, y = example("dense")
    schedule = bk.schedules.Cyclical(2, 2, burn_in=1)
    options = {"chains": 2, "schedule": schedule, "device": device, **QUIET}
    samples = bk.sgmcmc(bk.lift(dense()), (x, y), **options)
    report = bk.diagnose(samples, (x.to(device), y.to(device)))
    assert report.metrics == bk.evaluate(samples.predict(x), y)
    torch.testing.assert_close(
        samples.log_likelihood((x, y)), samples.stats["log_likelihood"].double(), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("method", ["sgmcmc", "mean field", "train", "swag"])
def test_a_checkpoint_returns_to_the_device(method, device, tmp_path):
    net, x, y = example("dense")
    options = {"device": device, "compile": False, "checkpoint": tmp_path / "run.safetensors"}
    first, again = (STEPPING[method](bk.lift(net), (x, y), **options) for _ in range(2))
    assert torch.equal(
        first.predict(x, draws=2, seed=0).draws, again.predict(x, draws=2, seed=0).draws
    )


def test_the_metropolis_correction_runs(device):
    net, x, y = example("dense")
    samples = STEPPING["sgmcmc"](bk.lift(net), (x, y), metropolis=True, device=device)
    assert samples.stats["acceptance"].mean() > 0.5  # The step is tiny.


@pytest.mark.filterwarnings("ignore:The net looks untrained")
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_laplace_tunes_itself_as_on_the_cpu(task, device):
    net, x, y = example("dense")
    bnn, options = bk.lift(net.double()), {"subset": "last_layer", **QUIET}
    if task == "regression":
        y = 50 + 9 * torch.randn(12, 3)
        bnn = bk.lift(net, likelihood=bk.likelihoods.Gaussian(standardize=y))
        options |= {"tune": "validation", "validation": (x[:4], y[:4])}
    ours, cpus = (bk.guides.laplace(bnn, (x, y), device=d, **options) for d in (device, "cpu"))
    assert ours.precision_factor == pytest.approx(cpus.precision_factor, rel=1e-3)
    assert len(ours.predict(x, draws=4).to_frame()) == y.numel()
