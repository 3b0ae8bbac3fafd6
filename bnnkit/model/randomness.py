"""Notice a net that draws random numbers outside torch, which no recording of it would repeat."""

import random
from typing import Any

import numpy as np


def host_randomness() -> tuple[Any, ...]:
    """The state of Python's and NumPy's global generators, to compare before and after a call."""
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest
