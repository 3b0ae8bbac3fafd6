"""A model meets data in unusual circumstances."""

import pytest
import torch
from torch import nn

import bnnkit as bk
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
