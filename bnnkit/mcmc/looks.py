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
# Independent draws reach about √(2 / _DRAWS_PER_DIRECTION) in their slowest direction.
_DRAWS_PER_DIRECTION, _MOST_AUTOCORRELATION = 8, 0.75
_MOST_WEIGHTS = 2000  # of a tensor, evenly spread
_SHIFT = 0.3  # of the way to another row
_FIRST_GUESS = {"classification": 2.0, "regression": 1.0}  # seconds, nearly all of them in ArviZ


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
        found = assess(samples, prediction, data=None, with_ess=False)
        step, has_passed = next_step(samples, found, prediction), found.verdict == "converged"
        self.seconds = time.monotonic() - began
        if found.mixing is None or Cause.SAMPLER in found.causes:
            return step, False
        if has_passed and found.mixing.excess > _MARGIN:
            return longer(samples, found.mixing.excess), True
        if has_passed and _slowest_autocorrelation(samples) > _MOST_AUTOCORRELATION:
            return longer(samples, 0.0), False
        if not has_passed and step.options is None and is_first:
            return longer(samples, 0.0), False  # The chains may only not have moved yet.
        return step, has_passed


def _slowest_autocorrelation(samples: Samples) -> float:
    """From cycle to cycle, of any sum of the weights' leading principal components.

    One slow direction among many fast ones barely shows in the R-hat of an output. Hidden units
    can trade places, so for a net that has them the weights say nothing, and this is 0.
    """
    sites, per_cycle = samples.bnn.net_sites, samples.draws_per_cycle
    if sum(len(site.shape) > 1 for site in sites.values()) > 1:
        return 0.0
    parts = (
        samples.weights[name].reshape(samples.chains, samples.draws, -1)[
            :, per_cycle - 1 :: per_cycle, :: 1 + site.size // _MOST_WEIGHTS
        ]
        for name, site in sites.items()
    )
    draws = torch.cat([part.cpu().double() for part in parts], dim=2).flatten(0, 1)
    scaled = ((draws - draws.mean(0)) / draws.std(0)).nan_to_num(0.0)
    scores, sizes, _ = torch.linalg.svd(scaled, full_matrices=False)
    count = min(len(draws) // _DRAWS_PER_DIRECTION, int((sizes > 1e-9 * sizes[0]).sum()))
    if not count:
        return 0.0
    steps = scores[:, :count].unflatten(0, (samples.chains, -1)).diff(dim=1).flatten(0, 1)
    return 1 - float(torch.linalg.svdvals(steps)[-1]) ** 2 * len(draws) / len(steps) / 2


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
