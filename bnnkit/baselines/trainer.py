"""Ordinary training of several nets at once, which `train` and `swag` share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from bnnkit.checks import check_choice, check_fraction, check_positive
from bnnkit.data.batches import Batch
from bnnkit.gradients.ascent import SGD, Adam, Ascent, Optimiser
from bnnkit.gradients.joint import JointGradient
from bnnkit.model import BNN
from bnnkit.run.context import Run
from bnnkit.run.divergence import Watch
from bnnkit.run.progress import Progress
from bnnkit.run.residuals import fit_noise
from bnnkit.schedules import Schedule

OptimizerName = Literal["adam", "sgd"]

_FEWEST_STEPS = 2000
_FEWEST_EPOCHS = 20
_SGD_LR = 0.05
_TEMPERED_PRIOR = 0.1
_STEPS_PER_LOOK = 50
_RUNAWAY = 1e3  # the largest weight, as a multiple of the largest at the start


@dataclass(frozen=True)
class Recipe:
    """The options of training. What is None is chosen once the model has met its data."""

    optimizer: OptimizerName
    lr: float | None
    momentum: float
    prior_weight: float | None

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, ("adam", "sgd"))
        if self.lr is not None:
            object.__setattr__(self, "lr", check_positive("lr", self.lr))
        object.__setattr__(self, "momentum", check_fraction("momentum", self.momentum))
        if self.prior_weight is not None:
            weight = check_positive("prior_weight", self.prior_weight, or_zero=True)
            object.__setattr__(self, "prior_weight", weight)


@dataclass
class _Limits:
    """A net has run away once it is worse than both."""

    largest_weight: Tensor
    first_value: Tensor | None = None


class Trainer:
    """Climbs log p(y | x, w) + prior_weight log p(w) with dropout on, in place in `position`.

    The prior is phased in over `ramp` steps. At full strength from the start, it can pull a deep
    net into the mode at zero before the data has shaped it.
    """

    def __init__(self, run: Run, position: Tensor, recipe: Recipe, ramp: int, steps: int) -> None:
        given = recipe.prior_weight
        self.prior_weight = _default_prior_weight(run.bnn) if given is None else given
        # Noise far from the residuals would scale the first gradients by orders of magnitude.
        fit_noise(run, position, self.prior_weight)
        self._run, self._position, self._ramp = run, position, ramp
        self._gradient = JointGradient(run, position, "train", steps)
        self.describe = self._gradient.likelihood.describe
        optimiser: Optimiser
        if recipe.optimizer == "adam":
            optimiser, lr = Adam(position, (recipe.momentum, 0.999)), recipe.lr or _adam_lr(run.bnn)
        else:
            optimiser, lr = SGD(position, recipe.momentum), recipe.lr or _SGD_LR
        self.chosen = {"lr": lr, "prior_weight": self.prior_weight}
        fix = "Lower lr, or scale the inputs and the targets to about 1."
        self._watch = Watch("log-likelihood", fix)
        self._ascent = Ascent(run, self._add_gradient, optimiser, lr, self._watch)
        self._limits = _Limits(_RUNAWAY * (1 + position.abs().amax(1)))

    def follow(
        self, schedule: Schedule, warm_up: float, progress: Progress, **parts: Any
    ) -> Iterator[None]:
        """Pause at each position to keep. The rate rises over the first `warm_up` steps."""
        limits = self._limits
        steps = (
            step._replace(lr_factor=step.lr_factor * t / warm_up) if t < warm_up else step
            for t, step in enumerate(schedule.steps(self._run.batches.per_epoch), 1)
        )
        for step, value in self._ascent.follow(steps, progress, trainer=limits, **parts):
            if limits.first_value is None:
                limits.first_value = value
            if step.keep or self._watch.step % _STEPS_PER_LOOK == 0:
                # Adam's steps are bounded, so under a huge lr everything stays finite.
                is_modest = self._position.abs().amax(1) < limits.largest_weight
                is_sound = is_modest | (value > limits.first_value)
                self._watch.require(is_sound, "its weights have run away")
            if step.keep:
                yield

    def _add_gradient(self, out: Tensor, batch: Batch, alpha: float) -> Tensor:
        if self.prior_weight:
            share = min(1.0, (self._watch.step + 1) / (self._ramp + 1))
            self._gradient.prior.add_to(out, alpha * self.prior_weight * share)
        scale = self._run.num_rows / batch.y.shape[1]
        return self._gradient.likelihood.add_to(out, batch, alpha * scale)


def default_epochs(per_epoch: int) -> int:
    return max(_FEWEST_EPOCHS, math.ceil(_FEWEST_STEPS / per_epoch))


def _default_prior_weight(bnn: BNN) -> float:
    """He's scale suits draws. With hidden layers the mode lies far nearer zero, and underfits."""
    matrices = [site.prior for site in bnn.sites.values() if len(site.shape) > 1]
    at_he_scale = [p for p in matrices if p.center == "zero" and p.spread(1.0) != p.spread(2.0)]
    return _TEMPERED_PRIOR if len(at_he_scale) > 1 else 1.0


def _adam_lr(bnn: BNN) -> float:
    """Adam moves each weight by about lr, so the layer with the most inputs sets the limit."""
    fan_in = max(math.prod(site.shape[1:]) for site in bnn.sites.values())
    return min(0.01, 0.05 / math.sqrt(fan_in))
