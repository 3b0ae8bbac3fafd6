"""Which path a run takes, and that each gives the loop's gradients."""

import logging
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import bnnkit as bk
from bnnkit.gradients.gradient import Gradient
from bnnkit.gradients.traced import recorder
from bnnkit.run.context import start_run
from bnnkit.runtime import threads
from tests.architectures import ARCHITECTURES, example

SHORT = bk.schedules.Constant(4, draws=2, burn_in=0)
mixes_rows_on_purpose = pytest.mark.filterwarnings("ignore:In eval mode")


@pytest.fixture
def as_if_large(monkeypatch):
    """Small nets get the pieces and workers of large ones."""
    monkeypatch.setattr(recorder, "_CACHE_BYTES", 1)
    monkeypatch.setattr(recorder, "_FEWEST_ROWS", 2)
    monkeypatch.setattr(recorder, "_SHORTEST_PIECE", 1e-12)
    monkeypatch.setattr(recorder, "_BYTES_PER_WEIGHT_BYTE", 1e-9)
    monkeypatch.setattr("bnnkit.gradients.gradient._TINY_CONVOLUTIONS", 0)
    monkeypatch.setattr(recorder, "_WORTH_A_WORKER", 1e-12)
    monkeypatch.setattr(recorder, "_WORK_PER_OVERHEAD", 0)
    with threads(2):
        yield


def gradients(bnn, data, *, chains=2, mode="sample", steps=0, row_parts=2, **options):
    """Values and gradients over two epochs at ever new positions, and the way taken."""
    with start_run(bnn, data, seed=0, **{"batch_size": 7} | options) as run:
        position = run.fresh_weights(chains)

        def objective(weights, batch):
            return run.bnn.log_likelihood(weights, *batch, mode)

        gradient = Gradient(objective, run.layout, position, run, steps=steps, row_parts=row_parts)
        found = []
        for batch in [*run.batches.epoch(chains), *run.batches.epoch(chains)]:
            out = torch.ones_like(position)
            for _ in range(2):  # as the tuner does, which needs the batch left as it was
                values = gradient.add_to(out, batch, 0.5)
            found.append(torch.cat([values[:, None], out], dim=1))
            position.copy_(run.fresh_weights(chains))
    return torch.stack(found), gradient.describe()


def way_that_equals_the_loop(net, x, y=None, **options):
    bnn = net if isinstance(net, bk.BNN) else bk.lift(net)
    data = x, torch.arange(len(x)) % 3 if y is None else y
    found, way = gradients(bnn, data, **options)
    expected, plain = gradients(bnn, data, **options | {"compile": False})
    assert plain == "loop (compile=False)"
    tolerance = {} if bnn.dtype == torch.float64 else {"rtol": 1e-3, "atol": 1e-4}
    torch.testing.assert_close(found, expected, **tolerance)
    return way


class Images(nn.Module):
    def __init__(self, twist=lambda self, hidden: hidden):
        super().__init__()
        self.conv, self.head, self.twist = nn.Conv2d(2, 3, 3), nn.Linear(18, 3), twist
        self.register_buffer("zero", torch.zeros(()))

    def forward(self, x):
        hidden = self.twist(self, self.conv(x).relu())
        return self.head(hidden.view(len(x), -1))


def images(rows=13):
    return torch.randn(rows, 2, 5, 4)


@pytest.mark.parametrize("chains", [1, 3])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_workers_and_pieces_equal_the_loop_on_every_net(as_if_large, name, chains):
    way = way_that_equals_the_loop(*example(name, rows=14), chains=chains)
    mixes_rows = name in ("normalised", "convolutional")
    assert way.startswith("loop") == (name == "branching")
    if name != "branching":
        assert ("pieces" in way) == (chains == 1 and not mixes_rows)
        assert ("worker" in way) == (chains > 1 or not mixes_rows)


@mixes_rows_on_purpose
@settings(max_examples=8)
@given(rows=st.integers(2, 30), batch_size=st.integers(2, 16), chains=st.integers(1, 3))
def test_no_batch_size_is_frozen(rows, batch_size, chains):
    net = Images(lambda _, hidden: hidden * len(hidden)).double()
    way = way_that_equals_the_loop(net, images(rows + 1), batch_size=batch_size, chains=chains)
    assert way.startswith("traced")


def test_a_net_that_flattens_with_view_runs_channels_last_in_pieces(as_if_large):
    way = way_that_equals_the_loop(Images().double(), images())
    assert way == "traced, chain by chain, channels last, 3 pieces, on worker threads"


@pytest.mark.parametrize("chains", [1, 2])
@pytest.mark.parametrize(
    "layers",
    [
        (nn.ReLU(), nn.MaxPool2d(2)),
        (nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, padding=1)),
        (nn.ReLU(), nn.MaxPool2d(2), nn.Threshold(0.5, 1.0, inplace=True)),
    ],
)
def test_pooling_beside_operations_in_place_is_traced(layers, chains):
    net = nn.Sequential(nn.Conv2d(2, 3, 3), *layers, nn.Flatten(), nn.Linear(12, 3)).double()
    x = torch.randn(7, 2, 6, 6)
    assert way_that_equals_the_loop(net, x, chains=chains).startswith("traced")


def test_pieces_are_taken_only_where_the_objective_allows(as_if_large):
    assert "pieces" not in way_that_equals_the_loop(Images().double(), images(), row_parts=0)


@mixes_rows_on_purpose
@pytest.mark.parametrize(
    "twist",
    [
        pytest.param(lambda _, h: h - h.mean(0), id="centred"),
        pytest.param(lambda _, h: h * (1 + 1e-3 * len(h)), id="batch size"),
        pytest.param(lambda net, h: h + net.zero * h.flip(0), id="closed gate"),
        pytest.param(lambda _, h: h / h.max().clamp(min=1e3), id="idle clamp"),
    ],
)
def test_a_net_that_mixes_rows_keeps_its_batch_whole(as_if_large, twist):
    way = way_that_equals_the_loop(Images(twist).double(), images())
    assert way == "traced, chain by chain, channels last, on worker threads"


def _write_to_a_view(_, hidden):
    hidden = hidden * 1
    hidden.view(len(hidden), -1).mul_(1.001)
    return hidden


def test_a_net_that_writes_to_a_view_keeps_the_usual_layout(as_if_large):
    way = way_that_equals_the_loop(Images(_write_to_a_view).double(), images())
    assert way.startswith("traced")
    assert "channels last" not in way


@mixes_rows_on_purpose
@pytest.mark.parametrize(
    "twist",
    [
        pytest.param(lambda _, h: h * 2 if h.mean() > 0.4 else h, id="branch"),
        pytest.param(lambda _, h: h * h.mean().tolist(), id="tolist"),
        pytest.param(lambda _, h: h * float(h.detach().numpy().mean()), id="numpy"),
        pytest.param(lambda _, h: h / len(h[h >= 0.1]), id="mask"),
        pytest.param(lambda _, h: h / len(h.nonzero()), id="nonzero"),
    ],
)
@pytest.mark.parametrize("chains", [1, 2])
def test_a_net_that_reads_values_stays_in_the_loop_with_one_note(caplog, twist, chains):
    net = Images(twist).double()
    way = way_that_equals_the_loop(net, images(), chains=chains)
    assert way.startswith("loop, channels last (Python reads")
    data = images(), torch.arange(13) % 3
    bk.train(bk.lift(net), data, members=chains, epochs=4, compile=True, progress=False)
    assert [("cannot be traced" in message) for message in caplog.messages] == [True]


class Overwriting(nn.Module):
    def forward(self, x):
        total, start = x.new_zeros(4), torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=x.dtype)
        total[:2] += 1
        return x.mul_(2) + total + start.mul_(2)


@pytest.mark.parametrize("chains", [1, 2])
def test_a_replay_overwrites_neither_its_batch_nor_its_constants(chains):
    net = nn.Sequential(Overwriting(), nn.Linear(4, 3)).double()
    assert way_that_equals_the_loop(net, torch.randn(13, 4), chains=chains) == "traced"


def test_dropout_is_drawn_as_in_the_loop_and_not_on_workers(as_if_large):
    net = Images(lambda net, h: nn.functional.dropout(h.contiguous(), 0.5, net.training))
    way = way_that_equals_the_loop(net.double(), images(), mode="train")
    assert way == "traced, chain by chain, channels last"


def test_workers_give_the_same_draws_in_whichever_order_they_finish(as_if_large):
    bnn, data = bk.lift(Images()), (images(6), torch.arange(6) % 3)
    runs = [
        bk.sgmcmc(bnn, data, chains=3, lr=0.01, schedule=SHORT, seed=0, progress=False)
        for _ in range(3)
    ]
    assert "worker" in runs[0].settings["gradient"]
    for other in runs[1:]:
        torch.testing.assert_close(other.weights, runs[0].weights, rtol=0, atol=0)
    assert torch.get_num_threads() == 2
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("bnnkit")]


@pytest.mark.parametrize(("name", "steps"), [("dense", 2), ("gru", 20)])
def test_a_short_run_is_not_traced_and_says_nothing(caplog, name, steps):
    assert way_that_equals_the_loop(*example(name), steps=steps).startswith("loop")
    assert not caplog.messages


@pytest.mark.parametrize("compile", ["auto", False])
@pytest.mark.parametrize("name", ["dense", "convolutional", "attention", "tied"])
def test_bf16_rounds_the_net_and_nothing_else(name, compile):
    net, x, y = example(name)
    bnn = bk.lift(net)
    exact, _ = gradients(bnn, (x, y), compile=False)
    rounded, way = gradients(bnn, (x, y), compile=compile, precision="bf16")
    assert way.startswith("traced" if compile else "loop")
    assert rounded.dtype == torch.float32
    # bf16 keeps 8 bits, so each of some ten operations adds an error of up to 0.4%.
    errors = (rounded - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert 1e-5 < errors.median() < 0.04
    values = rounded[..., 0]
    assert (values != values.bfloat16().float()).all()


def test_bf16_is_refused_for_a_float64_net():
    net, x, y = example("dense")
    with pytest.raises(ValueError, match="needs a float32 net"):
        gradients(bk.lift(net.double()), (x, y), precision="bf16")


def test_a_fault_of_our_own_is_raised_and_not_turned_into_a_slow_run(monkeypatch):
    monkeypatch.setattr(recorder.Cost, "pieces", lambda *sizes: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        gradients(bk.lift(Images()), (images(), torch.arange(13) % 3))


def test_each_back_end_that_declines_gives_its_reason(caplog):
    with caplog.at_level(logging.INFO, "bnnkit"):
        assert way_that_equals_the_loop(*example("dense"), chains=1, compile=True) == "traced"
    assert "taken whole" in caplog.messages[0]
    assert "one chain" in caplog.messages[1]
