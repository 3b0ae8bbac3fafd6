"""The running moments of weight snapshots, and the Gaussian that SWAG makes of them."""

import math
from collections import deque
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from bnnkit.memory import require_memory


class SnapshotGaussian(NamedTuple):
    """N(mean, diag(variance) / 2 + D'D / (2 (K - 1))) for the K rows of `deviations`.

    Without deviations it is N(mean, diag(variance)).
    """

    mean: Tensor
    variance: Tensor
    deviations: Tensor

    def draw(self, generator: torch.Generator) -> Tensor:
        size, rank = len(self.mean), len(self.deviations)
        noise = self.mean.new_empty(size + rank).normal_(generator=generator)
        spread = self.variance.sqrt() * noise[:size]
        if rank:
            low_rank = noise[size:] @ self.deviations / math.sqrt(rank - 1)
            spread = (spread + low_rank) / math.sqrt(2)
        return self.mean + spread


@dataclass
class Moments:
    """Welford's updates, since mean square minus squared mean cancels in float32."""

    like: InitVar[Tensor]
    rank: InitVar[int]
    count: int = 0
    mean: Tensor = field(init=False)
    squares: Tensor = field(init=False)
    deviations: deque[Tensor] = field(init=False)

    def __post_init__(self, like: Tensor, rank: int) -> None:
        require_memory(
            (2 * rank + 6) * like.nbytes,  # the deviations are copied once, into the result
            like.device,
            f"SWAG of rank {rank} over {len(like):,} weights",
            "Lower rank, or make fewer weights random.",
        )
        self.mean, self.squares = torch.zeros_like(like), torch.zeros_like(like)
        self.deviations = deque(maxlen=rank)

    def add(self, weights: Tensor) -> None:
        from_old_mean = weights - self.mean
        mean = self.mean + from_old_mean / (self.count + 1)
        from_new_mean = weights - mean
        squares = self.squares.addcmul(from_old_mean, from_new_mean)
        self.deviations.append(from_new_mean)
        # All at once, so that Ctrl-C cannot leave half a snapshot.
        self.count, self.mean, self.squares = self.count + 1, mean, squares

    def variance(self) -> Tensor:
        return self.squares / self.count

    def gaussian(self) -> SnapshotGaussian:
        """A copy, which later snapshots leave alone."""
        mean, kept = self.mean.clone(), list(self.deviations)
        deviations = torch.stack(kept) if kept else mean.new_empty(0, len(mean))
        return SnapshotGaussian(mean, self.variance(), deviations)
