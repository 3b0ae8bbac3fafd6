"""MAP, maximum likelihood and deep ensembles."""

from typing import Any

import torch
from torch import Tensor

from bnnkit.baselines.trainer import OptimizerName, Recipe, Trainer, default_epochs
from bnnkit.checks import check_choice, check_count
from bnnkit.data.batches import Augment
from bnnkit.errors import warn
from bnnkit.files import PathLike
from bnnkit.model.bnn import BNN
from bnnkit.posterior.samples import Samples
from bnnkit.posterior.starts import Init, describe_init, starting_points, with_names_of
from bnnkit.run.context import BatchSize, Compile, Options, Precision
from bnnkit.run.draws import DrawStore
from bnnkit.run.driver import drive
from bnnkit.run.progress import Progress
from bnnkit.run.residuals import fit_noise, warn_of_unscaled_targets
from bnnkit.runtime import Device
from bnnkit.schedules import Constant, Cyclical

_WARM_UP = 0.05  # shares of the run
_PRIOR_RAMP = 0.3


class Ensemble(Samples):
    """One or more trained nets: each member is a chain of one draw. `bk.train` returns one.

    Examples:
        >>> net = bk.train(bnn, (x, y), members=5).net(0)
    """

    kind = "ensemble"
    single_fit = (
        "Trained nets are optima, not a chain of draws, so R̂ cannot judge them. "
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
    with drive("train", bnn, data, shared, "train") as driver:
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
