import pytest
import torch
from torch import nn

from bnnkit.estimators.architecture import build, describe
from tests.architectures import Tied, used_twice


def test_torchs_own_layers_are_built_again():
    shared = nn.Hardtanh(-0.5, 2.0)
    net = nn.Sequential(
        nn.Linear(4, 24, bias=False),
        nn.Sequential(nn.PReLU(24), nn.BatchNorm1d(24, eps=0.1), shared, nn.AlphaDropout(0.2)),
        nn.GLU(),
        nn.Unflatten(1, (2, 6)),
        nn.Conv1d(2, 4, 3, padding="same", padding_mode="circular"),
        nn.GroupNorm(2, 4),
        nn.MaxPool1d(2),
        nn.Flatten(),
        nn.LayerNorm(12, bias=False),
        nn.RMSNorm(12),
        *(nn.GELU("tanh"), nn.CELU(0.3), nn.Softplus(3), nn.SiLU(), nn.Identity(), shared),
    ).eval()
    twin, x = build(describe(net)).eval(), torch.randn(3, 4)
    twin.load_state_dict(net.state_dict())
    assert torch.equal(twin(x), net(x))


@pytest.mark.parametrize("make", [Tied, used_twice, lambda: nn.Sequential(Tied())])
def test_a_net_that_needs_code_has_no_description(make):
    assert describe(make()) is None


def test_a_file_can_name_only_layers():
    with pytest.raises(ValueError, match="which this torch lacks"):
        build({"type": "init", "options": {}})
