"""Notice a chain that blows up, without making every step wait for the device."""

from dataclasses import InitVar, dataclass, field

import torch
from torch import Tensor

from bnnkit.errors import DivergenceError

_STEPS_PER_LOOK = 50


@dataclass
class Watch:
    """Collects each step's value per chain, and looks at them now and then.

    Args:
        what: The value, as a message names it.
        fix: What the user should change.
    """

    what: InitVar[str]
    fix: InitVar[str]
    step: int = 0
    values: list[Tensor] = field(default_factory=list)  # since the last look

    def __post_init__(self, what: str, fix: str) -> None:
        self._what, self._fix = what, fix

    def add(self, values: Tensor) -> bool:
        """Count a step. True when it is time to `look`."""
        self.values.append(values)
        self.step += 1
        return len(self.values) >= _STEPS_PER_LOOK

    def look(self, position: Tensor) -> None:
        """Raise `DivergenceError` if a value since the last look, or a weight, is not finite."""
        values, self.values = self.values, []
        self.step -= len(values)
        self.look_at(torch.stack(values) if values else position.new_empty(0, 1), position)

    def look_at(self, values: Tensor, position: Tensor) -> None:
        """Count a block of steps and look at once. `values` is [steps, chains]."""
        first, self.step = self.step, self.step + len(values)
        failed = (~values.isfinite()).nonzero()
        if len(failed):
            offset, chain = failed[0].tolist()
            raise self.error(chain, f"its {self._what} is not finite", first + offset)
        self.require(position.sum(-1).isfinite(), "its weights are not finite")

    def rewind(self, steps: int) -> None:
        self.step -= steps

    def require(self, healthy: Tensor, problem: str) -> None:
        if not healthy.all():
            raise self.error(int((~healthy).nonzero()[0]), problem, max(self.step - 1, 0))

    def error(self, chain: int, problem: str, step: int) -> DivergenceError:
        message = f"Chain {chain} diverged at step {step}: {problem}. {self._fix}"
        return DivergenceError(message, chain, step)
