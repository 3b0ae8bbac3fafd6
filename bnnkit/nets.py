"""Reference networks. Each is a plain `nn.Module` that returns logits from a layer named `head`."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import relu

from bnnkit.checks import check_choice, check_count, check_fraction

__all__ = ["cnn", "fcnn", "resnet20", "tabular", "wide_resnet"]

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}


def fcnn(
    inputs: int = 784,
    outputs: int = 10,
    *,
    width: int = 100,
    depth: int = 3,
    activation: str = "relu",
    dropout: float = 0.0,
) -> nn.Sequential:
    """The dense net of Fortuin et al. (2022). It flattens its input; `depth` counts dense layers.

    Examples:
        >>> net = bk.nets.fcnn(64, 10, depth=2)  # 64-100-10, with layers dense1 and head
    """
    features, width = check_count("inputs", inputs), check_count("width", width)
    check_choice("activation", activation, _ACTIVATIONS)
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    for i in range(1, check_count("depth", depth)):
        layers[f"dense{i}"] = nn.Linear(features, width)
        layers[f"{activation}{i}"] = _ACTIVATIONS[activation]()
        if check_fraction("dropout", dropout):
            layers[f"dropout{i}"] = nn.Dropout(dropout)
        features = width
    layers["head"] = _head(features, outputs)
    return nn.Sequential(layers)


def tabular(inputs: int, outputs: int) -> nn.Sequential:
    """The default net for tables: four hidden layers of 16 tanh units, or more for many outputs.

    Deep and narrow predicts best for its cost, and tanh keeps rows far from the data bounded.

    Examples:
        >>> bnn = bk.lift(bk.nets.tabular(13, 3), bk.priors.Auto(std=1.0))
    """
    width = 16 * min(4, -(-check_count("outputs", outputs) // 8))
    return fcnn(inputs, outputs, width=width, depth=5, activation="tanh")


def cnn(
    shape: Sequence[int] = (1, 28, 28),
    outputs: int = 10,
    *,
    channels: int = 64,
    depth: int = 3,
    activation: str = "relu",
    dropout: float = 0.0,
) -> nn.Sequential:
    """The CNN of Fortuin et al. (2022), for images of `shape` (channels, height, width).

    It has `depth` - 1 padded 3 × 3 convolutions, each with 2 × 2 max-pooling, then a dense layer.

    Examples:
        >>> net = bk.nets.cnn((3, 32, 32), 10)  # layers conv1, conv2 and head
    """
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise ValueError(f"shape must be (channels, height, width) of one image, got {shape!r}.")
    features, height, width = (check_count("Each size in shape", size) for size in shape)
    channels, depth = check_count("channels", channels), check_count("depth", depth, minimum=2)
    check_choice("activation", activation, _ACTIVATIONS)
    shrink = 2 ** (depth - 1)
    if min(height, width) < shrink:
        raise ValueError(
            f"depth={depth} needs images of at least {shrink} × {shrink}, but shape={tuple(shape)} "
            f"means {height} × {width}. Put the channels first, or lower depth."
        )
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for i in range(1, depth):
        layers[f"conv{i}"] = nn.Conv2d(features, channels, 3, padding=1)
        layers[f"{activation}{i}"] = _ACTIVATIONS[activation]()
        layers[f"pool{i}"] = nn.MaxPool2d(2)
        features = channels
    layers["flatten"] = nn.Flatten()
    if check_fraction("dropout", dropout):
        layers["dropout"] = nn.Dropout(dropout)
    layers["head"] = _head(channels * (height // shrink) * (width // shrink), outputs)
    return nn.Sequential(layers)


def resnet20(outputs: int = 10, *, in_channels: int = 3) -> nn.Sequential:
    """ResNet-20 (He et al., 2016) with BatchNorm, and 1 × 1 shortcuts where the size changes.

    Examples:
        >>> net = bk.nets.resnet20(10, in_channels=1)
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        stem=_conv(check_count("in_channels", in_channels), 16),
        norm=nn.BatchNorm2d(16),
        relu=nn.ReLU(),
    )
    for name, blocks in _stages(blocks=3, width=1).items():
        layers[name] = nn.Sequential(*(_ResidualBlock(*block) for block in blocks))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), head=_head(64, outputs))
    return nn.Sequential(layers)


def wide_resnet(
    outputs: int = 10,
    *,
    depth: int = 28,
    width: int = 10,
    dropout: float = 0.0,
    in_channels: int = 3,
) -> nn.Sequential:
    """WRN-`depth`-`width` (Zagoruyko and Komodakis, 2016), with `dropout` inside each block.

    Examples:
        >>> net = bk.nets.wide_resnet(10, depth=16, width=4, dropout=0.1)
    """
    blocks_per_stage, rest = divmod(check_count("depth", depth, minimum=10) - 4, 6)
    if rest:
        raise ValueError(f"depth must be 6 n + 4, such as 10, 16, 22, 28 or 40, got {depth}.")
    width, dropout = check_count("width", width), check_fraction("dropout", dropout)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        stem=_conv(check_count("in_channels", in_channels), 16)
    )
    for name, blocks in _stages(blocks_per_stage, width).items():
        layers[name] = nn.Sequential(*(_WideBlock(*block, dropout) for block in blocks))
    layers.update(
        norm=nn.BatchNorm2d(64 * width),
        relu=nn.ReLU(),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        head=_head(64 * width, outputs),
    )
    return nn.Sequential(layers)


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _conv(inputs, outputs, stride=stride)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = _conv(outputs, outputs)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if inputs != outputs:
            self.shortcut.add_module("conv", _conv(inputs, outputs, size=1, stride=stride))
            self.shortcut.add_module("norm", nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        hidden = relu(self.norm1(self.conv1(x)))
        return relu(self.shortcut(x) + self.norm2(self.conv2(hidden)))


class _WideBlock(nn.Module):
    """Norm and ReLU come before each convolution, that of the shortcut included."""

    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(inputs)
        self.conv1 = _conv(inputs, outputs, stride=stride)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.conv2 = _conv(outputs, outputs)
        self.shortcut = _conv(inputs, outputs, size=1, stride=stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = relu(self.norm1(x))
        hidden = self.dropout(relu(self.norm2(self.conv1(activated))))
        return (x if self.shortcut is None else self.shortcut(activated)) + self.conv2(hidden)


def _stages(blocks: int, width: int) -> dict[str, list[tuple[int, int, int]]]:
    """The input channels, output channels and stride of each block of the three stages."""
    stages, inputs = {}, 16
    for i, (outputs, stride) in enumerate([(16 * width, 1), (32 * width, 2), (64 * width, 2)], 1):
        stages[f"stage{i}"] = [(inputs, outputs, stride)] + [(outputs, outputs, 1)] * (blocks - 1)
        inputs = outputs
    return stages


def _conv(inputs: int, outputs: int, *, size: int = 3, stride: int = 1) -> nn.Conv2d:
    # No bias: the next BatchNorm would cancel it.
    return nn.Conv2d(inputs, outputs, size, stride=stride, padding=size // 2, bias=False)


def _head(features: int, outputs: int) -> nn.Linear:
    return nn.Linear(features, check_count("outputs", outputs))
