"""The one exception of our own. Bad input raises `ValueError` or `TypeError`."""

import pickle
from typing import Any


class DivergenceError(RuntimeError):
    """A run blew up and cannot go on.

    Attributes:
        chain: Which one blew up, counting from 0.
        step: When it did, counting from 0.
        samples: The posterior of the draws until then, or None if there were none.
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
