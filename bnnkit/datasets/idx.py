"""MNIST and Fashion-MNIST, which share the IDX format and their file names."""

import gzip
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from bnnkit.datasets.sources import Source, Split, WrongContentError, as_pair, check_md5, md5
from bnnkit.files import PathLike

MNIST = Source(
    "MNIST", "https://ossci-datasets.s3.amazonaws.com/mnist", ("mnist", "MNIST/raw", "MNIST")
)
FASHION_MNIST = Source(
    "Fashion-MNIST",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    ("fashion-mnist", "fashion_mnist", "FashionMNIST/raw", "FashionMNIST"),
)
FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
# Of the uncompressed files, in the order above.
CHECKSUMS = {
    "MNIST": (
        "6bbc9ace898e44ae57da46a324031adb",
        "a25bea736e30d166cdddb491f175f624",
        "2646ac647ad5339dbf082846283269ea",
        "27ae3e4e09519cfbb04c329615203637",
    ),
    "Fashion-MNIST": (
        "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "9018921c3c673c538a1fc5bad174d6f9",
        "8181f5470baa50b63fa0f6fddb340f0a",
        "15d484375f8d13e6eb1aabb0c3f46965",
    ),
}
GZIP_MAGIC = b"\x1f\x8b"


def mnist(root: PathLike | None = None, *, download: bool = False) -> Split:
    """60,000 + 10,000 handwritten digits, as [N, 1, 28, 28] in [0, 1].

    `root` defaults to `BNNKIT_DATA`, and without that to the user's cache folder.

    Examples:
        >>> train, test = bk.datasets.mnist("~/data", download=True)
    """
    return _load(MNIST, root, download)


def fashion_mnist(root: PathLike | None = None, *, download: bool = False) -> Split:
    """60,000 + 10,000 pictures of clothes, as [N, 1, 28, 28] in [0, 1]. `root` is as for `mnist`.

    Examples:
        >>> train, test = bk.datasets.fashion_mnist("~/data", download=True)
    """
    return _load(FASHION_MNIST, root, download)


def _load(source: Source, root: PathLike | None, download: bool) -> Split:
    x, y, x_test, y_test = (
        source.load(
            # Some unpackers restore the name train-images.idx3-ubyte.
            (f"{name}.gz", name, name.replace("-idx", ".idx")),
            partial(_read, title=source.title, checksum=checksum),
            root,
            download,
        )
        for name, checksum in zip(FILES, CHECKSUMS[source.title], strict=True)
    )
    return Split(as_pair(x[:, None], y, scale=255), as_pair(x_test[:, None], y_test, scale=255))


def _read(path: Path, *, title: str, checksum: str) -> np.ndarray:
    if path.is_dir():
        raise WrongContentError("is a folder")
    content = path.read_bytes()
    if content.startswith(GZIP_MAGIC):  # The name cannot tell: browsers unpack and keep the .gz.
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise WrongContentError(f"is cut short or damaged ({error})") from None
    found = md5(content)
    for other, checksums in CHECKSUMS.items():
        if other != title and found in checksums:
            raise WrongContentError(f"belongs to {other}")
    check_md5(found, checksum, "the published content: it is cut short, damaged or another file")
    dimensions = content[3]
    shape = np.frombuffer(content, ">i4", count=dimensions, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
