"""Following `report.next_step` cures each planted fault, or the report says that nothing will."""

import json

import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.schedules import Constant, Cyclical
from tests.diagnostics.test_planted_faults import diagnose, linear, rows, sample, two_modes

FAULTS = {
    "long step": {"lr": 0.1, "mass": 1.0, "momentum": 0.5, "schedule": Constant(1000)},
    "short step": {"lr": 1e-6, "mass": 1.0},
    "minibatch heat": {"batch_size": 4, "lr": 2e-3, "mass": 1.0, "schedule": Constant(120)},
    "exploring": {"schedule": Cyclical(30, 40, explore=0.8)},
    "short cycles": {"schedule": Cyclical(30, 3), "temperature": 0.5},
    "no friction": {"momentum": 0.999999, "lr": 1e-2, "mass": 1.0},
    "rejections": {"lr": 1e6, "metropolis": True, "schedule": Constant(60)},
    "few draws": {"cycles": 8},
    "one chain": {"chains": 1},
}


def followed(bnn, data, **options):
    """The samples and reports of a first run and of at most three that follow its advice."""
    rounds = []
    for _ in range(4):
        samples = sample(bnn, data, **options)
        rounds.append((samples, report := diagnose(samples, data)))
        if report.next_step is None:
            break
        options = options | report.next_step
    return rounds


@pytest.mark.parametrize("fault", FAULTS)
def test_the_next_step_converges_within_three_rounds(fault):
    (first, before), *_, (last, after) = followed(linear(), rows(), **FAULTS[fault])
    assert (before.verdict != "converged", after.verdict) == (True, "converged")
    for name in ("temperature", "metropolis", "batch_size"):  # Alone, it keeps the target.
        default = {"temperature": 1.0, "metropolis": False, "batch_size": 200}[name]
        assert before.next_step.get(name, default) == first.settings[name] == last.settings[name]


def test_a_chain_in_a_poor_mode_starts_again_from_the_others():
    bnn, data, init = two_modes()
    (_, before), *_, (_, after) = followed(bnn, data, init=init, schedule=None)
    assert (before.verdict, after.verdict) == ("not converged", "converged")


def test_a_mode_that_few_chains_found_is_not_taken_for_the_best(monkeypatch):
    """All four are in poor modes of y = sin(4x), and would agree if they began in one of them."""

    class Wave(nn.Linear):
        def forward(self, x):
            return super().forward(x).sin()

    monkeypatch.setattr("bnnkit.mcmc.defaults._FEWEST_STEPS", 60)
    x = torch.linspace(-3, 3, 100)[:, None]
    data = x, (4 * x[:, 0]).sin() + 0.2 * torch.randn(100)
    bnn = bk.lift(Wave(1, 1, bias=False), bk.priors.Gaussian(5.0), bk.likelihoods.Gaussian(0.2))
    init = bk.Samples(bnn, {"weight": torch.tensor([-2.4, -0.1, 1.4, -5.5]).view(4, 1, 1, 1)})
    stopped = sample(bnn, data, init=init, schedule=None, until="converged").settings["stopped"]
    assert "separate modes" in stopped
    *_, (last, report) = followed(bnn, data, init=init, schedule=None)
    assert report.verdict == "converged"
    assert (last.weights["weight"] - 4).abs().max() < 0.1


def test_for_modes_that_are_equally_good_it_says_that_longer_runs_will_not_help():
    bnn, data, init = two_modes(second=3)
    report = diagnose(sample(bnn, data, init=init, schedule=None), data)
    assert (report.verdict, report.next_step) == ("not converged", None)
    assert "Longer runs will not help: each chain mixes well" in str(report)
    assert sample(bnn, data, init=init, schedule=None, until="converged").settings["stopped"] == (
        "longer runs will not help"
    )


def test_for_near_zero_noise_it_names_a_larger_noise(monkeypatch):
    monkeypatch.setattr("bnnkit.mcmc.defaults._MOST_STEPS", 1000)
    x, _ = rows(60, 3)
    data, net = (x, x.prod(1)), nn.Sequential(nn.Linear(3, 20), nn.ReLU(), nn.Linear(20, 1))
    samples = sample(bk.lift(net, likelihood=bk.likelihoods.Gaussian(1e-3)), data, schedule=None)
    report = diagnose(samples, data)
    assert (report.verdict, report.next_step) == ("not converged", None)
    assert "fix a larger noise" in " ".join(str(report).split())


def test_it_prints_a_call_that_works_with_the_same_checkpoint_and_survives_a_file(tmp_path):
    bnn, data, path = linear(), rows(), tmp_path / "run.safetensors"
    samples = sample(bnn, data, checkpoint=path, schedule=Cyclical(30, 3))
    content, report = path.read_bytes(), diagnose(samples)
    [call] = [line.strip() for line in str(report).splitlines() if "bk.sgmcmc(" in line]
    call = f"{call[:-1]}, checkpoint=path, seed=0, progress=False)"
    names = {"bk": bk, "bnn": bnn, "data": data, "samples": samples, "path": path}
    longer = eval(call, names)
    assert longer.schedule == report.next_step["schedule"]
    assert path.read_bytes() == content
    assert torch.equal(eval(call, names).weights["weight"], longer.weights["weight"])
    samples.save(tmp_path / "samples")
    assert str(diagnose(bk.load(tmp_path / "samples", bnn))) == str(report)
    report.save(tmp_path / "report.json")
    stated = json.loads((tmp_path / "report.json").read_text())["next_step"]
    assert stated["options"]["schedule"]["epochs"] == longer.schedule.epochs
    assert stated["seconds"] > 0


@pytest.mark.parametrize("seed", range(3))
def test_chains_that_have_not_left_a_shared_start_never_pass(seed):
    """One huge column sets the step, so the other weight stays where it began."""
    x, noise = torch.randn(200, 3, generator=torch.Generator().manual_seed(seed)).split(2, 1)
    x, y = x * torch.tensor([1e6, 1.0]), x[:, 0] - 2 * x[:, 1] + noise[:, 0]
    net = nn.Linear(2, 1, bias=False)
    net.weight.data = torch.tensor([[1e-6, -0.2]])
    bnn = bk.lift(net, bk.priors.Gaussian(1.0), bk.likelihoods.Gaussian(std=1.0))
    with pytest.warns(UserWarning, match="The inputs are not scaled"):
        samples = sample(bnn, (x, y), init="net", mass=1.0, seed=seed)
    assert samples.weights["weight"][..., 1].mean() == pytest.approx(-0.2, abs=0.01)
    assert any("not left their shared start" in r for r in diagnose(samples, (x, y)).reasons)
