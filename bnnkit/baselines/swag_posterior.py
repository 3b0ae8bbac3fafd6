"""The result of SWAG, whoever ran the training loop."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from bnnkit.baselines.moments import SnapshotGaussian
from bnnkit.baselines.training import Ensemble
from bnnkit.checks import check_count
from bnnkit.data.inputs import Inputs
from bnnkit.errors import warn
from bnnkit.files import nest, unnest
from bnnkit.layout import Layout
from bnnkit.model import BNN
from bnnkit.posterior.base import Draw, Posterior
from bnnkit.posterior.prediction import Prediction
from bnnkit.run.context import Run
from bnnkit.run.draws import DrawStore


class SWAG(Posterior):
    """A diagonal plus low-rank Gaussian, fitted to snapshots of training (Maddox et al., 2019).

    Attributes:
        swa: The mean of the snapshots, as a posterior of one net.
        last: The last snapshot, likewise.

    Examples:
        >>> posterior = bk.swag(bnn, (x, y))
        >>> posterior.predict(x_test), posterior.swa.predict(x_test)
    """

    kind = "swag"
    default_draws = 30
    single_fit = (
        "SWAG's draws come from one fitted Gaussian, so they would pass R-hat however wrong the "
        "fit. Judge them by their scores on held-out data."
    )

    def __init__(
        self,
        bnn: BNN,
        settings: Mapping[str, Any],
        gaussian: SnapshotGaussian,
        points: Tensor,
        statistics: Mapping[str, Tensor],
    ) -> None:
        """`points` holds the mean, the last snapshot, then any draws with their own statistics."""
        super().__init__(bnn, "SWAG", settings)
        self._layout = Layout({name: site.shape for name, site in bnn.sites.items()})
        self._gaussian, self._points, self._statistics = gaussian, points, dict(statistics)
        self._prepared = len(points) - 2
        self.default_draws = settings["draws"]
        self.swa, self.last = self._one_net(0, "SWA"), self._one_net(1, "the last snapshot")

    @property
    def mean(self) -> dict[str, Tensor]:
        """The mean of the snapshots, by site."""
        return self._layout.views(self._gaussian.mean)

    @property
    def variance(self) -> dict[str, Tensor]:
        """The variance of the snapshots, by site."""
        return self._layout.views(self._gaussian.variance)

    @property
    def deviations(self) -> dict[str, Tensor]:
        """The last `rank` snapshots, each less the mean up to it, as {site: [rank, ...]}."""
        return self._layout.views(self._gaussian.deviations)

    def describe(self) -> list[str]:
        rank = len(self._gaussian.deviations)
        form = f"diagonal plus rank {rank}" if rank else "diagonal"
        facts = [f"{form}, from {self.settings['snapshots']} snapshots"]
        if self._prepared:
            facts.append(f"predicts with {self._prepared} draws that have their norm statistics")
        return facts + super().describe()

    @classmethod
    def restore(cls, bnn: BNN, tensors: dict[str, Tensor], header: dict[str, Any]) -> Self:
        gaussian = SnapshotGaussian(**unnest("gaussian", tensors))
        statistics = unnest("statistics", tensors)
        return cls(bnn, header["settings"], gaussian, tensors["points"], statistics)

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = nest("gaussian", self._gaussian._asdict()) | nest("statistics", self._statistics)
        return tensors | {"points": self._points}, {}

    def _predict(self, x: Inputs, count: int, generator: torch.Generator, index: Any) -> Prediction:
        return super()._predict(x, self._source_of(count)[1], generator, index)

    def _source_of(self, draws: int | None) -> tuple[Posterior, int]:
        count = super()._source_of(draws)[1]
        if 0 < self._prepared < count:
            warn(
                f"Only {self._prepared} draws have their own BatchNorm statistics, so this "
                f"prediction uses those and not {count}. Fit with draws={count} for more."
            )
            count = self._prepared
        return self, count

    def _draws(self, count: int, generator: torch.Generator) -> Iterator[Draw]:
        if count > self._prepared:
            return (Draw(self._layout.views(self._gaussian.draw(generator))) for _ in range(count))
        order = torch.randperm(self._prepared, generator=generator, device=generator.device)
        return (self._point(2 + place) for place in sorted(order[:count].tolist()))

    def _point(self, place: int) -> Draw:
        statistics = {name: values[place] for name, values in self._statistics.items()}
        return Draw(self._layout.views(self._points[place]), statistics)

    def _one_net(self, place: int, method: str) -> Ensemble:
        weights = self._layout.views(self._points[None, None, place])
        statistics = {name: s[None, None, place] for name, s in self._statistics.items()}
        return Ensemble.of_run(self.bnn, weights, method, self.settings, statistics=statistics)


def make_room(run: Run, draws: int) -> DrawStore:
    """Norm statistics need the training data, which no file holds, so such draws are made now."""
    return DrawStore(run, 1, 2 + draws * run.has_statistics)


def finish(
    run: Run,
    store: DrawStore,
    gaussian: SnapshotGaussian,
    last: Tensor,
    settings: Mapping[str, Any],
) -> SWAG:
    """The posterior, with the statistics of each of its points taken from the run's data."""
    store.add(gaussian.mean[None])
    store.add(last[None])
    for _ in range(settings["draws"] * run.has_statistics):
        store.add(gaussian.draw(run.generator)[None])
    statistics = {name: values[0] for name, values in store.statistics().items()}
    points = run.layout.flatten(store.weights())[0].to(run.bnn.device)
    return SWAG(run.bnn, settings, gaussian, points, statistics)


def check_rank(rank: int) -> int:
    if check_count("rank", rank, minimum=0) == 1:
        raise ValueError("rank=1 has no covariance. Pass at least 2, or 0 for the diagonal alone.")
    return int(rank)


def check_spread(bnn: BNN, variance: Mapping[str, Tensor]) -> None:
    if not any(variance[name].any() for name in bnn.net_sites):
        raise ValueError(
            "All snapshots hold the same weights, so SWAG has no spread. Train between "
            "snapshots, at a rate that moves the weights."
        )
