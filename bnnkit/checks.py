"""Checks of scalar options, so that every function words its refusals the same way."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real

# The largest value of each count, under the name that users give it by.
LIMITS = {
    **dict.fromkeys(("chains", "members", "components", "workers", "depth"), 10**4),
    **dict.fromkeys(("draws", "n", "snapshots", "bins", "rank", "repeats", "folds"), 10**6),
    **dict.fromkeys(("cycles", "width", "channels"), 10**7),
    **dict.fromkeys(("epochs", "--epochs"), 10**8),
    "cycles * epochs": 10**9,
    "draws * rows": 10**10,  # of Laplace, whose summary of classes memory does not bound
}


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """A whole number of at least `minimum`, and within any of the `LIMITS`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    if int(value) > (most := LIMITS.get(name, math.inf)):
        raise ValueError(f"{name} is {int(value):,}, and the limit is {most:,}. Ask for fewer.")
    return int(value)


def check_positive(name: str, value: object, *, or_zero: bool = False) -> float:
    """A finite number above zero."""
    number = _check_number(name, value)
    if not (0 < number < math.inf or (or_zero and number == 0)):
        bound = "zero or positive" if or_zero else "positive"
        raise ValueError(f"{name} must be {bound} and finite, got {value}.")
    return number


def check_fraction(name: str, value: object) -> float:
    """A number in [0, 1)."""
    number = _check_number(name, value)
    if not 0 <= number < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value}.")
    return number


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """One of a few values."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {listed(choices, most=20)}, got {value!r}.")


def listed(values: Iterable[object], most: int = 6) -> str:
    """Values for a message: the first few, then a count of the rest."""
    texts = [repr(value) for value in values]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def _check_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    return float(value)
