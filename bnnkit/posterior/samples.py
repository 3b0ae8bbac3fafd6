"""A posterior that is a set of stored draws."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from bnnkit.data.arrays import as_tensor
from bnnkit.data.batches import Batch
from bnnkit.data.inputs import in_pieces, map_inputs
from bnnkit.errors import warn
from bnnkit.files import nest, unnest
from bnnkit.model.bnn import BNN, check_bnn
from bnnkit.posterior.arviz_bridge import to_arviz
from bnnkit.posterior.base import Posterior
from bnnkit.posterior.loo_conditions import why_approximate, why_not_the_posterior, why_other_rows
from bnnkit.posterior.mass import Mass, matrix_of
from bnnkit.posterior.over_draws import Draw, Lookup, Piece, over_draws
from bnnkit.posterior.pointwise import predictive_groups
from bnnkit.run.context import Run, start_run
from bnnkit.run.trunk import past_trunk
from bnnkit.schedules import Schedule, to_record


@dataclass(frozen=True)
class Origin:
    """What a report needs to advise on the next `sgmcmc` call. The field names are stored keys.

    Attributes:
        given: The options that the call did not leave at their defaults.
        default_epochs: Of a cycle, for this problem. `default_draws` likewise.
        seconds: What the steps of `schedule` took, if that is known.
        follows: How many calls led up to this one, each the `init` of the next, with `checkpoint`.
    """

    given: list[str]
    default_epochs: int
    default_draws: int
    seconds: float | None = None
    checkpoint: str | None = None
    follows: int = 0


class Samples(Posterior):
    """Chains of draws, from our samplers or from any other.

    Args:
        weights: {site name: tensor [chains, draws, ...]}.
        data: The training data. It gives the labels and columns, and the statistics with which
            each draw's BatchNorm layers predict.

    Attributes:
        weights: The draws. Those too large for the model's device are CPU tensors that are read
            from a file as they are used.
        stats: What the sampler recorded at each draw, as {name: tensor [chains, draws, ...]}.

    Examples:
        >>> samples = bk.Samples(bnn, mcmc.get_samples(group_by_chain=True))
    """

    kind = "samples"
    schedule: Schedule | None = None
    origin: Origin | None = None

    def __init__(self, bnn: BNN, weights: Mapping[str, Any], *, data: Any = None) -> None:
        self._hold(*_checked(bnn, weights), "an outside sampler", {})
        if data is not None:
            with start_run(self.bnn, data, seed=0, device=bnn.device) as run:
                self.bnn = run.bnn
                self._measure_statistics(run)
        elif bnn.network.has_statistics:
            warn(
                "These draws will predict with the lifted net's BatchNorm statistics, which do "
                "not suit them. Pass data= to compute each draw's own."
            )

    @classmethod
    def of_run(
        cls,
        bnn: BNN,
        weights: Mapping[str, Tensor],
        method: str,
        settings: Mapping[str, Any],
        *,
        stats: Mapping[str, Tensor] | None = None,
        statistics: Mapping[str, Tensor] | None = None,
        draws_per_cycle: int = 1,
    ) -> Self:
        """For our own methods, whose draws need no checking."""
        samples = cls.__new__(cls)
        samples._hold(bnn, weights, method, settings)
        samples.stats, samples.statistics = dict(stats or {}), dict(statistics or {})
        samples.draws_per_cycle = draws_per_cycle
        return samples

    def to_pyro(self, *, group_by_chain: bool = False) -> dict[str, Tensor]:
        """The draws as `pyro.infer.MCMC.get_samples` gives them.

        Examples:
            >>> pyro.infer.Predictive(bnn, samples.to_pyro())(x_test)["obs"]
        """
        return {name: w if group_by_chain else w.flatten(0, 1) for name, w in self.weights.items()}

    def to_arviz(self, data: Any = None, *, seed: int | None = None) -> Any:
        """The weights and `stats` in ArviZ's container.

        R̂ of single weights means little, as equivalent nets differ in all of them: use `diagnose`.

        Args:
            data: Adds "y" to the groups `log_likelihood` (of each row), `posterior_predictive` and
                `observed_data`, in the units of y or as class indices. Masked targets are left
                out: if rows are partly masked, the others lie along one dimension, "target". Each
                draw and row needs 64 bytes of free memory, and 16 more per target.
            seed: Of the replicated targets.

        Examples:
            >>> import arviz
            >>> arviz.summary(samples.to_arviz(), group="sample_stats", var_names=["potential"])
            >>> samples.to_arviz((x, y)).posterior_predictive["y"].shape
        """
        others: dict[str, Any] = {}
        if data is not None:
            found, others = predictive_groups(self, data, seed)
            doubt = why_not_the_posterior(self) or why_other_rows(self, found)
            if doubt := doubt or why_approximate(self):
                warn(f"This result suits predictive checks, but not arviz.loo. {doubt}")
        groups = (self.weights, self.stats)
        weights, stats = ({name: t.numpy(force=True) for name, t in g.items()} for g in groups)
        return to_arviz(weights, stats, **others)

    def net(self, chain: int = 0, draw: int = -1) -> nn.Module:
        """One stored draw as a plain copy of the net, in eval mode.

        With `standardize=`, its outputs are z-scores.

        Examples:
            >>> net = samples.net(chain=1, draw=0)
        """
        if not (-self.chains <= chain < self.chains and -self.draws <= draw < self.draws):
            raise ValueError(
                f"This is {Samples.describe(self)[0]}, counting from 0, "
                f"so there is no chain={chain}, draw={draw}."
            )
        place = chain % self.chains * self.draws + draw % self.draws
        return self.bnn.network.plain(*self._draw(place))

    def log_prior(self) -> Tensor:
        """log p(w) of each draw, as [chains, draws]."""
        total = self._sums(lambda draw, _: self.bnn.log_prior(draw.weights), [None])
        return total.to(self.bnn.dtype)

    def log_likelihood(self, data: Any) -> Tensor:
        """Σ log p(y | x, w) over `data` for each draw, as [chains, draws]."""

        def of_piece(draw: Draw, piece: Batch) -> Tensor:
            x = map_inputs(Tensor.clone, piece.x)
            outputs = run.bnn.network(draw.weights, x, self._mode, draw.statistics)
            return self.bnn.pointwise(outputs, piece.y, draw.weights).sum()

        total = torch.zeros(self.chains, self.draws, dtype=torch.float64)
        with start_run(self.bnn, data, batch_size=512, seed=0, device=self.bnn.device) as whole:
            run = past_trunk(whole, self._mode)
            for x, y in run.batches.in_order():
                total += self._sums(of_piece, [Batch(part, y[rows]) for rows, part in in_pieces(x)])
        return total

    def starts(self, count: int) -> dict[str, Tensor]:
        """Each chain goes on from its own last draw, so that they stay independent."""
        if count > self.chains:
            return super().starts(count)
        return {name: w[:count, -1] for name, w in self.weights.items()}

    def describe(self) -> list[str]:
        counts = f"{_counted(self.chains, 'chain')} of {_counted(self.draws, 'draw')}"
        stopped = [f"stopped: {self.settings['stopped']}"] if "stopped" in self.settings else []
        return [counts, *stopped, *super().describe()]

    @classmethod
    def restore(cls, bnn: BNN, tensors: dict[str, Tensor], header: dict[str, Any]) -> Self:
        found = unnest("weights", tensors)
        weights = {name: found[name] for name in bnn.sites}
        samples = cls.of_run(bnn, weights, header["method"], header["settings"])
        samples.stats = {name: stat.cpu() for name, stat in unnest("stats", tensors).items()}
        samples.statistics = unnest("statistics", tensors)
        samples.draws_per_cycle = header["state"]["draws_per_cycle"]
        if matrix := unnest("mass", tensors):
            samples.settings["mass"] = Mass(samples.settings["mass"], matrix)
        return samples

    def _measure_statistics(self, run: Run) -> None:
        if run.has_statistics:
            places = range(self.default_draws)
            each = [run.statistics(self._draw(i).weights, i // self.draws) for i in places]
            self.statistics = {
                name: torch.stack([one[name] for one in each]).unflatten(0, (self.chains, -1))
                for name in each[0]
            }

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = nest("weights", self.weights) | nest("stats", self.stats)
        tensors |= nest("statistics", self.statistics)
        tensors |= nest("mass", matrix_of(self.settings.get("mass")))
        state = {"draws_per_cycle": self.draws_per_cycle, "schedule": to_record(self.schedule)}
        origin = self.origin and asdict(replace(self.origin, checkpoint=None))
        return tensors, state | {"origin": origin}

    def _hold(
        self, bnn: BNN, weights: Mapping[str, Tensor], method: str, settings: Mapping[str, Any]
    ) -> None:
        Posterior.__init__(self, bnn, method, settings)
        self.weights = {name: _with_own_padding(bnn, name, w) for name, w in weights.items()}
        self.chains, self.draws = next(iter(self.weights.values())).shape[:2]
        self.default_draws = self.chains * self.draws
        self.draws_per_cycle = 1
        self.stats: dict[str, Tensor] = {}
        self.statistics = {}

    def _draws(self, count: int, generator: torch.Generator) -> Iterator[Draw]:
        """All draws in order, or else a random choice in which none repeats before it must."""
        total = self.default_draws
        if count == total:
            return Lookup(range(total), self._draw, self._block)
        order = torch.randperm(total, generator=generator, device=generator.device).tolist()
        return Lookup((order[place % total] for place in range(count)), self._draw, self._block)

    def _draw(self, place: Any) -> Draw:
        at, device = (place // self.draws, place % self.draws), self.bnn.device
        weights = {name: w[at].to(device) for name, w in self.weights.items()}
        return Draw(weights, {name: s[at] for name, s in self.statistics.items()})

    def _block(self, places: list[int]) -> Draw:
        """`_draw` of each place, with a leading dimension."""
        return self._draw(torch.tensor(places, device="cpu"))

    def _sums(self, function: Callable[[Draw, Piece], Tensor], pieces: Sequence[Piece]) -> Tensor:
        """For each stored draw, the sum of `function` over `pieces`, as [chains, draws]."""
        count = self.chains * self.draws
        total = torch.zeros(count, dtype=torch.float64)
        draws = Lookup(range(count), self._draw, self._block)
        for places, *_, values in over_draws(self.bnn, function, draws, count, pieces):
            total[places] += values.cpu()
        return total.view(self.chains, self.draws)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _with_own_padding(bnn: BNN, name: str, draws: Tensor) -> Tensor:
    """Copies only if it must, since the draws may be larger than memory."""
    row = bnn.sites[name].padding_row
    if row is None:
        return draws
    own = bnn.net.get_parameter(name)[row].detach().to(draws.device)
    if not (draws[:, :, row] == own).all():
        draws = draws.clone()
        draws[:, :, row] = own
    return draws


def _checked(bnn: BNN, given: Mapping[str, Any]) -> tuple[BNN, dict[str, Tensor]]:
    check_bnn(bnn)
    if not isinstance(given, Mapping):
        raise TypeError(f"weights must be {{site name: tensor}}, got {type(given).__name__}.")
    bnn.check_names(given)
    weights = {name: as_tensor(given[name], name).to(bnn.device, bnn.dtype) for name in bnn.sites}
    for own in bnn.likelihood_values(weights):
        bnn = bnn.adapted(noise_columns=own.shape[2] if own.ndim == 3 else None)
    leading = next(iter(weights.values())).shape[:2]
    for name, site in bnn.sites.items():
        if len(leading) < 2 or 0 in leading or weights[name].shape != leading + site.shape:
            raise ValueError(
                f"{name} has shape {tuple(weights[name].shape)}, but every site needs [chains, "
                f"draws] in front of its own shape, here {tuple(site.shape)}. From Pyro, use "
                "get_samples(group_by_chain=True)."
            )
    return bnn, weights
