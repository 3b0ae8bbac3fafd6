"""SWAG with our own training loop."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from bnnkit.baselines.moments import Moments
from bnnkit.baselines.swag_posterior import SWAG, check_rank, check_spread, finish, make_room
from bnnkit.baselines.trainer import OptimizerName, Recipe, Trainer, default_epochs
from bnnkit.checks import check_count
from bnnkit.data.batches import Augment
from bnnkit.errors import warn
from bnnkit.files import PathLike
from bnnkit.model.bnn import BNN
from bnnkit.posterior.starts import Init, describe_init, starting_points, with_names_of
from bnnkit.run.checkpoint import Checkpoint
from bnnkit.run.context import BatchSize, Compile, Precision, Run, start_run
from bnnkit.run.progress import progress_bar
from bnnkit.run.residuals import warn_of_unscaled_targets
from bnnkit.run.stopping import until_stopped
from bnnkit.run.trunk import past_trunk
from bnnkit.runtime import Device
from bnnkit.schedules import Constant, Step

_MOST_SNAPSHOTS = 30
_FEWEST_BATCHES = 4
_FEWEST_ROWS = 8


def swag(
    bnn: BNN,
    data: Any,
    *,
    epochs: int | None = None,
    rank: int = 20,
    burn_in: int | None = None,
    snapshots: int | None = None,
    draws: int = 30,
    prior_weight: float | None = None,
    optimizer: OptimizerName | None = None,
    lr: float | None = None,
    momentum: float = 0.9,
    init: Init = "net",
    batch_size: BatchSize = "auto",
    augment: Augment | None = None,
    seed: int | None = None,
    device: Device | None = None,
    compile: Compile = "auto",
    precision: Precision = "fp32",
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> SWAG:
    """Train at a constant rate, and fit a Gaussian to snapshots of the weights.

    The spread reflects the rate and the batch size, not the prior. For `data` and the options
    after `batch_size`, see `sgmcmc`.

    Args:
        epochs: All epochs, burn-in included. None is 20, or as many as give 2,000 steps.
        rank: How many of the last snapshots give the low-rank part. 0 keeps only the diagonal.
        burn_in: Epochs before the snapshots begin. None is half of them.
        snapshots: Evenly spaced after the burn-in. None is one per epoch, up to 30.
        draws: How many draws `predict` averages by default. With BatchNorm, they are drawn now.
        prior_weight: The weight of the log prior, which acts as weight decay. See `train`.
        optimizer: None is "sgd" if `lr` is given. Otherwise it is "adam", since no single rate of
            SGD suits every net and every scale of noise.
        lr: The constant rate, on the mean loss per row.
        momentum: SGD's momentum, or Adam's first beta.
        init: "net" for the lifted net's own weights, trained or not; "fresh"; or a Posterior.
        batch_size: "auto" is 128, a quarter of the rows if that is less, or a DataLoader's own.

    Raises:
        DivergenceError: Training blew up.

    Examples:
        >>> posterior = bk.swag(bk.lift(trained_net), (x, y), seed=0)
        >>> posterior.predict(x_test).probs
    """
    rank, draws = check_rank(rank), check_count("draws", draws)
    epochs = None if epochs is None else check_count("epochs", epochs)
    snapshots = None if snapshots is None else check_count("snapshots", snapshots, minimum=2)
    recipe = Recipe(optimizer or ("adam" if lr is None else "sgd"), lr, momentum, prior_weight)
    saved = Checkpoint(checkpoint, "swag")
    with start_run(
        with_names_of(bnn, init).with_fixed_scales("SWAG"),
        data,
        batch_size=batch_size,
        seed=saved.seed(seed),
        device=device,
        compile=compile,
        augment=augment,
        precision=precision,
    ) as run:
        if batch_size == "auto" and not isinstance(data, DataLoader):
            run = _with_several_batches(run)
        per_epoch = run.batches.per_epoch
        schedule = _schedule(epochs or default_epochs(per_epoch), burn_in, snapshots, per_epoch)
        if per_epoch == 1:
            warn(
                f"Each batch holds all {run.num_rows} rows, but SWAG's spread comes from the "
                "noise of minibatches, so it will be too small. Lower batch_size."
            )
        position = starting_points(run, init, 1)
        moments, store = (
            Moments(position[0], min(rank, schedule.total_draws)),
            make_room(run, draws),
        )
        dropped = (schedule.burn_in or 0) * per_epoch
        total = schedule.epochs * per_epoch
        options = {
            "epochs": schedule.epochs,
            "burn_in": schedule.burn_in,
            "snapshots": schedule.total_draws,
            "rank": rank,
            "draws": draws,
            "init": describe_init(init),
        }
        saved.begin(run, options | vars(recipe), start=None if init == "fresh" else position)
        head = past_trunk(run, "train")
        trainer = Trainer(head, position, recipe, saved, ramp=dropped // 2, steps=total)
        steps = _warmed_up(schedule.steps(per_epoch), dropped // 10 if lr is None else 0)
        last = position[0].clone()

        def work() -> None:
            with progress_bar(total, "SWAG", progress) as bar:
                for _ in trainer.follow(steps, bar, last=last, moments=moments):
                    moments.add(last.copy_(position[0]))
            check_spread(run.bnn, run.layout.views(moments.variance()))

        def so_far(marks: dict[str, Any]) -> SWAG | None:
            if moments.count < 2:
                return None
            settings = options | {"snapshots": moments.count} | trainer.settings() | run.settings
            return finish(run, store, moments.gaussian(), last, settings | marks)

        posterior = until_stopped(work, so_far)
        warn_of_unscaled_targets(head, run.layout.flatten(posterior.mean))
        return posterior


def _with_several_batches(run: Run) -> Run:
    size = min(run.batches.batch_size, max(_FEWEST_ROWS, -(-run.num_rows // _FEWEST_BATCHES)))
    batches = replace(run.batches, batch_size=size)
    return replace(run, batches=batches, settings=run.settings | {"batch_size": size})


def _schedule(epochs: int, burn_in: int | None, snapshots: int | None, per_epoch: int) -> Constant:
    schedule = Constant(epochs, burn_in=epochs // 2 if burn_in is None else burn_in)
    left = epochs - (schedule.burn_in or 0)
    count = snapshots or min(_MOST_SNAPSHOTS, left)
    if count < 2:
        raise ValueError(
            f"epochs={epochs} with burn_in={schedule.burn_in} leaves 1 snapshot, and SWAG needs at "
            "least 2. Raise epochs, lower burn_in, or pass snapshots= to take several per epoch."
        )
    if count > left * per_epoch:
        raise ValueError(
            f"snapshots={count} is more than the {left * per_epoch} steps after the burn-in. "
            "Lower snapshots, or raise epochs."
        )
    return replace(schedule, draws=count)


def _warmed_up(steps: Iterator[Step], length: int) -> Iterator[Step]:
    """Adam's first steps move every weight by the full rate, which would undo a trained net."""
    for t, step in enumerate(steps):
        yield step._replace(lr_factor=(t + 1) / length) if t < length else step
