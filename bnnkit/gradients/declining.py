"""Back ends are tried in order. Each gives a path, or raises its reason for declining."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Path = TypeVar("Path")


class DeclinedError(Exception):
    """A back end cannot serve this run. The message is a clause that says why."""


class UntraceableError(DeclinedError):
    """A replay would not do what the net does."""


def first_path(*back_ends: Callable[[], Path]) -> Path:
    """If all decline, the reason is the last one's. The others are logged at level INFO."""
    for back_end in back_ends[:-1]:
        try:
            return back_end()
        except DeclinedError as reason:
            logging.getLogger("bnnkit").info("A faster path declined: %s.", reason)
    return back_ends[-1]()


@contextmanager
def unless_unsupported() -> Iterator[None]:
    """Decline if torch lacks a rule for an operation of a net that runs in the plain loop."""
    try:
        yield
    except (RuntimeError, UserWarning) as error:
        raise UntraceableError(first_line(error)) from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
