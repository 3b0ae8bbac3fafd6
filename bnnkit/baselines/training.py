"""MAP, maximum likelihood and deep ensembles."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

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
from bnnkit.run.checkpoint import Checkpoint
from bnnkit.run.context import BatchSize, Compile, Precision, start_run
from bnnkit.run.draws import DrawStore
from bnnkit.run.progress import progress_bar
from bnnkit.run.residuals import fit_noise, warn_of_unscaled_targets
from bnnkit.run.trunk import past_trunk
from bnnkit.runtime import Device
from bnnkit.schedules import Step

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

    @classmethod
    def of_store(cls, bnn: BNN, store: DrawStore, method: str, settings: Mapping[str, Any]) -> Self:
        return cls.of_run(bnn, store.weights(), method, settings, statistics=store.statistics())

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
    saved = Checkpoint(checkpoint, "train")
    with start_run(
        with_names_of(bnn, init).with_fixed_scales("bk.train"),
        data,
        batch_size=batch_size,
        seed=saved.seed(seed),
        device=device,
        compile=compile,
        augment=augment,
        precision=precision,
    ) as run:
        epochs = epochs or default_epochs(run.batches.per_epoch)
        total = epochs * run.batches.per_epoch
        store = DrawStore(run, members, 1)
        position = starting_points(run, init, members)
        if run.batches.per_epoch == 1:
            _warn_of_shared_starts(position)
        settings = {
            "members": members,
            "epochs": epochs,
            "anneal": bool(anneal),
            "init": describe_init(init),
        }
        saved.begin(run, settings | vars(recipe), start=None if init == "fresh" else position)
        head = past_trunk(run, "train")
        trainer = Trainer(head, position, recipe, saved, ramp=int(_PRIOR_RAMP * total), steps=total)
        with progress_bar(total, "Training", progress) as bar:
            for _ in trainer.follow(_steps(total, anneal), bar, store):
                fit_noise(head, position, trainer.prior_weight)
                store.add(position)
        warn_of_unscaled_targets(head, position[0])
    settings |= trainer.settings() | run.settings
    return Ensemble.of_store(run.bnn, store, _method(members, trainer.prior_weight), settings)


def _steps(total: int, anneal: bool) -> Iterator[Step]:
    for t in range(total):
        rise = min(1.0, (t + 1) / (_WARM_UP * total))
        fall = (1 + math.cos(math.pi * t / total)) / 2
        is_last = t == total - 1
        yield Step(rise * fall if anneal else 1.0, False, is_last, is_last, False)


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
