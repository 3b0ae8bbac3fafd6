"""MAP, maximum likelihood and deep ensembles, and the training loop that SWAG shares."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from bnnkit.checks import check_choice, check_count, check_fraction, check_positive
from bnnkit.data.batches import Augment, Batch
from bnnkit.errors import warn
from bnnkit.files import PathLike
from bnnkit.gradients.ascent import SGD, Adam, Ascent, Optimiser
from bnnkit.gradients.coefficients import Coefficient, add_through
from bnnkit.gradients.joint import JointGradient
from bnnkit.gradients.native.backend import outruns_gpu
from bnnkit.model.bnn import BNN
from bnnkit.posterior.samples import Samples
from bnnkit.posterior.starts import Init, describe_init, starting_points, with_names_of
from bnnkit.run.context import BatchSize, Compile, Options, Precision, Run
from bnnkit.run.divergence import Watch
from bnnkit.run.draws import DrawStore
from bnnkit.run.driver import drive
from bnnkit.run.progress import Progress
from bnnkit.run.residuals import fit_noise, warn_of_unscaled_targets
from bnnkit.runtime import Device
from bnnkit.schedules import Constant, Cyclical, Schedule

_WARM_UP = 0.05  # shares of the run
_PRIOR_RAMP = 0.3
OptimizerName = Literal["adam", "sgd"]

_FEWEST_STEPS = 2000
_FEWEST_EPOCHS = 20
_SGD_LR = 0.05
_TEMPERED_PRIOR = 0.1
_STEPS_PER_LOOK = 50
_RUNAWAY = 1e3  # the largest weight, as a multiple of the largest at the start


class Ensemble(Samples):
    """One or more trained nets: each member is a chain of one draw. `bk.train` returns one.

    Examples:
        >>> net = bk.train(bnn, (x, y), members=5).net(0)
    """

    kind = "ensemble"
    single_fit = (
        "Trained nets are optima, not a chain of draws, so R-hat cannot judge them. "
        "Judge them by their scores on held-out data."
    )

    def describe(self) -> list[str]:
        facts = [
            f"{self.chains} members"
            if self.chains > 1
            else "one net, with no uncertainty about its weights"
        ]
        if (weight := self.settings.get("prior_weight", 1)) not in (0, 1):
            facts.append(f"trained with the log prior weighted by {weight:g}")
        return facts


def train(
    bnn: BNN,
    data: Any,
    *,
    members: int = 1,
    epochs: int | None = None,
    prior_weight: float | None = None,
    optimizer: OptimizerName = "adam",
    lr: float | None = None,
    momentum: float = 0.9,
    anneal: bool = True,
    init: Init = "fresh",
    batch_size: BatchSize = "auto",
    augment: Augment | None = None,
    seed: int | None = None,
    device: Device | None = None,
    compile: Compile = "auto",
    precision: Precision = "fp32",
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Ensemble:
    """Maximise log p(y | x, w) + prior_weight * log p(w), for one net or a deep ensemble.

    Dropout is on while training. For `data`, `init` and the options after it, see `sgmcmc`.

    Args:
        members: Nets to train side by side, each with its own start and order of rows.
        epochs: None is 20, or as many as give 2,000 steps.
        prior_weight: 1 is MAP, and 0 is maximum likelihood. None is 1, but 0.1 for a net with
            hidden layers whose prior has no `std` of your own: there the exact mode underfits.
        optimizer: "adam" or "sgd", on the mean loss per row.
        lr: The largest rate. None is 0.05 for SGD, and follows the net's width for Adam.
        momentum: SGD's momentum, or Adam's first beta.
        anneal: Warm the rate up, then lower it to zero along a cosine. False keeps it constant.

    Raises:
        DivergenceError: A member blew up.

    Examples:
        >>> ensemble = bk.train(bnn, (x, y), members=5, seed=0)
        >>> ensemble.predict(x_test).probs
    """
    members = check_count("members", members)
    epochs = None if epochs is None else check_count("epochs", epochs)
    recipe = Recipe(optimizer, lr, momentum, prior_weight)
    check_choice("anneal", anneal, (True, False))
    shared = Options(batch_size, augment, seed, device, compile, precision, checkpoint, progress)
    bnn = with_names_of(bnn, init).with_fixed_scales("bk.train")
    with drive("train", bnn, data, shared, "train", partial(outruns_gpu, members)) as driver:
        run = driver.whole
        epochs = epochs or default_epochs(run.batches.per_epoch)
        total = epochs * run.batches.per_epoch
        store, position = DrawStore(run, members, 1), starting_points(run, init, members)
        if run.batches.per_epoch == 1:
            _warn_of_shared_starts(position)
        options = {"members": members, "epochs": epochs, "anneal": bool(anneal)}
        driver.begin(options | {"init": describe_init(init)} | vars(recipe), position)
        trainer = Trainer(driver.run, position, recipe, int(_PRIOR_RAMP * total), total)
        schedule = Cyclical(1, epochs) if anneal else Constant(epochs, draws=1, burn_in=0)

        def work(progress: Progress) -> None:
            for _ in trainer.follow(schedule, anneal * _WARM_UP * total, progress):
                fit_noise(driver.run, position, trainer.prior_weight)
                store.add(position)
            warn_of_unscaled_targets(driver.run, position[0])

        def result(settings: dict[str, Any]) -> Ensemble | None:
            if not store.count:
                return None
            method, settings = _method(members, trainer.prior_weight), settings | trainer.chosen
            weights, statistics = store.weights(), store.statistics()
            return Ensemble.of_run(run.bnn, weights, method, settings, statistics=statistics)

        driver.track(store, trainer.describe)
        return driver.complete("Training", total, work, result)


def _method(members: int, prior_weight: float) -> str:
    if members > 1:
        return "deep ensemble"
    return {0.0: "maximum likelihood", 1.0: "MAP"}.get(prior_weight, "tempered MAP")


def _warn_of_shared_starts(position: Tensor) -> None:
    if any(torch.equal(position[0], other) for other in position[1:]):
        warn(
            "The members start from the same weights and each batch holds all rows, so nothing "
            'but dropout can set them apart. Pass init="fresh" or a smaller batch_size.'
        )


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
        self.likelihood = self._gradient.likelihood
        self.describe = self.likelihood.describe
        optimiser: Optimiser
        if recipe.optimizer == "adam":
            optimiser, lr = Adam(position, (recipe.momentum, 0.999)), recipe.lr or _adam_lr(run.bnn)
        else:
            optimiser, lr = SGD(position, recipe.momentum), recipe.lr or _SGD_LR
        self.chosen = {"lr": lr, "prior_weight": self.prior_weight}
        fix = "Lower lr, or scale the inputs and the targets to about 1."
        self._watch = Watch("log-likelihood", fix)
        self._ascent = Ascent(run, self, optimiser, lr, self._watch)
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
                self._watch.require(is_sound, "its weights have grown without bound")
            if step.keep:
                yield

    def next_arguments(self) -> tuple[float]:
        """The share of the prior that is phased in."""
        return (min(1.0, (self._watch.step + 1) / (self._ramp + 1)),)

    def add_to(self, out: Tensor, batch: Batch, alpha: float, share: Coefficient) -> Tensor:
        if self.prior_weight:
            add_through(self._gradient.prior.add_to, out, scale=alpha * self.prior_weight * share)
        scale = self._run.num_rows / batch.y.shape[1]
        return self.likelihood.add_to(out, batch, alpha * scale)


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
