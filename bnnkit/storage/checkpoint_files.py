"""A checkpoint on disk: one file that is replaced whole, and parts that are written once.

Replacing all draws at every cycle would cost the square of their number. So once the newest ones
are large they go to a part in the folder `<name>.draws`, before the file that lists that part.
"""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from bnnkit.files import (
    DamagedFileError,
    PathLike,
    Stored,
    nest,
    read_stored,
    remove_partials,
    unnest,
    write_stored,
)

_KIND, _PART_KIND = "checkpoint", "checkpoint part"
_PART_BYTES = 2**24
START_AFRESH = "It is left as it is. To start afresh, delete it or give another path."


class Results(Protocol):
    """The results of a run, which are only ever added to."""

    @property
    def count(self) -> int: ...

    def since(self, first: int) -> dict[str, Tensor]:
        """Those from number `first` on."""

    def put_back(self, tensors: dict[str, Tensor]) -> None:
        """Add what `since` gave."""


class CheckpointFiles:
    """Reads what is at `path`, if anything, into `stored`."""

    def __init__(self, path: PathLike) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, got {path!r}.")
        self.path = Path(path).expanduser().resolve()
        with self._refusing():
            exists = self.path.exists()
        if exists and self.path.is_dir():
            raise ValueError(f"checkpoint={self.path} is a folder. Give the name of a file.")
        self._folder = self.path.with_name(f"{self.path.name}.draws")
        self.stored = _read(self.path, _KIND) if exists else None
        self._parts: list[str] = self.stored.header["parts"] if self.stored else []
        self._in_parts = 0

    def prepare(self) -> None:
        """Refuse a place that cannot be written, and clear up after a kill."""
        with self._refusing():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._folder.exists()  # fails if the name is too long
            tempfile.TemporaryFile(dir=self.path.parent).close()
        remove_partials(self.path)
        remove_partials(self._part(len(self._parts)))

    def fill(self, results: Results) -> None:
        """Put back all stored results."""
        assert self.stored is not None
        for number, mark in enumerate(self._parts):
            path = self._part(number)
            if not path.exists() or (part := _read(path, _PART_KIND)).header["mark"] != mark:
                raise ValueError(
                    f"The checkpoint {self.path} keeps draws in {path}, which is missing or of "
                    f"another run. Copy that folder along with the file. {START_AFRESH}"
                )
            results.put_back(part.tensors)
        self._in_parts = results.count
        if newest := unnest("newest", self.stored.tensors):
            results.put_back(newest)

    def write(
        self, tensors: dict[str, Tensor], header: dict[str, Any], results: Results | None
    ) -> None:
        newest = results.since(self._in_parts) if results and results.count > self._in_parts else {}
        try:
            if results and sum(tensor.nbytes for tensor in newest.values()) >= _PART_BYTES:
                mark = uuid.uuid4().hex
                write_stored(
                    self._part(len(self._parts)), Stored(_PART_KIND, newest, {"mark": mark})
                )
                self._parts, self._in_parts, newest = [*self._parts, mark], results.count, {}
            header = header | {"parts": self._parts}
            write_stored(self.path, Stored(_KIND, tensors | nest("newest", newest), header))
        except OSError as error:
            raise OSError(
                error.errno,
                f"The checkpoint {self.path} could not be written "
                f"({os.strerror(error.errno) if error.errno else error}). Any earlier one is "
                "whole. Free some space or mend the disk, and the same call goes on from there.",
            ) from error

    @contextmanager
    def without_parts(self) -> Iterator[None]:
        """Forget the parts, and delete them once the block has written a file that lists none."""
        count, self._parts, self._in_parts = len(self._parts), [], 0
        yield
        for number in range(count):
            self._part(number).unlink(missing_ok=True)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ValueError(
                f"checkpoint={self.path} cannot be written ({error.strerror}). Give another path."
            ) from error

    def _part(self, number: int) -> Path:
        return self._folder / f"{number:05}.safetensors"


def _read(path: Path, kind: str) -> Stored:
    try:
        stored = read_stored(path)
    except DamagedFileError as error:
        raise ValueError(f"{error} {START_AFRESH}") from None
    except (ValueError, OSError) as error:
        raise ValueError(
            f"{path} is cut short, or is not a {kind} that this bnnkit can read. {START_AFRESH}"
        ) from error
    if stored.kind != kind:
        raise ValueError(f"{path} holds saved {stored.kind!r}, not a {kind}. {START_AFRESH}")
    return stored
