"""Settings that follow from the size of the problem, before anything is measured."""

import torch

from bnnkit.gradients.native.kernel import knows_likelihood
from bnnkit.gradients.native.recognition import dense_layers
from bnnkit.gradients.native.steps import knows_steps
from bnnkit.model.bnn import BNN
from bnnkit.run.context import Run
from bnnkit.schedules import Constant, Cyclical, Schedule

ALL_ROWS_UP_TO = 1024  # With so few, exact gradients allow steps that more than repay their cost.
_ISOKINETIC_STEP_WORK = 3e7  # beyond which minibatches get further

_FEWEST_STEPS, _MOST_STEPS = 1000, 10_000  # in a cycle
_STEPS_PER_WEIGHT = 40  # a cycle, at most: tiny models mix at once
_FEWEST_EPOCHS = 5
# The work of one chain's cycle in the kernel, in multiplications. Inferred noise gets more, since
# the posterior narrows as it falls. A unit's activation costs about as much as 20 weights.
_CYCLE_WORK, _CYCLE_WORK_WITH_NOISE, _WORK_PER_UNIT = 2e9, 9e9, 20
_ISOKINETIC_CYCLE_WORK, _FEWEST_ISOKINETIC_STEPS = 4e9, 700
_STEPS_PER_ROW, _FEWEST_ROWS = 8, 25  # Few rows leave little to learn.
_DRAWS_FOR_TAILS = 5  # a cycle. A real value beyond all draws can cost hundreds of nats.
_WEIGHTS_FOR_SPARSE_REFRESH = 20_000  # From here, drawing noise is a real share of a step.


def step_work(bnn: BNN, rows: int) -> int:
    """Of one chain of a dense net, in multiplications."""
    units = sum(site.shape[0] for site in bnn.net_sites.values() if len(site.shape) == 2)
    return max(64, rows) * (sum(site.size for site in bnn.sites.values()) + _WORK_PER_UNIT * units)


def most_isokinetic_rows(bnn: BNN) -> int:
    return int(64 * _ISOKINETIC_STEP_WORK / step_work(bnn, 64))


def default_schedule(run: Run) -> Cyclical:
    """Enough cycles for a verdict, each as long as a short wait allows.

    It follows from the model and the data alone, so that a run means the same on every machine.
    """
    run, steps = run.uncut or run, _FEWEST_STEPS
    is_suited = run.bnn.dtype == torch.float32 and knows_likelihood(run.bnn) and knows_steps(run)
    if is_suited and dense_layers(run):
        work = step_work(run.bnn, run.batches.batch_size)
        affordable = (_CYCLE_WORK_WITH_NOISE if run.bnn.likelihood_sites else _CYCLE_WORK) / work
        steps = max(steps, int(min(affordable, _STEPS_PER_WEIGHT * run.layout.size, _MOST_STEPS)))
    epochs = -(-steps // run.batches.per_epoch)
    if epochs < _FEWEST_EPOCHS:
        return Cyclical(24, _FEWEST_EPOCHS)
    return Cyclical(25, epochs, burn_in=5) if run.bnn.likelihood_sites else Cyclical(30, epochs)


def isokinetic_schedule(run: Run) -> Cyclical:
    is_real = run.bnn.likelihood.task == "regression"
    affordable = int(_ISOKINETIC_CYCLE_WORK / step_work(run.bnn, run.num_rows))
    useful = _STEPS_PER_ROW * max(_FEWEST_ROWS, run.num_rows)
    steps = min(max(_FEWEST_ISOKINETIC_STEPS, affordable), useful, default_schedule(run).epochs)
    return Cyclical(25, steps, burn_in=5, draws=min(steps, _DRAWS_FOR_TAILS) if is_real else 1)


def default_momentum(schedule: Schedule, per_epoch: int, is_whitened: bool = False) -> float:
    """As high as lets the chains forget their speed, and any heat, between two draws."""
    steps = schedule.epochs * per_epoch
    if isinstance(schedule, Constant):
        return 1 - min(0.1, max(0.02, 5 * schedule.total_draws / steps))
    return 1 - min(0.2, (4 if per_epoch == 1 and not is_whitened else 20) / steps)


def default_refresh(weights: int, momentum: float) -> int:
    if weights < _WEIGHTS_FOR_SPARSE_REFRESH:
        return 1
    return max(1, min(16, int(0.2 / (1 - momentum))))
