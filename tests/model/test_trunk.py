"""A fixed trunk runs once a row, and cutting it off never changes a result."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import bnnkit as bk
from bnnkit.mcmc.defaults import default_schedule
from bnnkit.mcmc.linear.recognition import linear_model
from bnnkit.model.trunk import find_cut
from bnnkit.run.context import start_run
from bnnkit.run.trunk import past_trunk
from bnnkit.schedules import Cyclical

QUIET = {"seed": 0, "progress": False, "compile": False, "batch_size": 50}
SHORT = {"schedule": Cyclical(3, 4), **QUIET}
ROWS, PROBE_ROWS = 200, 40


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.trunk, self.head, self.after = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.norm, self.dropout = nn.BatchNorm1d(4), nn.Dropout(0.01)
        self.shift, self.body = nn.Parameter(torch.randn(4)), forward

    def forward(self, x):
        return self.body(self, x, self.trunk(x).tanh())


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, gradient: -gradient)


def written_into(net, x, h):
    outputs = torch.zeros_like(h)
    outputs[:, :2].add_(net.head(h)[:, :2])
    return outputs + net.shift


CUT = {
    "plain": lambda net, x, h: net.head(h),
    "logits": lambda net, x, h: SimpleNamespace(logits=nn.ReLU()(net.head(h)) + net.shift),
    "skip": lambda net, x, h: torch.cat([net.head(h) + h, x], dim=1),
    "in place": lambda net, x, h: h.add_(net.head(h.clone())).relu_(),
    "fixed after": lambda net, x, h: net.after(net.head(h)) @ net.after.weight.T,
    "sizes": lambda net, x, h: net.head(h).view(2 * len(x), 2).flip(1).reshape(len(x), 4),
    "norm": lambda net, x, h: net.head(net.norm(h)),
    "indexed": lambda net, x, h: net.head(h)[:, np.array([3, 0])],
    "reads its dtype": lambda net, x, h: net.head(h.to(net.head.weight.dtype)),
}
WHOLE = {
    "branches on the weights": lambda net, x, h: net.head(h) * (2 if net.shift.sum() > 0 else 1),
    "mixes rows": lambda net, x, h: net.head(h - h.mean(0)),
    "batch maximum": lambda net, x, h: net.head(h / x.abs().max()),
    "idle clamp": lambda net, x, h: net.head(h / x.max().clamp(min=20)),
    "rescales large batches": lambda net, x, h: net.head(h / 255 if x.max() > 20 else h),
    "closed gate": lambda net, x, h: net.head(h + 0 * h.flip(0)),
    "random": lambda net, x, h: net.head(h + 1e-9 * torch.randn_like(h)),
    "random in NumPy": lambda net, x, h: net.head(h + 1e-9 * np.random.rand()),
    "rare dropout": lambda net, x, h: net.head(net.dropout(h)),
    "own backward": lambda net, x, h: Reversed.apply(net.head(h)),
    "hidden write": written_into,
    "differs in training": lambda net, x, h: net.head(2 * h if net.training else h),
    "no trunk": lambda net, x, h: net.after(x @ net.head.weight[:3]),
}


def lifted(forward):
    prior = bk.priors.Gaussian()
    return bk.lift(Net(forward).double(), {"trunk.*": None, "after.*": None, "*": prior})


@settings(max_examples=30)
@given(name=st.sampled_from(list(CUT)), rows=st.integers(2, 9), seed=st.integers(0, 1000))
def test_the_head_on_features_is_the_net_on_inputs(name, rows, seed):
    torch.manual_seed(seed)
    bnn, x = lifted(CUT[name]), torch.randn(rows, 3).double()
    cut = find_cut(bnn, torch.randn(1, 3).double(), ["sample", "train"])
    weights = {name: site.sample() for name, site in bnn.sites.items()}
    for mode in ("eval", "sample"):
        expected = bnn.network(weights, x, mode)
        torch.testing.assert_close(cut.bnn.network(weights, cut.features(x), mode), expected)


@pytest.mark.parametrize("name", WHOLE)
def test_a_doubtful_net_is_left_whole(name):
    assert find_cut(lifted(WHOLE[name]), torch.randn(5, 3).double(), ["train"]) is None


@pytest.mark.parametrize("largest", range(4))
def test_a_trunk_that_divides_by_the_largest_token_is_left_whole(largest):
    class Tokens(Net):
        def forward(self, x):
            return self.head(self.trunk(x.double() / x.max()))

    x = torch.ones(4, 3, dtype=torch.int64) + torch.arange(4).roll(largest)[:, None]
    assert (
        find_cut(bk.lift(Tokens(None).double(), {"head.*": bk.priors.Gaussian(), "*": None}), x)
        is None
    )


def test_rows_that_take_another_branch_are_noticed():
    bnn = lifted(lambda net, x, h: net.head(h) * (-1 if x.min() < -50 else 1))
    x = torch.cat([torch.randn(5, 3), torch.full((1, 3), -99.0)]).double()
    weights = {name: site.sample((1, 4)) for name, site in bnn.sites.items()}
    expected = [bnn.network({n: w[0, i] for n, w in weights.items()}, x) for i in range(4)]
    with pytest.warns(UserWarning, match="BatchNorm"):
        samples = bk.Samples(bnn, weights)
    torch.testing.assert_close(samples.predict(x).draws, torch.stack(expected))


METHODS = {
    # Left to choose, it would give a linear head another mass than it gives the whole net.
    "sgmcmc": lambda bnn, data, **more: bk.sgmcmc(bnn, data, chains=2, mass=1.0, **SHORT, **more),
    "mean-field": lambda bnn, data, **m: bk.svi(bk.guides.mean_field(bnn), data, **SHORT, **m),
    "rank-1": lambda bnn, data, **more: bk.svi(bk.guides.rank1(bnn), data, **SHORT, **more),
    "train": lambda bnn, data, **more: bk.train(bnn, data, members=2, epochs=5, **QUIET, **more),
    "swag": lambda bnn, data, **more: bk.swag(bnn, data, epochs=6, **QUIET, **more),
}


def counted_problem():
    """A model, its data, and the numbers of rows in the calls of its trunk."""
    calls = []
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3), nn.BatchNorm1d(3)).double()
    net[0].requires_grad_(False).register_forward_hook(lambda _, x, h: calls.append(len(h)))
    return bk.lift(net), (torch.randn(ROWS, 3).double(), torch.arange(ROWS) % 3), calls


@pytest.mark.parametrize("method", METHODS)
def test_each_method_runs_the_trunk_once_a_row_with_the_same_result(method, monkeypatch, tmp_path):
    bnn, (x, y), calls = counted_problem()
    bnn = bk.lift(bnn.net[:3])
    fit = METHODS[method](bnn, (x, y))
    assert sum(calls) < ROWS + PROBE_ROWS
    calls.clear()
    probs = fit.predict(x, seed=0).probs
    assert sum(calls) < ROWS + PROBE_ROWS
    fit.save(tmp_path / "fit.safetensors")
    assert torch.equal(
        bk.load(tmp_path / "fit.safetensors", bnn.net).predict(x, seed=0).probs, probs
    )

    monkeypatch.setattr(bk.BNN, "fixed", [])  # Now nothing is cut.
    torch.testing.assert_close(METHODS[method](bnn, (x, y)).predict(x, seed=0).probs, probs)
    assert sum(calls) > 10 * ROWS


@pytest.mark.parametrize(("always_kept", "epochs"), [(2**28, 4000), (0, 1000)])
def test_free_memory_does_not_change_the_default_schedule(always_kept, epochs, monkeypatch):
    """A dense head on kept features earns long cycles: 40 steps for each of its 100 weights."""
    trunk = nn.Sequential(nn.Linear(3, 24), nn.LayerNorm(24)).requires_grad_(False)
    bnn, data = bk.lift(nn.Sequential(trunk, nn.Linear(24, 4))), (torch.randn(8, 3), [0, 1] * 4)
    monkeypatch.setattr("bnnkit.run.trunk._ALWAYS_KEPT", always_kept)
    for free in (0, 10**12):
        monkeypatch.setattr("bnnkit.memory.free_memory", lambda device, free=free: free)
        with start_run(bnn, data) as whole:
            run = past_trunk(whole)
            assert (run is whole) == (free == always_kept == 0)
            assert default_schedule(run).epochs == epochs
            if free:
                assert (linear_model(run, may_take_all=True) is None) == (always_kept == 0)


def test_norm_layers_in_the_head_keep_their_statistics(monkeypatch):
    bnn, (x, y), calls = counted_problem()
    probs = METHODS["sgmcmc"](bnn, (x, y)).predict(x).probs
    assert sum(calls) < 2 * (ROWS + PROBE_ROWS)
    monkeypatch.setattr(bk.BNN, "fixed", [])
    torch.testing.assert_close(METHODS["sgmcmc"](bnn, (x, y)).predict(x).probs, probs)


class Jittered(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row] + (row == ROWS - 1) * torch.randn(3), self.y[row]


def test_inputs_that_change_between_epochs_go_through_the_trunk_each_time():
    bnn, data, calls = counted_problem()
    METHODS["train"](bk.lift(bnn.net[:3]), DataLoader(TensorDataset(*data), shuffle=True))
    assert sum(calls) < ROWS + PROBE_ROWS
    for arguments in ({"data": Jittered(*data)}, {"data": data, "augment": lambda x, _: x + 0}):
        calls.clear()
        METHODS["train"](bnn, **arguments)
        assert sum(calls) > 10 * ROWS


def test_mc_dropout_keeps_the_dropout_of_a_fixed_trunk():
    net = nn.Sequential(nn.Linear(3, 20).requires_grad_(False), nn.Dropout(), nn.Linear(20, 2))
    assert bk.mc_dropout(bk.lift(net)).predict(torch.randn(4, 3)).draws.std(0).min() > 0.01
