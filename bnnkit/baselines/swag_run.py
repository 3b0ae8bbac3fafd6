"""SWAG, with our training loop or with the user's own."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from bnnkit.baselines.moments import Moments, SnapshotGaussian
from bnnkit.baselines.swag_posterior import SWAG, check_rank, check_spread, finish, make_room
from bnnkit.baselines.training import OptimizerName, Recipe, Trainer, default_epochs
from bnnkit.checks import check_count, listed
from bnnkit.data.arrays import check_finite
from bnnkit.data.batches import Augment
from bnnkit.errors import warn
from bnnkit.files import PathLike
from bnnkit.gradients.native.backend import outruns_gpu
from bnnkit.layout import Layout
from bnnkit.model.bnn import BNN, check_bnn
from bnnkit.model.lifting import check_net
from bnnkit.posterior.starts import Init, describe_init, starting_points, with_names_of
from bnnkit.run.context import BatchSize, Compile, Options, Precision, Run, start_run
from bnnkit.run.driver import drive
from bnnkit.run.progress import Progress
from bnnkit.run.residuals import fit_noise, warn_of_unscaled_targets
from bnnkit.runtime import Device
from bnnkit.schedules import Constant
from bnnkit.storage.model_record import tensors_of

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
    shared = Options(batch_size, augment, seed, device, compile, precision, checkpoint, progress)
    bnn = with_names_of(bnn, init).with_fixed_scales("SWAG")
    with drive("swag", bnn, data, shared, "train", partial(outruns_gpu, 1)) as driver:
        if batch_size == "auto" and not isinstance(data, DataLoader):
            driver.whole = _with_several_batches(driver.whole)
        run = driver.whole
        per_epoch = run.batches.per_epoch
        schedule = _schedule(epochs or default_epochs(per_epoch), burn_in, snapshots, per_epoch)
        if per_epoch == 1:
            warn(
                f"Each batch holds all {run.num_rows} rows, but SWAG's spread comes from the "
                "noise of minibatches, so it will be too small. Lower batch_size."
            )
        position, store = starting_points(run, init, 1), make_room(run, draws)
        moments = Moments(position[0], min(rank, schedule.total_draws))
        dropped, total = (schedule.burn_in or 0) * per_epoch, schedule.epochs * per_epoch
        options = {"epochs": schedule.epochs, "burn_in": schedule.burn_in}
        options |= {"snapshots": schedule.total_draws, "rank": rank, "draws": draws}
        driver.begin(options | {"init": describe_init(init)} | vars(recipe), position)
        trainer = Trainer(driver.run, position, recipe, dropped // 2, total)
        # Adam's first steps move every weight by the full rate, which would undo a trained net.
        warm_up, last = dropped // 10 if lr is None else 0, position[0].clone()

        def work(progress: Progress) -> None:
            for _ in trainer.follow(schedule, warm_up, progress, last=last, moments=moments):
                moments.add(last.copy_(position[0]))
            check_spread(run.bnn, run.layout.views(moments.variance()))

        def result(settings: dict[str, Any]) -> SWAG | None:
            if moments.count < 2:
                return None
            settings |= {"snapshots": moments.count} | trainer.chosen
            return finish(run, store, moments.gaussian(), last, settings)

        driver.track(None, trainer.describe)
        posterior = driver.complete("SWAG", total, work, result)
        warn_of_unscaled_targets(driver.run, run.layout.flatten(posterior.mean))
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


class SWAGCollector:
    """Takes snapshots of a net that you train yourself, and turns them into a posterior.

    Args:
        bnn: The lifted net. It says which weights are random, and gives the likelihood.
        rank: How many of the last snapshots give the low-rank part. 0 keeps only the diagonal.

    Examples:
        >>> collector = bk.SWAGCollector(bk.lift(net))
        >>> for epoch in range(10):
        ...     train_one_epoch(net)
        ...     collector.add(net)
        >>> posterior = collector.posterior((x, y))
    """

    def __init__(self, bnn: BNN, *, rank: int = 20) -> None:
        check_bnn(bnn)
        bnn = bnn.with_fixed_scales("SWAG")
        self._bnn, self._rank = bnn.adapted(), check_rank(rank)
        self._layout = Layout({name: s.shape for name, s in bnn.net_sites.items()})
        self._last = self._layout.flatten(bnn.net_weights())
        self._moments = Moments(self._last, self._rank)

    def __len__(self) -> int:
        return self._moments.count

    def __repr__(self) -> str:
        size = f"{self._layout.size:,} weights"
        return f"SWAGCollector of rank {self._rank} over {size}, with {len(self)} snapshots"

    def add(self, net: nn.Module) -> None:
        """Take a snapshot of the net's weights, usually after each epoch at a constant rate.

        Examples:
            >>> collector.add(net)
        """
        check_net(net)
        self._check_same_net(net)
        weights = {name: net.get_parameter(name).detach() for name in self._layout.shapes}
        for name, tensor in weights.items():
            check_finite(tensor, f"The net's {name}")
        self._last = self._layout.flatten(weights).to(self._last)
        self._moments.add(self._last)

    def posterior(
        self,
        data: Any = None,
        *,
        draws: int = 30,
        batch_size: BatchSize = "auto",
        seed: int | None = None,
    ) -> SWAG:
        """The posterior of the snapshots so far. You may go on collecting afterwards.

        Args:
            data: The training data. It gives the labels and columns, each draw's BatchNorm
                statistics, and inferred noise: the size of the SWA mean's residuals.
            draws: How many draws `predict` averages by default. With BatchNorm, they are drawn now.
            batch_size: The size of the batches that give BatchNorm's statistics.

        Examples:
            >>> collector.posterior((x, y)).predict(x_test)
        """
        settings = {
            "snapshots": len(self),
            "rank": self._rank,
            "draws": check_count("draws", draws),
        }
        if len(self) < 2:
            raise ValueError(
                f"SWAG needs at least 2 snapshots, and has {len(self)}. Call add(net) after each "
                "of several epochs."
            )
        bnn, gaussian = self._bnn, self._moments.gaussian()
        check_spread(bnn, self._layout.views(gaussian.variance))
        if data is None:
            _check_needs_no_data(bnn)
            return SWAG(bnn, settings, gaussian, torch.stack([gaussian.mean, self._last]), {})
        with start_run(bnn, data, batch_size=batch_size, seed=seed, device=bnn.device) as run:
            store = make_room(run, draws)
            gaussian = SnapshotGaussian(*(self._with_room_for_noise(run, t) for t in gaussian))
            last = self._with_room_for_noise(run, self._last)
            fit_noise(run, gaussian.mean[None])
            fit_noise(run, last[None])
            return finish(run, store, gaussian, last, settings | run.settings)

    def _with_room_for_noise(self, run: Run, flat: Tensor) -> Tensor:
        tensors = self._layout.views(flat)
        for name, site in run.bnn.likelihood_sites.items():
            tensors[name] = flat.new_zeros((*flat.shape[:-1], site.size))
        return run.layout.flatten(tensors)

    def _check_same_net(self, net: nn.Module) -> None:
        lifted, given = tensors_of(self._bnn.net), tensors_of(net)
        if different := [
            name
            for name, own in lifted.items()
            if name not in given or given[name].shape != own.shape
        ]:
            raise ValueError(
                f"This is not the net that was lifted: it has no match for {listed(different)}. "
                "Pass that net itself, without any wrapper."
            )
        recomputed = self._bnn.network.replaced_state()
        fixed = [name for name in lifted if name not in self._bnn.sites and name not in recomputed]
        if moved := [n for n in fixed if not torch.equal(lifted[n], given[n].to(lifted[n]))]:
            raise ValueError(
                f"The model keeps {listed(moved)} fixed, but training has changed that since the "
                "net was lifted. Give those layers a prior, or freeze them (norm layers in eval "
                "mode) and lift the net again."
            )


def _check_needs_no_data(bnn: BNN) -> None:
    if bnn.network.has_statistics:
        raise ValueError(
            "Each draw needs its own BatchNorm statistics. Pass the training data: "
            "collector.posterior((x, y))."
        )
    if bnn.likelihood_sites:
        raise ValueError(
            "The likelihood's noise is unknown, and snapshots do not show it. Pass the training "
            "data, collector.posterior((x, y)), or lift the net with Gaussian(std=...)."
        )
