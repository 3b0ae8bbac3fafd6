import pickle
import signal
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.mcmc.samplers.langevin import Langevin
from tests.checkpoints.runs import (
    Counter,
    Cyclical,
    assert_same,
    ctrl_c,
    data,
    fit,
    model,
    sample,
    swag,
    train,
)

SCHEDULE = Cyclical(3, 2, draws=2, burn_in=0)
RUNS = [partial(sample, schedule=SCHEDULE), partial(fit, schedule=SCHEDULE), swag]


def whole_and_batches(run):
    """Without the measurements that follow the last draw."""
    counter = Counter()
    with mock.patch.object(Langevin, "final_diagnostics", return_value={}):
        return run(augment=counter), counter.count


def test_ctrl_c_at_any_batch_returns_the_finished_cycles(request):
    # A shell's background jobs start with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    run = partial(sample, schedule=Cyclical(2, 2, draws=2, burn_in=0), chains=1)
    whole, batches = whole_and_batches(run)
    for at in range(batches - 17, batches + 1, 4):
        part = run(augment=Counter(at, lambda _: signal.raise_signal(signal.SIGINT)))
        assert (part.interrupted, part.draws) == (True, 2)
        for found, expected in [(part.weights, whole.weights), (part.stats, whole.stats)]:
            first = {name: value[:, :2] for name, value in expected.items()}
            torch.testing.assert_close(found, first, rtol=0, atol=0)


@pytest.mark.parametrize("run", RUNS)
def test_an_interrupted_result_says_so_everywhere_and_the_run_goes_on(run, path, caplog):
    whole, batches = whole_and_batches(run)
    part = run(augment=Counter(batches - 1, ctrl_c), checkpoint=path)
    assert "Interrupted" in caplog.text
    part.save(path.with_name("part"))
    for posterior in (part, bk.load(path.with_name("part"), model())):
        assert posterior.interrupted
        assert "interrupted" in repr(posterior)
    bk.diagnose(part, data()).save(path.with_name("report.json"))
    assert "interrupted: these" in path.with_name("report.json").read_text()
    assert not whole.interrupted
    assert "interrupted" not in repr(whole)
    assert_same(run(augment=Counter(), checkpoint=path), run(augment=Counter()))


@pytest.mark.parametrize("run", [*RUNS, train])
def test_ctrl_c_before_any_draw_is_raised(run):
    with pytest.raises(KeyboardInterrupt):
        run(augment=Counter(4, ctrl_c))


def diverged(run, at):
    with pytest.raises(bk.DivergenceError) as caught:
        run(augment=Counter(at, lambda x: x * torch.nan))
    return caught.value


@pytest.mark.parametrize("run", RUNS)
def test_a_divergence_carries_the_draws_so_far(run):
    _, batches = whole_and_batches(run)
    error = diverged(run, batches * 5 // 6)
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.chain, copy.step) == (str(error), error.chain, error.step)
    assert_same(copy.samples, error.samples)
    assert error.samples.interrupted
    assert error.samples.predict(data()[0]).probs.isfinite().all()
    assert diverged(run, 6).samples is None


def test_a_divergence_can_be_pickled_even_if_its_net_cannot():
    class Local(nn.Tanh):
        pass

    run = partial(sample, model(Local()), schedule=SCHEDULE)
    error = diverged(run, whole_and_batches(run)[1] * 5 // 6)
    copy = pickle.loads(pickle.dumps(error))
    assert error.samples is not None
    assert (copy.samples, copy.step) == (None, error.step)
