"""The verdict on a run that is still going, from its own training rows."""

import time

import torch
from torch import Tensor

from bnnkit.data.inputs import Inputs
from bnnkit.diagnostics.advice import NextStep, longer, next_step
from bnnkit.diagnostics.assess import assess
from bnnkit.diagnostics.mixing import MOST_ROWS
from bnnkit.diagnostics.verdict import Cause
from bnnkit.posterior.arviz_bridge import import_arviz
from bnnkit.posterior.samples import Samples
from bnnkit.run.context import Run

_MARGIN = 0.75  # of `Mixing.excess`, for the repeated looks and for other rows than those probed
_SHIFT = 0.3  # of the way to another row
_FIRST_GUESS = {"classification": 3.0, "regression": 1.0}  # seconds, nearly all of them in ArviZ


class Looks:
    """`seconds` is what one look takes."""

    def __init__(self, run: Run) -> None:
        import_arviz()  # It takes seconds, which must come out of the budget.
        self._x = _probe_rows(run)
        self.seconds = _FIRST_GUESS[run.bnn.likelihood.task]

    def at(self, samples: Samples, is_first: bool) -> tuple[NextStep, bool]:
        """What to run next, if anything, and whether the verdict is "converged"."""
        began = time.monotonic()
        prediction = samples.predict(self._x, seed=0)
        found = assess(samples, prediction, data=None)
        step, has_passed = next_step(samples, found, prediction), found.verdict == "converged"
        self.seconds = time.monotonic() - began
        if found.mixing is None or Cause.SAMPLER in found.causes:
            return step, False
        if has_passed and found.mixing.excess > _MARGIN:
            return longer(samples, found.mixing.excess), True
        if not has_passed and step.options is None and is_first:
            return longer(samples, 0.0), False  # The chains may only not have moved yet.
        return step, has_passed


def _probe_rows(run: Run) -> Inputs:
    """Chains agree soonest where the data pins them, so real inputs are moved off their rows."""
    count = min(MOST_ROWS, run.num_rows)
    places = torch.arange(count, device=run.generator.device) * run.num_rows // count
    x = next(run.batches.rows.read([places])).x
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        return x
    moved = x.lerp(x.roll(count // 2, 0), _SHIFT)
    moved[::3] = x[::3]
    return moved
