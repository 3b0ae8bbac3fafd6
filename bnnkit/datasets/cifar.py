"""CIFAR-10, from the official binary files or from images sorted into class folders."""

import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image
from torch import Tensor

from bnnkit.checks import listed
from bnnkit.datasets.sources import Source, Split, WrongContentError, as_pair, check_md5, md5
from bnnkit.errors import warn
from bnnkit.files import PathLike

CIFAR10 = Source("CIFAR-10", "https://www.cs.toronto.edu/~kriz", ("cifar10", "cifar-10"))
ARCHIVE = "cifar-10-binary.tar.gz"
ARCHIVE_CHECKSUM = "c32a1d4ab5d03f1284b67883e8d87530"
# The official forms come first, because other copies may be lossy.
NAMES = (
    ARCHIVE,
    "cifar-10-batches-bin",
    "test_batch.bin",
    "train",
    "cifar*10*.tar*",
    "cifar*10*.tgz",
    "cifar*10*.zip",
    "cifar-10-batches-py",
)
BATCHES = {"train": [f"data_batch_{i}.bin" for i in range(1, 6)], "test": ["test_batch.bin"]}
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
ROWS_PER_CLASS = {"train": 5000, "test": 1000}
JPEG_SUFFIXES = (".jpg", ".jpeg")
RECORD_BYTES = 1 + 3 * 32 * 32
READ_ERRORS = (EOFError, OSError, tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error)


def cifar10(root: PathLike | None = None, *, download: bool = False) -> Split:
    """50,000 + 10,000 colour pictures, as [N, 3, 32, 32] in [0, 1]. `root` is as for `mnist`.

    Reads the official binary version, or `train/CLASS/*` and `test/CLASS/*` as PNG or JPEG,
    each as a folder or an archive. The pickled version is never read. A JPEG copy gives a warning,
    since results on it are not comparable with published ones. The tensors take 0.74 GB.

    Examples:
        >>> train, test = bk.datasets.cifar10("~/data", download=True)
    """
    return CIFAR10.load(NAMES, _read, root, download)


def _read(path: Path) -> Split:
    if path.name in ("cifar-10-python.tar.gz", "cifar-10-batches-py"):
        raise WrongContentError("is the pickled version, which can run code and is never read")
    if path.name == ARCHIVE:
        found = md5(path.read_bytes())
        check_md5(found, ARCHIVE_CHECKSUM, "the published archive: it is cut short or damaged")
    try:
        files = {PurePosixPath(name): content for name, content in _files(path)}
    except READ_ERRORS as error:
        raise WrongContentError(
            f"is cut short or cannot be read ({type(error).__name__})"
        ) from None
    decode = _decode_batches if any(name.suffix == ".bin" for name in files) else _decode_images
    split = Split(*(_checked_pair(*decode(files, part), part) for part in ("train", "test")))
    if decode is _decode_images and any(name.suffix.lower() in JPEG_SUFFIXES for name in files):
        warn(
            f"{path} holds CIFAR-10 as JPEG, which alters the pixels, so results on it cannot be "
            "compared with published ones. For the original, pass download=True and another root=."
        )
    return split


def _files(path: Path) -> Iterator[tuple[str, bytes]]:
    """The name and content of each file of the copy that `path` is, or is a part of."""
    if path.is_dir() or path.suffix == ".bin":
        folder = path if path.name == "cifar-10-batches-bin" else path.parent
        patterns = [f"{part}/{name}/*" for part in BATCHES for name in CLASSES]
        for pattern in patterns if path.name == "train" else ["*_batch*.bin"]:
            yield from ((p.as_posix(), p.read_bytes()) for p in folder.glob(pattern) if p.is_file())
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path) as zipped:
            yield from ((name, zipped.read(name)) for name in zipped.namelist())
    else:
        with tarfile.open(path) as archive:  # Read in memory: nothing is unpacked to disk.
            for member in archive:
                if member.isfile() and (file := archive.extractfile(member)):
                    yield member.name, file.read()


def _decode_batches(
    files: Mapping[PurePosixPath, bytes], part: str
) -> tuple[np.ndarray, np.ndarray]:
    by_name = {path.name: content for path, content in files.items()}
    size = ROWS_PER_CLASS[part] * len(CLASSES) // len(BATCHES[part]) * RECORD_BYTES
    for name in BATCHES[part]:
        if name not in by_name:
            raise WrongContentError(f"comes without {name}")
        if len(by_name[name]) != size:
            raise WrongContentError(f"has {len(by_name[name]):,} bytes in {name}, not {size:,}")
    content = b"".join(by_name[name] for name in BATCHES[part])
    records = np.frombuffer(content, np.uint8).reshape(-1, RECORD_BYTES)
    return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]


def _decode_images(
    files: Mapping[PurePosixPath, bytes], part: str
) -> tuple[np.ndarray, np.ndarray]:
    paths = sorted(
        (
            path
            for path in files
            if path.parts[-3:-2] == (part,)
            and path.parts[-2] in CLASSES
            and path.suffix.lower() in (".png", *JPEG_SUFFIXES)
            and not path.name.startswith(".")
        ),
        key=str,
    )
    if not paths:
        raise WrongContentError(f"has no images in folders such as {part}/{CLASSES[0]}")
    # A fixed shuffle, so that the first rows hold every class, as those of the original do.
    paths = [paths[i] for i in np.random.RandomState(0).permutation(len(paths))]
    x = np.stack([_decode_image(path, files[path]) for path in paths])
    return x.transpose(0, 3, 1, 2), np.array([CLASSES.index(path.parts[-2]) for path in paths])


def _decode_image(path: PurePosixPath, content: bytes) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(content), formats=["JPEG", "PNG"]) as image:
            if image.size != (32, 32):
                raise WrongContentError(f"has an image of size {image.size}, not 32 × 32: {path}")
            return np.asarray(image.convert("RGB"))
    except OSError:
        raise WrongContentError(f"has a damaged image: {path}") from None


def _checked_pair(x: np.ndarray, y: np.ndarray, part: str) -> tuple[Tensor, Tensor]:
    counts = np.bincount(y, minlength=len(CLASSES)).tolist()
    if counts != [ROWS_PER_CLASS[part]] * len(CLASSES):
        raise WrongContentError(
            f"has {listed(counts, most=10)} {part} images per class, "
            f"not {ROWS_PER_CLASS[part]:,} of each"
        )
    return as_pair(x, y, scale=255)
