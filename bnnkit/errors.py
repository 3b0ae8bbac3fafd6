"""Warnings, and the one exception of our own. Bad input raises `ValueError` or `TypeError`."""

import inspect
import pickle
import warnings
from typing import Any

_ON_THE_WAY = ("bnnkit.", "torch.", "pyro.", "contextlib")


class DivergenceError(RuntimeError):
    """A run blew up and cannot go on.

    Attributes:
        chain: Which one blew up, counting from 0.
        step: When it did, counting from 0.
        samples: The posterior of the draws until then, or None if there were none.

    Examples:
        >>> try:
        ...     samples = bk.sgmcmc(bnn, (x, y), lr=1e6)
        ... except bk.DivergenceError as error:
        ...     samples = error.samples
    """

    def __init__(self, message: str, chain: int | None = None, step: int | None = None) -> None:
        super().__init__(message)
        self.chain = chain
        self.step = step
        self.samples: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """The error must reach a parent process even if the net, and so its draws, cannot."""
        state = dict(vars(self))
        try:
            pickle.dumps(self.samples and self.samples.bnn)
        except (pickle.PicklingError, AttributeError, TypeError):
            state["samples"] = None
        return type(self), self.args, state


def warn(message: str) -> None:
    """A `UserWarning` that points at the user's own line, however deep it arises."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(_ON_THE_WAY):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
