"""What every data set returns, and how its files are found on disk or downloaded on request."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pooch
import torch
from torch import Tensor

from bnnkit.files import PathLike

Content = TypeVar("Content")


class Split(NamedTuple):
    """Training and test rows, each a pair of float32 inputs and int64 labels or float32 targets.

    Examples:
        >>> train, test = bk.datasets.digits()
        >>> x, y = train
    """

    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]

    def __repr__(self) -> str:
        x, y = self.train
        classes = "" if y.is_floating_point() else f", classes={len(y.unique())}"
        return (
            f"Split(train={len(x):,} rows, test={len(self.test[0]):,} rows, "
            f"shape={tuple(x.shape[1:])}{classes})"
        )


def as_pair(x: np.ndarray, y: np.ndarray, *, scale: int = 1) -> tuple[Tensor, Tensor]:
    """Copies of the arrays as tensors, with `x` divided by `scale`."""
    inputs = torch.from_numpy(x.astype(np.float32, order="C")).div_(scale)
    return inputs, torch.from_numpy(y.astype(np.int64))


class WrongContentError(ValueError):
    """A file is not what its name says. The message completes the sentence "PATH ..."."""


@dataclass(frozen=True)
class Source:
    """Where a data set is published, and where under a root its users keep it."""

    title: str
    url: str | None  # of the folder that holds the files; None: there is no download
    folders: tuple[str, ...]  # downloads go to the first
    layout: str = ""  # for a set without a download: the file that its user must provide

    def load(
        self,
        names: Sequence[str],
        read: Callable[[Path], Content],
        root: PathLike | None,
        download: bool,
    ) -> Content:
        """What `read` makes of the first file that it accepts.

        `names` are glob patterns, apart from the first, which is the file as it is published.
        """
        base = _resolve_root(root)
        folders = [base / folder for folder in (*self.folders, ".")]
        target = folders[0] / names[0]
        found = [p for folder in folders for name in names for p in sorted(folder.glob(name))]
        refused: dict[Path, WrongContentError] = {}
        # MNIST and Fashion-MNIST share their file names, so a refusal does not end the search.
        for path in dict.fromkeys(found):
            try:
                return read(path)
            except WrongContentError as error:
                refused[path] = error
        if download and target not in refused:
            return self._download(target, read)

        places = ", ".join(str(folder) for folder in folders)
        if refused:
            causes = " ".join(f"{path} {error}." for path, error in refused.items())
            # A download never overwrites: ours are atomic, so that file is the user's own.
            first = f"move {target} away and " if target in refused else ""
            raise ValueError(
                f"Cannot read {self.title}: {causes} Looked in {places}. Give the folder of a "
                f"good copy as root={self._other_way(first)}"
            )
        raise FileNotFoundError(
            f"Cannot find {self.title}: no {' or '.join(names)} in {places}. Give its folder as "
            f"root= or in BNNKIT_DATA{self._other_way()}"
        )

    def _other_way(self, first: str = "") -> str:
        if self.url is None:
            return f". There is no download. {self.layout}"
        return f", or {first}pass download=True."

    def _download(self, target: Path, read: Callable[[Path], Content]) -> Content:
        url = f"{self.url}/{target.name}"
        target.parent.mkdir(parents=True, exist_ok=True)
        # pooch.retrieve would hash the archive, and mirrors re-compress. `read` checks the content.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
            partial = Path(scratch) / target.name
            try:
                pooch.HTTPDownloader(progressbar=True, chunk_size=2**16)(url, partial, None)
            except OSError as error:
                raise ConnectionError(
                    f"Could not download {url} ({error}). Try again, or save it as {target}."
                ) from error
            try:
                content = read(partial)
            except WrongContentError as error:
                raise ValueError(
                    f"The download of {url} {error}, so it was discarded. Try again, or save a "
                    f"good copy as {target}."
                ) from None
            partial.replace(target)
        return content


def check_md5(found: str, expected: str, what: str) -> None:
    if found != expected:
        raise WrongContentError(f"does not hold {what} (checksum {found}, expected {expected})")


def md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def _resolve_root(root: PathLike | None) -> Path:
    if root is None:
        root = os.environ.get("BNNKIT_DATA") or pooch.os_cache("bnnkit")
    if not isinstance(root, str | os.PathLike):
        raise TypeError(f"root must be the path of a folder, got {root!r}.")
    base = Path(root).expanduser()
    if base.is_file():
        raise ValueError(f"{base} is a file. Give the folder that holds it, {base.parent}.")
    return base
