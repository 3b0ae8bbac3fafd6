"""What `svi` returns."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from bnnkit.checks import check_count
from bnnkit.errors import warn
from bnnkit.files import nest, unnest
from bnnkit.guides.family import Family
from bnnkit.guides.guide import Guide
from bnnkit.guides.rank_one import OBJECTIVES
from bnnkit.model.bnn import BNN
from bnnkit.model.site import Site
from bnnkit.posterior.base import Draw, Posterior, collect
from bnnkit.posterior.over_draws import stacked
from bnnkit.posterior.prediction import Prediction
from bnnkit.posterior.samples import Samples
from bnnkit.schedules import to_record
from bnnkit.storage.model_record import restore_value
from bnnkit.variational.elbo import ElboTrace

_FEWEST_TO_PREDICT = 30
_SINGLE_FIT = (
    "Independent draws from a single variational fit agree by construction, however wrong the "
    "fit. Run several restarts, such as chains=4."
)
# In prior stds. The Gaussian closest to a heavy-tailed prior is narrower than it is.
_PRIOR_LIKE_SPREAD = 0.4
_VANISHED_POINT = 0.05


class VariationalFit(Samples):
    """The equal mixture of the guides at the end of each kept cycle of each restart.

    It also stores the schedule's draws from each guide, as one chain for each restart.

    Attributes:
        trace: The ELBO over the run.
        cycles: The guides kept per restart.
    """

    kind = "variational"

    def __init__(
        self,
        family: Family,
        settings: Mapping[str, Any],
        parameters: Tensor,
        noise: Tensor,
        trace: ElboTrace,
    ) -> None:
        """`parameters` is [chains, cycles, size], and `noise` [chains, draws, size]."""
        Posterior.__init__(self, family.bnn, f"{family.name} SVI", settings)
        # A draw is stored as its noise, which under a rank-1 guide is far less than its weights.
        self._family, self._parameters, self._noise = family, parameters, noise
        self.trace = trace
        self.chains, self.cycles = parameters.shape[:2]
        self.draws = noise.shape[1]
        self.default_draws = self.chains * self.draws
        self.draws_per_cycle = 1  # Unlike a sampler's, those of one cycle are independent.
        self.stats, self.statistics = {}, {}
        self.single_fit = _SINGLE_FIT if self.chains == 1 else None

    @cached_property
    def weights(self) -> dict[str, Tensor]:  # type: ignore[override]
        """The stored draws, as {name: tensor [chains, draws, ...]}. They are built on first use."""
        places, fix = range(self.default_draws), "Take fewer with sample(n)."
        weights = collect(self.bnn, len(places), lambda: map(self._draw, places), fix)
        return {name: w.unflatten(0, (self.chains, -1)) for name, w in weights.items()}

    def guide(self, chain: int = 0, cycle: int = -1) -> Guide:
        """A copy of one fitted guide, to inspect, to give to Pyro, or to start another run from.

        Examples:
            >>> guide = fit.guide()
            >>> pyro.infer.Predictive(guide.model, guide=guide, num_samples=100)(x_test)
        """
        for name, index, count in [("chain", chain, self.chains), ("cycle", cycle, self.cycles)]:
            if check_count(name, index, minimum=-count) >= count:
                raise ValueError(f"The fit kept {count}, counting from 0, so no {name}={index}.")
        family = restore_family(self.bnn.adapted(), self._family.options())
        return Guide(family, self._parameters[chain, cycle])

    def collapsed(self) -> list[str]:
        """The weight matrices in which some restart ends no different from its prior.

        Priors with center="net" are left out, as staying near them loses nothing.

        Examples:
            >>> assert not fit.collapsed()
        """
        ends = [self._family.latent_moments(each) for each in self._parameters[:, -1]]
        return [
            name
            for name, site in self.bnn.sites.items()
            if len(site.shape) > 1
            and site.prior.center != "net"
            and any(
                _is_at_prior(site, mean[name], variance.get(name), site.log_scale(mean))
                for mean, variance in ends
            )
        ]

    def predict(self, x: Any, *, draws: int | None = None, seed: int | None = None) -> Prediction:
        """Predictions with uncertainty for the rows of `x`.

        Args:
            draws: How many fresh draws to average. None: the stored draws, or 100 fresh ones if
                under 30 are stored. With BatchNorm only stored draws can predict, as each needs
                its own statistics from the training data.

        Examples:
            >>> fit.predict(x_test, draws=1000, seed=0).probs
        """
        source, count = self._source_of(draws)
        return Posterior.predict(source, x, draws=count, seed=seed)

    def _source_of(self, draws: int | None) -> tuple[Posterior, int]:
        if draws is None and not self.statistics and self.default_draws < _FEWEST_TO_PREDICT:
            draws = Posterior.default_draws
        if draws is None or self.statistics:
            if draws is not None and check_count("draws", draws) > self.default_draws:
                warn(
                    f"Only the {self.default_draws} stored draws have BatchNorm statistics, so "
                    f"draws={draws} repeats them. Fit with more draws in the schedule."
                )
            return StoredDraws(self)._source_of(draws)
        return super()._source_of(draws)

    def to_module(self, *, seed: int | None = None) -> torch.nn.Module:
        if self.statistics:
            return StoredDraws(self).to_module(seed=seed)
        return super().to_module(seed=seed)

    def starts(self, count: int) -> dict[str, Tensor]:
        if count > self.chains:
            return self.sample(count)
        last = [self._draw((chain + 1) * self.draws - 1).weights for chain in range(count)]
        return {name: torch.stack([weights[name] for weights in last]) for name in self.bnn.sites}

    def describe(self) -> list[str]:
        counts = f"restarts: {self.chains}, guides kept of each: {self.cycles}"
        counts += f", draws stored of each: {self.draws}"
        return [counts, *self._family.describe(), *Posterior.describe(self)]

    @classmethod
    def restore(cls, bnn: BNN, tensors: dict[str, Tensor], header: dict[str, Any]) -> Self:
        trace = ElboTrace(**{name: t.cpu() for name, t in unnest("trace", tensors).items()})
        family = restore_family(bnn, header["state"]["family"])
        fit = cls(family, header["settings"], tensors["parameters"], tensors["noise"], trace)
        fit.statistics = unnest("statistics", tensors)
        return fit

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = {"parameters": self._parameters, "noise": self._noise}
        tensors |= nest("trace", self.trace._asdict()) | nest("statistics", self.statistics)
        return tensors, {"family": self._family.options(), "schedule": to_record(self.schedule)}

    def _draws(self, count: int, generator: torch.Generator) -> Iterator[Draw]:
        """Fresh draws. Every component of every guide has its turn before one has a second."""
        guides, components = self._parameters.flatten(0, 1), self._family.components
        turns = torch.randperm(
            len(guides) * components, generator=generator, device=generator.device
        ).tolist()
        for place in range(count):
            guide, component = divmod(turns[place % len(turns)], components)
            noise = torch.empty_like(self._noise[0, 0]).normal_(generator=generator)
            yield Draw(self._family.draw(guides[guide], noise, component))

    def _draw(self, place: int) -> Draw:
        chain, draw = divmod(place, self.draws)
        parameters = self._parameters[chain, draw * self.cycles // self.draws]
        component = draw % self._family.components
        weights = self._family.draw(parameters, self._noise[chain, draw], component)
        return Draw(weights, {name: s[chain, draw] for name, s in self.statistics.items()})

    def _block(self, places: list[int]) -> Draw:
        return stacked([self._draw(place) for place in places])


class StoredDraws(VariationalFit):
    """A view of a fit that never draws afresh."""

    def __init__(self, fit: VariationalFit) -> None:
        vars(self).update(vars(fit))

    predict = Samples.predict
    _source_of = Samples._source_of
    to_module = Samples.to_module
    _draws = Samples._draws


def _is_at_prior(
    site: Site, mean: Tensor, variance: Tensor | None, log_scale: Tensor | None
) -> bool:
    distance = (mean - site.loc).abs()
    std = site.std if log_scale is None else site.std * log_scale.exp()
    if variance is None:
        return bool((distance < _VANISHED_POINT * std).all())
    spread = variance.sqrt()
    return bool(((distance < spread) & (spread > _PRIOR_LIKE_SPREAD * std)).all())


def restore_family(bnn: BNN, options: dict[str, Any]) -> Family:
    """The inverse of `Family.options`."""
    if "rank" in options:
        return Family(bnn, options["rank"])
    prior = restore_value("prior", options["prior"])
    return OBJECTIVES[options.get("objective", "average")](
        bnn, options["components"], prior, options["layers"]
    )
