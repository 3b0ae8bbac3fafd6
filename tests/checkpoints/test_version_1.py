"""Checkpoints that the first release wrote keep their draws and go on.

NAME.result holds what that release returned for the whole run.
"""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

import bnnkit as bk
from bnnkit.files import read_stored, unnest
from tests.checkpoints.runs import Constant, Cyclical, data, fit, model, sample, swag, train

FOLDER = Path(__file__).parents[1] / "fixtures/version_1/checkpoints"
RUNS = {
    "sgmcmc": partial(sample, lr=None, schedule=Cyclical(4, 3, burn_in=1)),
    "metropolis": partial(sample, metropolis=True, schedule=Constant(6, draws=5)),
    "default": partial(bk.sgmcmc, model(), data(4), chains=2, cycles=7, seed=0, progress=False),
    "svi": fit,
    "averaged": partial(fit, schedule=Constant(10), lr=0.01, chains=1),
    "train": train,
    "swag": partial(swag, lr=0.05),
}
STAGES = [file.stem for file in sorted(FOLDER.iterdir()) if not file.stem.endswith(".result")]


def resumed(stage, path, **options):
    name = stage.partition(".")[0]
    shutil.copy(FOLDER / f"{stage}.safetensors", path)
    released = bk.load(FOLDER / f"{name}.result.safetensors", model())
    return RUNS[name](checkpoint=path, **options), released


@pytest.mark.parametrize("stage", STAGES)
def test_it_keeps_what_it_had_and_finishes(stage, path):
    found, released = resumed(stage, path)
    assert not found.interrupted
    assert found.schedule == getattr(released, "schedule", None)
    if found.kind != "samples":  # Optimisers take the very same steps.
        torch.testing.assert_close(found._state()[0], released._state()[0], rtol=1e-3, atol=1e-4)
        return
    kept = unnest("newest", read_stored(FOLDER / f"{stage}.safetensors").tensors)
    count = kept["weights"].shape[1] if kept else 0
    assert (count > 0) == ("warming" not in stage)
    for name, draws in found.weights.items():
        assert draws.shape == released.weights[name].shape
        assert draws.isfinite().all()
        assert torch.equal(draws[:, :count], released.weights[name][:, :count])
    if "finished" in stage.split("."):  # Neither knows its speed.
        assert all("schedule" in bk.diagnose(each, data()).next_step for each in (found, released))


@pytest.mark.parametrize("name", ["sgmcmc", "svi", "default"])
def test_a_finished_one_is_extended(name, path):
    found, released = resumed(f"{name}.finished", path, cycles=9)
    assert found.schedule.cycles == 9
    assert found.draws > released.draws
    again = RUNS[name](checkpoint=path, cycles=9)
    torch.testing.assert_close(again.weights, found.weights, rtol=0, atol=0)


def test_one_of_another_run_is_still_refused(path):
    with pytest.raises(ValueError, match=r"temperature is 1\.0 there and 0\.5 here"):
        resumed("sgmcmc.finished", path, temperature=0.5)
    with pytest.raises(ValueError, match="the data's targets"):
        resumed("sgmcmc.finished", path, rows=(data()[0], data()[1].flip(0)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inferred_noise_starts_at_the_bits_that_the_checksum_of_a_start_holds(dtype):
    y = torch.randn(5, 50) * 30
    likelihood = bk.likelihoods.Gaussian(standardize=y)
    bnn = bk.lift(torch.nn.Linear(2, 50, dtype=dtype), likelihood=likelihood)
    released = torch.tensor(likelihood.scaling.std, dtype=dtype).log() - 1
    assert bnn.net_weights()["log_noise"].equal(released)
