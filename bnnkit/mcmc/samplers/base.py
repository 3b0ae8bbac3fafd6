"""What the sampling loop asks of a sampler."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from bnnkit.mcmc.target import Target
from bnnkit.schedules import Schedule, Step


@dataclass(frozen=True)
class Plan:
    """The options of a run. The sampler chooses those that are None."""

    schedule: Schedule
    temperature: float
    momentum: float
    refresh: int
    lr: float | None
    mass: Tensor | None
    metropolis: bool


class Block(NamedTuple):
    """Steps of one phase, of which only the last can be a draw or end a cycle."""

    steps: list[Step]
    windows: list[int]  # of the warm-up, from the present one on. Empty once it is over.


class Sampler(ABC):
    """Moves all chains, in blocks of steps. Only `advance` and `state` must be supplied.

    Attributes:
        state: A dataclass of all that changes, but for the position. Checkpoints store it.
        moves_scales: Whether it updates a prior's latent scales itself, which the loop else does.
        frees_noise: Whether inferred noise leaps by design, and not only when a fit is lost.
        longest_block: The most steps between two calls of `adapt`.
    """

    state: Any
    moves_scales = False
    frees_noise = False
    longest_block = 2000

    def __init__(self, target: Target, plan: Plan) -> None:
        self.target, self.plan = target, plan

    @abstractmethod
    def advance(self, block: Block) -> Tensor:
        """Move `target.position`. Returns each step's log-likelihood as [steps, chains]."""

    def warm_up(self) -> list[int]:
        """The lengths of the windows of steps that come before the schedule."""
        return []

    def place(self) -> None:  # noqa: B027
        """Called first of all, unless a checkpoint is resumed. It may move the chains."""

    def start(self) -> None:  # noqa: B027
        """Called before the first step, but not when a checkpoint is resumed."""

    def adapt(self, block: Block) -> None:  # noqa: B027
        """Learn from a block that is done. Only while burning in may that change the moves."""

    def before_jump(self) -> None:  # noqa: B027
        """Another move is about to change the position. Finish with all that was computed at it."""

    def is_stable(self) -> Tensor:
        """False for each chain that has blown up, even if its numbers are still finite."""
        return self.target.position.new_ones(len(self.target.position)).bool()

    def shorten_step(self, for_good: bool) -> bool:
        """After a blow-up, with the position put back. False if the step cannot be changed."""
        return False

    def diagnostics(self, gradient: Tensor) -> dict[str, Tensor]:
        """Its own entries of `samples.stats` at a draw, as [chains, ...]."""
        return {}

    def final_diagnostics(self) -> dict[str, float]:
        """Entries of `samples.stats` that are measured once. Any change of state is undone."""
        return {}

    def settings(self) -> dict[str, Any]:
        """What it chose, for `samples.settings`."""
        return {}
