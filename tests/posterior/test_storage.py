import os

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn

import bnnkit as bk
from bnnkit import files
from tests.architectures import ARCHITECTURES, Residual, dense, example
from tests.gradients.test_gradient import Logistic


def sample(bnn, data):
    schedule = bk.schedules.Cyclical(2, 3, draws=2)
    return bk.sgmcmc(bnn, data, chains=2, schedule=schedule, lr=1e-3, compile=False, progress=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "posterior.safetensors"


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_everything_comes_back_around_a_new_net(name, path):
    net, x, y = example(name)
    family = bk.priors.Matern if name == "convolutional" else bk.priors.StudentT
    saved = sample(bk.lift(net, family(center="net")), (x, y))
    saved.save(path)
    loaded = bk.load(path, example(name)[0])
    torch.testing.assert_close(loaded.predict(x).draws, saved.predict(x).draws, rtol=0, atol=0)
    torch.testing.assert_close(loaded.stats, saved.stats)
    torch.testing.assert_close(loaded.log_prior(), saved.log_prior())
    assert (loaded.settings, loaded.draws_per_cycle) == (saved.settings, 2)


def test_fixed_weights_scaling_and_columns_come_from_the_file(path):
    x = pd.DataFrame(torch.randn(12, 4).numpy(), columns=list("abcd"))
    y = pd.DataFrame(100 + 9 * torch.randn(12, 3).numpy(), columns=list("uvw"))
    rules = {"2.*": bk.priors.Laplace(), "*": None}
    bnn = bk.lift(dense().double(), rules, bk.likelihoods.Gaussian(standardize=y))
    saved = sample(bnn, (x, y))
    saved.save(path)
    for model in (dense(), bnn):
        prediction = bk.load(path, model).predict(x[list("dcba")])
        assert bk.evaluate(prediction, y[list("wvu")]) == bk.evaluate(saved.predict(x), y)


def test_labels_come_from_the_file(path):
    net, x, y = example("dense")
    sample(bk.lift(net), (x, np.array(["a", "b", "c"])[y])).save(path)
    assert bk.load(path, dense()).predict(x).classes == ("a", "b", "c")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), r"\(5, 4\) in the file and"),
        (nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3)), "Tanh in the file and ReLU"),
        (nn.Sequential(*dense(), nn.Linear(3, 3)), "the file lacks 3.weight"),
        (bk.lift(dense(), bk.priors.Laplace()), "0.weight is Gaussian.* and Laplace"),
    ],
)
def test_another_model_is_refused_with_the_difference(other, message, path):
    net, *data = example("dense")
    sample(bk.lift(net), data).save(path)
    with pytest.raises(ValueError, match=message):
        bk.load(path, other)


def test_another_forward_method_is_noticed(path):
    class Doubled(Residual):
        def forward(self, x):
            return 2 * super().forward(x)

    net, *data = example("in place")
    sample(bk.lift(net), data).save(path)
    with pytest.raises(ValueError, match="computes other outputs"):
        bk.load(path, Doubled(in_place=True))


def test_a_users_own_prior_comes_from_the_lifted_model(path):
    net, *data = example("dense")
    bnn = bk.lift(net, Logistic())
    saved = sample(bnn, data)
    saved.save(path)
    torch.testing.assert_close(bk.load(path, bnn).log_prior(), saved.log_prior())
    with pytest.raises(ValueError, match="your own prior, Logistic"):
        bk.load(path, net)


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    net, *data = example("dense")
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        sample(bk.lift(net), data).save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_foreign_truncated_and_newer_files_are_named(path, monkeypatch):
    net, *data = example("dense")
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 99)
        sample(bk.lift(net), data).save(path)
    contents = {
        "format version 99": path.read_bytes(),
        "cut short": path.read_bytes()[:-9],
        "did not write": safetensors.torch.save(net.state_dict()),
    }
    for message, content in contents.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            bk.load(path, net)
