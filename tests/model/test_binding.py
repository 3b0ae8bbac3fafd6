"""A model meets data in unusual circumstances."""

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import bnnkit as bk
from bnnkit.data.batches import ArrayRows
from bnnkit.model.binding import bind


@pytest.mark.parametrize("convert", [lambda bnn: bnn, lambda bnn: bnn.double()])
def test_inference_mode_changes_nothing(convert):
    def fit():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
        prior = {"1.*": None, "*": bk.priors.Gaussian(center="net")}
        x, y = torch.randn(12, 4), torch.arange(12) % 3
        options = {"schedule": bk.schedules.Cyclical(2, 3), "seed": 0, "progress": False}
        return bk.sgmcmc(convert(bk.lift(net, prior)), (x, y), **options).predict(x).probs

    with torch.inference_mode():
        inside = fit()
    torch.testing.assert_close(inside, fit(), rtol=0, atol=0)


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(5, 1), nn.Linear(4, 5)

    def forward(self, x):
        return self.head(self.body(x))


def test_noise_with_wrongly_guessed_columns_never_broadcasts():
    x, y = torch.randn(12, 4), torch.randn(12)
    bnn = bk.lift(HeadFirst(), likelihood=bk.likelihoods.Gaussian())
    for call in (bnn, lambda *data: bnn.log_joint(bnn.net_weights(), *data)):
        with pytest.raises(ValueError, match=r"noise has 5 columns.*standardize=y_train"):
            call(x, y)
    mended = bk.lift(HeadFirst(), likelihood=bk.likelihoods.Gaussian(standardize=y))
    assert mended(x, y).shape == bind(bnn, (x, y))[0](x, y).shape == (12, 1)


def test_targets_that_float32_would_round_away_warn():
    x, z = torch.randn(12, 4), torch.linspace(-1, 1, 12, dtype=torch.float64)
    bnn = bk.lift(nn.Linear(4, 1), likelihood=bk.likelihoods.Gaussian())
    for harmless in (z + 1e3, z * 1e9, z * 0 + 0.1):
        bind(bnn, (x, harmless))
    with pytest.warns(UserWarning, match="Subtract its mean"):
        bind(bnn, (x, z + 1e8))
    assert torch.equal(bind(bnn.double(), (x, z + 1e8))[1].y[:, 0], z + 1e8)


def normalised():
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))


def sample(bnn, **options):
    data = torch.arange(48.0).view(12, 4).sin(), torch.arange(12) % 3
    return bk.sgmcmc(
        bnn, data, schedule=bk.schedules.Cyclical(2, 3), seed=0, progress=False, **options
    )


def test_a_posterior_loaded_in_inference_mode_can_be_sampled_further(tmp_path):
    samples = sample(bk.lift(normalised()))
    samples.save(tmp_path / "samples.safetensors")
    with torch.inference_mode():
        loaded = bk.load(tmp_path / "samples.safetensors", normalised())
    found, expected = (sample(start.bnn, init=start).weights for start in (loaded, samples))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_callers_autocast_does_not_reach_the_run():
    bnn = bk.lift(normalised())
    with torch.autocast("cpu", torch.bfloat16):
        inside = sample(bnn)
    torch.testing.assert_close(inside.weights, sample(bnn).weights, rtol=0, atol=0)


def test_predicting_in_pyro_with_batch_statistics_warns():
    bnn, x = bk.lift(normalised()), torch.randn(6, 4)
    bnn(x, torch.arange(6) % 3)
    with pytest.warns(UserWarning, match="statistics of the rows given"):
        bnn(x)


def test_a_split_of_tensors_is_read_as_arrays():
    x, y = torch.randn(12, 4), torch.arange(12) % 3
    split = Subset(Subset(TensorDataset(x, y), torch.tensor([9, 4, 7, 2])), [3, 0, 1])
    _, rows = bind(bk.lift(normalised()), split)
    assert isinstance(rows, ArrayRows)
    assert torch.equal(rows.x, x[[2, 9, 4]])
    assert torch.equal(rows.y, y[[2, 9, 4]])
