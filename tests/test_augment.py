import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from torch.nn import functional

from bnnkit import augment


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(
    ("transform", "padding", "flips"),
    [
        (augment.flip, 0, [False, True]),
        (augment.crop(padding=2), 2, [False]),
        (augment.flip_and_crop, 4, [False, True]),
    ],
    ids=repr,
)
def test_each_row_is_one_of_the_windows_and_all_are_equally_likely(transform, padding, flips):
    image = torch.rand(2, 5, 6)
    padded = functional.pad(image, [padding] * 4)
    shifts = range(2 * padding + 1)
    windows = [
        (padded.flip(-1) if flip else padded)[:, top : top + 5, left : left + 6]
        for flip, top, left in itertools.product(flips, shifts, shifts)
    ]
    batch = transform(image.expand(3000, -1, -1, -1), seeded())
    counts = [int((batch == window).flatten(1).all(1).sum()) for window in windows]
    assert sum(counts) == len(batch)
    assert min(counts) > 0
    assert stats.chisquare(counts).pvalue > 1e-4  # Correct code fails for 1 seed in 10,000.


@given(
    st.tuples(st.integers(0, 4), st.integers(1, 3), st.integers(5, 9), st.integers(5, 9)),
    st.sampled_from([torch.float32, torch.float64, torch.uint8]),
)
def test_rows_stay_apart_and_only_the_generator_is_used(shape, dtype):
    labels = torch.arange(1, shape[0] + 1, dtype=dtype)
    x = labels.view(-1, 1, 1, 1).expand(shape).clone()
    before, state = x.clone(), torch.get_rng_state()
    batch = augment.flip_and_crop(x, seeded())
    assert (batch.shape, batch.dtype) == (x.shape, dtype)
    assert torch.equal(batch.amax((1, 2, 3)), labels)
    assert torch.equal(batch, augment.flip_and_crop(x, seeded()))
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), state)


def test_augmenting_reads_no_value_on_the_host():
    # A meta tensor has no values, so any such read would raise.
    assert augment.flip_and_crop(torch.empty(4, 3, 8, 8, device="meta"), seeded()).is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_images():
    x = torch.rand(8, 3, 8, 8)
    expected = augment.flip_and_crop(x, seeded())
    assert torch.equal(augment.flip_and_crop(x.cuda(), seeded()).cpu(), expected)
    assert augment.flip_and_crop(x.cuda(), torch.Generator("cuda")).is_cuda
    for kind in augment.CORRUPTIONS:
        on_gpu = augment.corrupt(x.double().cuda(), kind, 3)
        torch.testing.assert_close(on_gpu.cpu(), augment.corrupt(x.double(), kind, 3))


@pytest.mark.parametrize("transform", [augment.flip, augment.crop(), augment.flip_and_crop])
def test_the_repr_rebuilds_the_augmentation(transform):
    assert eval(repr(transform), vars(augment)) == transform


@pytest.mark.parametrize("kind", augment.CORRUPTIONS)
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 32, 28)])
def test_damage_grows_with_severity(kind, shape):
    x = functional.avg_pool2d(torch.rand(64, *shape, dtype=torch.float64), 3, 1, padding=1)
    distances = [0.0]
    for severity in range(1, 6):
        damaged = augment.corrupt(x, kind, severity)
        assert (damaged.shape, damaged.dtype) == (x.shape, x.dtype)
        assert 0 <= damaged.min() <= damaged.max() <= 1
        distances.append(float((damaged - x).square().mean()))
    assert all(a < b for a, b in itertools.pairwise(distances))


def test_blur_is_a_gaussian_filter_of_the_enlarged_image():
    x = np.random.default_rng(0).random((1, 2, 20, 24))
    zoom, sigma = 9, 0.07 * 20
    fine = x.repeat(zoom, 2).repeat(zoom, 3)
    fine = ndimage.gaussian_filter(fine, (0, 0, sigma * zoom, sigma * zoom), mode="nearest")
    centres = fine[..., zoom // 2 :: zoom, zoom // 2 :: zoom]
    # The two differ by the tails that they cut off, whose mass is about 1e-4 per axis.
    np.testing.assert_allclose(augment.corrupt(x, "blur", 5), centres, atol=5e-4)


def test_contrast_brightness_and_pixelate_are_their_formulas():
    x = torch.rand(2, 3, 8, 8)
    mean = x.mean((2, 3), keepdim=True)
    blocks = x.view(2, 3, 2, 4, 2, 4).mean((3, 5), keepdim=True).expand(2, 3, 2, 4, 2, 4)
    torch.testing.assert_close(augment.corrupt(x, "contrast", 3), mean + 0.4 * (x - mean))
    torch.testing.assert_close(augment.corrupt(x, "brightness", 2), (x + 0.2).clamp(max=1))
    torch.testing.assert_close(augment.corrupt(x, "pixelate", 5), blocks.reshape(x.shape))


def test_noise_has_its_stated_size_and_follows_the_seed():
    x, state = torch.full((100, 1, 20, 20), 0.5), torch.get_rng_state()
    noisy = augment.corrupt(x, "noise", 2)
    # Four standard errors of a standard deviation. Clipping is six deviations away.
    assert abs(noisy.std() / 0.08 - 1) < 4 / (2 * x.numel()) ** 0.5
    assert torch.equal(noisy, augment.corrupt(x.numpy(), "noise", 2))
    assert not torch.equal(noisy, augment.corrupt(x, "noise", 2, seed=1))
    assert torch.equal(torch.get_rng_state(), state)


IMAGES = torch.zeros(2, 1, 8, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: augment.flip(torch.zeros(2, 64), seeded()), r"got \(2, 64\)"),
        (lambda: augment.flip(torch.zeros(2, 8, 8, 3), seeded()), "channels last"),
        (lambda: augment.flip({"x": IMAGES}, seeded()), "got a dict"),
        (lambda: augment.crop(padding=0), "padding must be at least 1"),
        (lambda: augment.crop(padding=8)(IMAGES, seeded()), "out of sight"),
        (lambda: augment.corrupt(IMAGES, "fog", 1), "'noise'.*got 'fog'"),
        (lambda: augment.corrupt(IMAGES, "blur", 0), "severity"),
        (lambda: augment.corrupt(IMAGES, "blur", 6), "severity"),
        (lambda: augment.corrupt(IMAGES.byte(), "blur", 1), "255"),
        (lambda: augment.corrupt(IMAGES - 1, "blur", 1), "row 0 has -1"),
        (lambda: augment.corrupt(IMAGES / 0, "blur", 1), "row 0 has nan"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
