"""A run that ends early hands over what it has."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from bnnkit.errors import DivergenceError

Result = TypeVar("Result")


def until_stopped(
    work: Callable[[], None], so_far: Callable[[dict[str, Any]], Result | None]
) -> Result:
    """Do the work, and return its result even after Ctrl-C.

    Args:
        so_far: Builds the result, with the given entries added to its settings. None if there is
            nothing yet.
    """
    try:
        work()
    except KeyboardInterrupt:
        result = so_far({"interrupted": True})
        if result is None:
            raise
        # Logged, since under `-W error` a warning would lose the very draws that it is about.
        logging.getLogger("bnnkit").warning("Interrupted: bnnkit returns the draws so far.")
        return result
    except DivergenceError as error:
        error.samples = so_far({"interrupted": True})
        raise
    result = so_far({})
    assert result is not None
    return result
