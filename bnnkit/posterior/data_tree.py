"""The container of ArviZ 1.x."""

from typing import Any

import xarray

from bnnkit.posterior.arviz_bridge import ONLY_TOTAL


class DataTree(xarray.DataTree):
    """As `InferenceData`: ArviZ 1.x too would take the total log-likelihood for one row's."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name == "log_likelihood" and self.is_root and name not in self:
            raise TypeError(ONLY_TOTAL)
        return super().__getattr__(name)
