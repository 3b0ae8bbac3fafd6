"""The container of ArviZ 0.23. Importing this module imports ArviZ."""

from typing import Any

from bnnkit.posterior.arviz_bridge import ONLY_TOTAL, import_arviz


class InferenceData(import_arviz().InferenceData):  # type: ignore[misc]
    """Where the group `log_likelihood` is missing, ArviZ 0.23 takes the statistic of that name.

    That is a sum over all rows, so leave-one-out would count the data as one observation.
    """

    def __getattr__(self, name: str) -> Any:
        if name == "log_likelihood":
            raise TypeError(ONLY_TOTAL)
        raise AttributeError(f"InferenceData has no group or attribute {name!r}.")
