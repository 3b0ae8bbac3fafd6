import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from bnnkit import nets


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (nets.fcnn, 785 * 100 + 101 * 100 + 101 * 10),
        (lambda: nets.fcnn(64, depth=2), 65 * 100 + 101 * 10),
        (lambda: nets.fcnn(5, 2, depth=1), 6 * 2),
        (nets.cnn, 10 * 64 + (9 * 64 + 1) * 64 + (64 * 7 * 7 + 1) * 10),
        (nets.resnet20, 272_474),  # published as 0.27M
        (nets.wide_resnet, 36_479_194),  # 36.5M
        (lambda: nets.wide_resnet(depth=16, width=8), 10_961_370),  # 11.0M
        (lambda: nets.wide_resnet(depth=40, width=2), 2_243_546),  # 2.2M
    ],
)
def test_parameter_counts(build, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in build().parameters()) == count


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
def test_fcnn_is_its_formula(activation):
    net, x = nets.fcnn(12, 3, width=5, activation=activation), torch.randn(4, 3, 2, 2)
    act = getattr(torch, activation)
    assert torch.equal(net(x), net.head(act(net.dense2(act(net.dense1(x.flatten(1)))))))


@given(st.integers(1, 3), st.integers(8, 15), st.integers(8, 15), st.integers(2, 4))
def test_cnn_fits_any_image_size(channels, height, width, depth):
    net = nets.cnn((channels, height, width), 7, channels=2, depth=depth)
    assert net(torch.zeros(2, channels, height, width)).shape == (2, 7)


@pytest.mark.parametrize(
    "build", [nets.resnet20, lambda *a, **k: nets.wide_resnet(*a, depth=16, width=2, **k)]
)
def test_resnets_halve_the_image_twice_and_use_every_weight(build):
    net, x = build(4, in_channels=1), torch.randn(2, 1, 12, 12)
    sizes = []
    net.stage3.register_forward_hook(lambda _, __, output: sizes.append(output.shape[2:]))
    logits = net(x)
    assert logits.shape == (2, 4)
    assert sizes == [(3, 3)]
    functional.cross_entropy(logits, torch.tensor([0, 1])).backward()
    assert all(p.grad.any() for p in net.parameters())


def test_a_block_with_a_silent_branch_passes_its_input_on():
    x = torch.randn(2, 16, 4, 4)
    plain, wide = nets.resnet20().stage1[0], nets.wide_resnet(depth=10, width=1).stage1[0]
    for block in (plain, wide):
        nn.init.zeros_(block.conv2.weight)
    assert torch.equal(plain(x), x.relu())
    assert torch.equal(wide(x), x)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_wide_resnet_is_random_only_with_dropout(dropout):
    net, x = nets.wide_resnet(depth=10, width=1, dropout=dropout), torch.randn(2, 3, 8, 8)
    assert torch.equal(net(x), net(x)) == (dropout == 0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nets.fcnn(depth=0), "depth must be at least 1"),
        (lambda: nets.fcnn(outputs=0), "outputs must be at least 1"),
        (lambda: nets.fcnn(activation="gelu"), "'relu', 'tanh', 'sigmoid', got 'gelu'"),
        (lambda: nets.cnn((28, 28)), "channels, height, width"),
        (lambda: nets.cnn((32, 32, 3)), "channels first"),
        (lambda: nets.wide_resnet(depth=20), r"6 n \+ 4"),
        (lambda: nets.wide_resnet(dropout=1), "below 1"),
    ],
)
def test_bad_options_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
