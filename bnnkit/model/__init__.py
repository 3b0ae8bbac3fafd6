"""The site table, `lift` and `BNN`."""

from bnnkit.model.bnn import BNN
from bnnkit.model.lifting import lift

__all__ = ["BNN", "lift"]
