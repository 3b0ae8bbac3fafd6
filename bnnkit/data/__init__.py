"""From data as users hold it to minibatches."""

from bnnkit.data.sources import held_out

__all__ = ["held_out"]
