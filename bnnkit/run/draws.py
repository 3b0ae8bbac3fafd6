"""Storage for the draws of a run, claimed before its first step."""

from torch import Tensor

from bnnkit.files import nest, unnest
from bnnkit.memory import allocate
from bnnkit.run.context import Run


class DrawStore:
    """Keeps each chain's draws, with the norm statistics that each needs to predict.

    Draws that would crowd the run's device go to a temporary file, and are CPU tensors.
    """

    def __init__(self, run: Run, chains: int, draws: int) -> None:
        self._run = run
        self._flat = self._allocate(chains, draws)
        self._padded = [name for name, s in run.bnn.sites.items() if s.padding_row is not None]
        self._statistics: dict[str, Tensor] = {}
        self.count = 0

    def add(self, position: Tensor) -> None:
        """Store one draw of every chain, given as [chains, weights]."""
        run, slot = self._run, self._flat[:, self.count]
        slot.copy_(position)
        for name in self._padded:  # Done now, because later it would take a copy of all draws.
            pinned = run.bnn.network.pinned(name, run.layout.views(position)[name])
            run.layout.views(slot)[name].copy_(pinned)
        if run.has_statistics:
            for chain, weights in enumerate(position):
                self._keep_statistics(chain, run.statistics(run.layout.views(weights), chain))
        self.count += 1

    def grow(self, draws: int) -> None:
        """Make room for `draws` in all."""
        kept = self.since(0)
        self._flat, self._statistics, self.count = self._allocate(len(self._flat), draws), {}, 0
        self.put_back(kept)

    def weights(self) -> dict[str, Tensor]:
        """{name: [chains, draws, ...]}."""
        return self._run.layout.views(self._flat[:, : self.count])

    def statistics(self) -> dict[str, Tensor]:
        """{buffer name: [chains, draws, ...]}."""
        return {name: values[:, : self.count] for name, values in self._statistics.items()}

    def since(self, first: int) -> dict[str, Tensor]:
        """The draws from number `first` on, for a checkpoint."""
        buffers = {"weights": self._flat} | nest("statistics", self._statistics)
        return {name: values[:, first : self.count] for name, values in buffers.items()}

    def put_back(self, tensors: dict[str, Tensor]) -> None:
        """The inverse of `since`."""
        statistics = unnest("statistics", tensors)
        for draw, position in enumerate(tensors["weights"].unbind(1)):
            self._flat[:, self.count] = position
            for chain in range(len(position)):
                own = {
                    name: s[chain, draw].to(self._run.bnn.device) for name, s in statistics.items()
                }
                self._keep_statistics(chain, own)
            self.count += 1

    def _allocate(self, chains: int, draws: int) -> Tensor:
        bnn, size = self._run.bnn, self._run.layout.size
        what = f"{chains * draws:,} draws of {size:,} weights"
        fix = "Keep fewer draws or chains, or make fewer weights random."
        return allocate((chains, draws, size), bnn.dtype, bnn.device, what, fix)

    def _keep_statistics(self, chain: int, statistics: dict[str, Tensor]) -> None:
        for name, value in statistics.items():
            if name not in self._statistics:
                self._statistics[name] = value.new_empty(self._flat.shape[:2] + value.shape)
            self._statistics[name][chain, self.count] = value
