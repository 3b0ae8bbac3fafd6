"""The gradient of one objective for all chains at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bnnkit.gradients.objective import FlatObjective, Objective, leaves_of
from bnnkit.gradients.paths import Path, Target
from bnnkit.gradients.traced.planning import Planner
from bnnkit.layout import Layout
from bnnkit.run.context import Run

# add_gradient(out, batch, alpha) does out += alpha * gradient, and returns each chain's value.
AddGradient = Callable[[Tensor, Any, float], Tensor]

_MOST_SHAPES = 4  # Batches of ever new shapes, such as padded text, never repay a trace.


class Gradient:
    """Differentiates `objective` at `position`, a [chains, size] buffer that is updated in place.

    The plain way is a loop over chains with autograd. Unless the run has `compile=False`, each
    shape of batch gets a faster path, which takes over once it has agreed with the loop.

    Args:
        steps: The length of the run, which decides what will repay. 0 is unknown.
        row_parts: Allows a batch to be taken in pieces: the objective is a sum over the rows of
            this many entries of the batch, from the first, provided that the net mixes no rows.
    """

    def __init__(
        self,
        objective: Objective,
        layout: Layout,
        position: Tensor,
        run: Run,
        *,
        steps: int = 0,
        row_parts: int = 0,
    ) -> None:
        self._objective, self._layout, self._position = objective, layout, position
        self._run, self._steps, self._row_parts = run, steps, row_parts
        self._planner: Planner | None = None
        self._paths: dict[tuple[torch.Size, ...], Path] = {}
        self._ways: dict[str, None] = {}
        self._out: Tensor | None = None

    def add_to(self, out: Tensor, batch: Any, alpha: float) -> Tensor:
        """Add `alpha` times each chain's gradient to `out`, and return each chain's value.

        Every tensor in `batch` has the chains first.
        """
        if out is not self._out:
            self._out, self._target = out, Target(list(self._layout.views(out).values()))
        leaves = [leaf.contiguous() for leaf in leaves_of(batch)]
        shapes = tuple([leaf.shape for leaf in leaves])
        path = self._paths.get(shapes) or self._new_path(shapes, batch, leaves)
        return path.add_to(self._target, leaves, alpha)

    def describe(self) -> str:
        """Which ways were taken, for the record of a run."""
        return "; ".join(self._ways) or "unused"

    def _new_path(self, shapes: tuple[torch.Size, ...], batch: Any, leaves: list[Tensor]) -> Path:
        if self._planner is None:
            parameters = self._layout.views(self._position)
            in_bf16 = self._run.precision == "bf16"
            self._planner = Planner(
                FlatObjective(
                    self._objective, list(parameters), pytree.tree_structure(batch), in_bf16
                ),
                list(parameters.values()),
                self._run,
                self._steps,
                with_rows=len(leaves_of(batch[: self._row_parts])) if self._row_parts else 0,
            )
        if len(self._paths) < _MOST_SHAPES:
            path = self._paths[shapes] = self._planner.path(leaves)
        else:
            path = self._planner.loop("the batches keep changing shape", leaves)
        self._ways[path.describe()] = None
        return path
