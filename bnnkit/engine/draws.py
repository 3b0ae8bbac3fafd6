"""Storage for the draws of a run, claimed before its first step."""

import torch
from torch import Tensor

from bnnkit.engine.memory import require_memory
from bnnkit.engine.run import Run


class DrawStore:
    """Keeps each chain's draws, with the norm statistics that each needs to predict."""

    def __init__(self, run: Run, chains: int, draws: int) -> None:
        shape = (chains, draws, run.layout.size)
        require_memory(
            chains * draws * run.layout.size * run.bnn.dtype.itemsize,
            run.bnn.device,
            f"{chains} chains of {draws:,} draws of {run.layout.size:,} weights",
            "Keep fewer draws or chains, or make fewer weights random.",
        )
        self._run = run
        self._flat = torch.empty(shape, dtype=run.bnn.dtype, device=run.bnn.device)
        self._statistics: list[list[dict[str, Tensor]]] = []
        self.count = 0

    def add(self, position: Tensor) -> None:
        """Store one draw of every chain, given as [chains, weights]."""
        self._flat[:, self.count] = position
        self._statistics.append([self._run.statistics(self._run.layout.views(w)) for w in position])
        self.count += 1

    def weights(self) -> dict[str, Tensor]:
        """{name: [chains, draws, ...]}."""
        return self._run.layout.views(self._flat[:, : self.count])

    def statistics(self) -> dict[str, Tensor]:
        """{buffer name: [chains, draws, ...]}."""
        return {
            name: torch.stack(
                [torch.stack([c[name] for c in draw]) for draw in self._statistics], 1
            )
            for name in self._statistics[0][0]
        }
