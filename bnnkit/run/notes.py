"""The one note that a run carries on uncompiled."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_has_noted = ContextVar("has_noted", default=False)


@contextmanager
def one_note() -> Iterator[None]:
    """The span of one run."""
    token = _has_noted.set(False)
    try:
        yield
    finally:
        _has_noted.reset(token)


def note_uncompiled(reason: str) -> None:
    """Say, once a run, why it is slower than it could be. `reason` is a clause with no full stop.

    It is logged, not warned: the results are right, so `-W error` must not stop the run.
    """
    if not _has_noted.get():
        _has_noted.set(True)
        logging.getLogger("bnnkit").warning(
            "bnnkit carries on uncompiled, which only costs time: %s. "
            "compile=False skips the attempt and this note.",
            reason,
        )
