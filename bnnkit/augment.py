"""Random flips and crops for training, and corruptions of test images.

An augmentation is any callable `augment(x, generator)` from a batch to a batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn import functional

from bnnkit.checks import check_choice, check_count

__all__ = ["CORRUPTIONS", "corrupt", "crop", "flip", "flip_and_crop"]


@dataclass(frozen=True, repr=False)
class _FlipAndCrop:
    """Mirrors half of the images left to right, if `flip`, and shifts each by up to `padding`.

    Examples:
        >>> samples = bk.sgmcmc(bnn, train, augment=bk.augment.flip_and_crop)
    """

    flip: bool
    padding: int

    def __call__(self, x: Tensor, generator: Generator) -> Tensor:
        _check_batch(x)
        if self.padding:
            x = _random_crop(x, self.padding, generator)
        if self.flip:
            mirrored = _random_integers(2, (len(x), 1, 1, 1), generator, x.device).bool()
            x = torch.where(mirrored, x.flip(-1), x)
        return x

    def __repr__(self) -> str:
        if not self.padding:
            return "flip"
        return f"crop(padding={self.padding}{', flip=True' if self.flip else ''})"


def crop(*, padding: int = 4, flip: bool = False) -> Callable[[Tensor, Generator], Tensor]:
    """Pad each image with zeros and cut out a random window of its old size; `flip` also mirrors.

    Examples:
        >>> samples = bk.sgmcmc(bnn, train, augment=bk.augment.crop(padding=2))
    """
    return _FlipAndCrop(flip=flip, padding=check_count("padding", padding))


flip = _FlipAndCrop(flip=True, padding=0)
"""Mirrors half of the images left to right. Pass it as `augment=bk.augment.flip`."""

flip_and_crop = crop(padding=4, flip=True)
"""The usual augmentation of CIFAR-10: `flip`, and a shift of up to 4 pixels."""


def corrupt(images: Tensor | np.ndarray, kind: str, severity: int, *, seed: int = 0) -> Tensor:
    """A damaged copy of `images`, which are [N, C, H, W] in [0, 1].

    `kind` is one of `CORRUPTIONS`, and `severity` runs from 1 (mild) to 5. Over that range:

    - "noise" adds Gaussian noise with an sd of 0.04 to 0.3;
    - "blur" has a σ of 1.5% to 7% of the shorter side;
    - "contrast" keeps 75% to 15% of the distance from each channel's mean;
    - "brightness" adds 0.1 to 0.5;
    - "pixelate" keeps 75% to 25% of the resolution.

    Examples:
        >>> shifted = bk.augment.corrupt(x_test, "blur", 3)
    """
    check_choice("kind", kind, CORRUPTIONS)
    check_choice("severity", check_count("severity", severity), range(1, 6))
    generator = Generator().manual_seed(check_count("seed", seed, minimum=0))
    x = images if isinstance(images, Tensor) else torch.from_numpy(np.array(images))
    _check_batch(x)
    if not x.is_floating_point():
        raise TypeError(f"images must be floats in [0, 1], got {x.dtype}. Divide bytes by 255.")
    outside = ~((x >= 0) & (x <= 1))
    if outside.any():
        row = int(outside.flatten(1).any(1).nonzero()[0])
        raise ValueError(
            f"images must lie in [0, 1], but row {row} has {x[row][outside[row]][0]:.4g}. "
            "Scale them to that range, and standardise only after corrupting."
        )
    damage, strengths = _CORRUPTIONS[kind]
    return damage(x, strengths[severity - 1], generator).clamp(0, 1)


def _check_batch(x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"Images must be one tensor [rows, C, H, W], got a {type(x).__name__}.")
    if x.ndim != 4:
        raise ValueError(
            f"Images must have shape [rows, C, H, W], got {tuple(x.shape)}. "
            "Reshape them; grey images have C = 1."
        )
    if x.shape[3] in (1, 3) and min(x.shape[1:3]) > 4:
        raise ValueError(
            f"Images must have shape [rows, C, H, W], but {tuple(x.shape)} seems to have its "
            "channels last. Use x.permute(0, 3, 1, 2)."
        )


def _random_integers(
    high: int, shape: tuple[int, ...], generator: Generator, device: torch.device
) -> Tensor:
    drawn = torch.randint(high, shape, generator=generator, device=generator.device)
    # A copy from a GPU to the host must block, or it could be read before it arrives.
    return drawn.to(device, non_blocking=device.type != "cpu")


def _random_crop(x: Tensor, padding: int, generator: Generator) -> Tensor:
    rows, _, height, width = x.shape
    if padding >= min(height, width):
        raise ValueError(
            f"padding={padding} can shift a {height} × {width} image out of sight. "
            f"Use crop(padding=...) with less than {min(height, width)}."
        )
    top, left = _random_integers(2 * padding + 1, (2, rows), generator, x.device)
    windows = functional.pad(x, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(rows, device=x.device), :, top, left]


def _noise(x: Tensor, std: float, generator: Generator) -> Tensor:
    # Drawn on the CPU in float32, so that a seed means the same on every device and dtype.
    return x + std * torch.randn(x.shape, generator=generator, dtype=torch.float32).to(x)


def _blur(x: Tensor, share: float, _: Generator) -> Tensor:
    channels, sigma = x.shape[1], share * min(x.shape[2:])
    radius = math.ceil(3 * sigma)
    # Each tap is the Gaussian's mass over one pixel, which stays meaningful for sigma below 1.
    edges = torch.arange(-radius, radius + 2, dtype=torch.float64) - 0.5
    mass = torch.special.ndtr(edges / sigma).diff()
    kernel = (mass / mass.sum()).to(x).expand(channels, 1, 1, -1)
    x = functional.pad(x, [radius] * 4, mode="replicate")
    x = functional.conv2d(x, kernel, groups=channels)
    return functional.conv2d(x, kernel.mT, groups=channels)


def _contrast(x: Tensor, factor: float, _: Generator) -> Tensor:
    return x.mean((2, 3), keepdim=True).lerp(x, factor)


def _brightness(x: Tensor, offset: float, _: Generator) -> Tensor:
    return x + offset


def _pixelate(x: Tensor, share: float, _: Generator) -> Tensor:
    height, width = x.shape[2:]
    size = (max(1, round(share * height)), max(1, round(share * width)))
    coarse = functional.adaptive_avg_pool2d(x, size)
    return functional.interpolate(coarse, (height, width), mode="nearest-exact")


# Each kind, with its strength at severities 1 to 5.
_CORRUPTIONS: dict[str, tuple[Callable[[Tensor, float, Generator], Tensor], tuple[float, ...]]] = {
    "noise": (_noise, (0.04, 0.08, 0.13, 0.2, 0.3)),
    "blur": (_blur, (0.015, 0.025, 0.035, 0.05, 0.07)),
    "contrast": (_contrast, (0.75, 0.55, 0.4, 0.25, 0.15)),
    "brightness": (_brightness, (0.1, 0.2, 0.3, 0.4, 0.5)),
    "pixelate": (_pixelate, (0.75, 0.6, 0.45, 0.35, 0.25)),
}
CORRUPTIONS = tuple(_CORRUPTIONS)
"""The kinds that `corrupt` takes: "noise", "blur", "contrast", "brightness" and "pixelate"."""
