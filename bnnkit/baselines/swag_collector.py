"""SWAG for people who keep their own training loop."""

from typing import Any

import torch
from torch import Tensor, nn

from bnnkit.baselines.moments import Moments, SnapshotGaussian
from bnnkit.baselines.swag_posterior import SWAG, check_rank, check_spread, finish, make_room
from bnnkit.checks import check_count, listed
from bnnkit.data.arrays import check_finite
from bnnkit.layout import Layout
from bnnkit.model import BNN
from bnnkit.model.bnn import check_bnn
from bnnkit.model.lifting import check_net
from bnnkit.run.context import BatchSize, Run, start_run
from bnnkit.run.residuals import fit_noise
from bnnkit.storage.model_record import tensors_of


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
            batch_size: Of the batches that give BatchNorm's statistics.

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
        recomputed = self._bnn.network.statistics({}, [])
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
