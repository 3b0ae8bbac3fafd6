"""Rank-1 Bayesian nets (Dusenberry et al., 2020)."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from bnnkit.checks import listed
from bnnkit.data.inputs import Inputs, map_inputs, slice_rows
from bnnkit.errors import warn
from bnnkit.guides import factored
from bnnkit.guides.family import Family, Randn, Training
from bnnkit.model.bnn import BNN
from bnnkit.model.network import Weights
from bnnkit.model.site import Site
from bnnkit.priors import Prior
from bnnkit.run.context import Run
from bnnkit.storage.model_record import record_value

Objective = Literal["average", "mixture"]

_FACTOR_STD = 0.3
_FIRST_SCALE = 0.03
_TRIAL_ROWS = 2


class RankOne(Family):
    """Component k has the weights W ∘ r_k s_k', with W a point estimate and r, s Gaussian.

    The latents are the model's own sites, and "NAME.r" and "NAME.s" of shape [components, width]
    for each weight in `layers`. The objective is the mean of the components' ELBOs.
    """

    training = Training(mean_lr=0.02, anneal=0.5, anneals_every_cycle=False, fewest_epochs=5)
    objective: Objective = "average"

    def __init__(self, bnn: BNN, components: int, prior: Prior, layers: list[str]) -> None:
        if not layers:
            raise ValueError(
                "rank1 needs a Linear or Conv layer whose weight is random and is used by that "
                "layer alone, and this net has none. Use guides.mean_field or guides.low_rank."
            )
        self.components, self.prior, self.layers = components, prior, layers
        super().__init__(bnn)

    @property
    def name(self) -> str:
        return "rank-1"

    def for_run(self, run: Run) -> Family:
        x = slice_rows(next(run.batches.in_order()).x, 0, _TRIAL_ROWS)
        if bypassed := factored.read_directly(run.bnn, self.layers, x):
            warn(
                f"The net reads {listed(bypassed)} directly, where factors on activations cannot "
                "act, so they stay point estimates. To factor them, only call their layers."
            )
        layers = [name for name in self.layers if name not in bypassed]
        return type(self)(run.bnn, self.components, self.prior, layers)

    def options(self) -> dict[str, Any]:
        prior = record_value("prior", self.prior)
        return {
            "components": self.components,
            "objective": self.objective,
            "prior": prior,
            "layers": self.layers,
        }

    def describe(self) -> list[str]:
        others = [name for name in self.bnn.sites if name not in self.layers]
        extra = 2 * self.size / sum(site.size for site in self.points)
        prior = f"{type(self.prior).__name__} of spread {self.gaussians[0].std:.3g}"
        return [
            f"{self.components} components, which add {extra:.1%} to the parameters",
            f"trained on the {self.objective} of the components",
            f"factors, under a {prior}: {', '.join(self.layers)}",
            f"point estimates: {', '.join(others) or 'none'}",
        ]

    def start(self, weights: Weights, randn: Randn) -> Tensor:
        factors = {site.name: 1 + site.start_std * randn(*site.shape) for site in self.gaussians}
        return super().start({**weights, **factors}, randn)

    def moments(self, parameters: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        means, variances = self.latent_moments(parameters)
        squares = {name: mean.square() + variances.get(name, 0) for name, mean in means.items()}

        def over_components(moments: dict[str, Tensor]) -> dict[str, Tensor]:
            total = {name: parameters.new_zeros(()) for name in self.bnn.sites}
            for component in range(self.components):
                total = {n: total[n] + w for n, w in self._weights(moments, component).items()}
            return {
                name: total[name] / self.components if name in self.layers else moments[name]
                for name in total
            }

        first, second = over_components(means), over_components(squares)
        return first, {name: (second[name] - first[name].square()).clamp(min=0) for name in first}

    def log_likelihood(self, latents: dict[str, Tensor], batch: Any) -> Tensor:
        x, y, one_hot = batch
        return self.bnn.pointwise(self._outputs(latents, x, one_hot), y, latents).sum()

    def choices(self, chains: int) -> list[tuple[Tensor, ...]]:
        one_hots = torch.eye(self.components, dtype=self.bnn.dtype, device=self.bnn.device)
        return [(one_hot.repeat(chains, 1),) for one_hot in one_hots]

    def pyro_guide(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        component = self._sample_component()
        locs, scales = (
            self.latents.views(parts["loc"]),
            self.spreads.views(parts["log_scale"].exp()),
        )
        laws = {
            name: dist.Normal(loc[component], scales[name][component]).to_event(1)
            if name in scales
            else dist.Delta(loc, event_dim=loc.ndim)
            for name, loc in locs.items()
        }
        return self._multiplied_out({name: pyro.sample(name, law) for name, law in laws.items()})

    @property
    def pyro_model(self) -> Callable[..., Tensor]:
        return self._model

    def _model(self, x: Any, y: Any = None, *, num_data: int | None = None) -> Tensor:
        # With the component in the model too, Pyro's ELBO is the mean of the components' ELBOs.
        self._sample_component()
        sites = [*self.bnn.sites.values(), *self._factor_sites()]
        latents = {site.name: pyro.sample(site.name, site.distribution()) for site in sites}
        return self.bnn.observe(self._multiplied_out(latents), x, y, num_data=num_data)

    def _outputs(self, latents: dict[str, Tensor], x: Inputs, one_hot: Tensor) -> Tensor:
        """Under one component."""
        layers = {
            name: factored.Factored(
                latents[name], one_hot @ latents[f"{name}.r"], one_hot @ latents[f"{name}.s"]
            )
            for name in self.layers
        }
        return factored.acting_on_activations(self.bnn, layers)(latents, x, "sample")

    def _sample_component(self) -> Tensor:
        # Not a Categorical, which TraceMeanField_ELBO refuses.
        zero = torch.zeros((), dtype=self.bnn.dtype, device=self.bnn.device)
        share = pyro.sample("_component", dist.Uniform(zero, zero + 1))
        return (share * self.components).long().clamp(max=self.components - 1)

    def _latent_sites(self) -> tuple[list[Site], list[Site]]:
        return list(self.bnn.sites.values()), self._factor_sites(self.components)

    def _factor_sites(self, *leading: int) -> list[Site]:
        one = torch.ones((), dtype=self.bnn.dtype, device=self.bnn.device)
        std = self.prior.spread(_FACTOR_STD)
        start_std = min(std, _FACTOR_STD)
        return [
            Site(f"{name}.{side}", torch.Size([*leading, width]), self.prior, one, std, start_std)
            for name in self.layers
            for side, width in zip(
                "rs", factored.widths(factored.layer_of(self.bnn, name)), strict=True
            )
        ]

    def _first_scale(self, site: Site) -> float:
        return min(_FIRST_SCALE, site.std)

    def _weights(self, latents: dict[str, Tensor], component: int) -> dict[str, Tensor]:
        factors = {site.name: latents[site.name][..., component, :] for site in self.gaussians}
        return self._multiplied_out(latents | factors)

    def _multiplied_out(self, latents: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = {name: latents[name] for name in self.bnn.sites}
        for name in self.layers:
            layer, r, s = (
                factored.layer_of(self.bnn, name),
                latents[f"{name}.r"],
                latents[f"{name}.s"],
            )
            weights[name] = factored.multiplied_out(layer, weights[name], r, s)
        return weights


class RankOneMixture(RankOne):
    """Σ_rows log mean_k p(y | x, w_k) replaces the mean of the components' log-likelihoods.

    The KL is still the mean of the components', and every step runs all of them.
    """

    objective = "mixture"

    def log_likelihood(self, latents: dict[str, Tensor], batch: Any) -> Tensor:
        x, y = batch
        one_hots = torch.eye(self.components, dtype=self.bnn.dtype, device=self.bnn.device)
        # Copies, since a net may write to x.
        outputs = [self._outputs(latents, map_inputs(Tensor.clone, x), one) for one in one_hots]
        each = [self.bnn.pointwise(f, y, latents).reshape(len(y), -1).sum(1) for f in outputs]
        return _log_mean(each, self.bnn.unpack(y, outputs[0].shape)[1]).sum()

    def choices(self, chains: int) -> list[tuple[Tensor, ...]]:
        return [()] * self.components

    def pyro_guide(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        locs = self.latents.views(parts["loc"])
        scales = self.spreads.views(parts["log_scale"].exp())

        def law(site: Site) -> Any:
            if site.name in scales:
                return dist.Normal(locs[site.name], scales[site.name]).to_event(2)
            return dist.Delta(locs[site.name], event_dim=len(site.shape))

        return self._one_component(self._sample_latents(law))

    def _model(self, x: Any, y: Any = None, *, num_data: int | None = None) -> Tensor:
        latents = self._sample_latents(lambda site: site.distribution())
        weights = self._one_component(latents)
        if y is None:
            return self.bnn.observe(weights, x, None, num_data=num_data)
        observe, each = poutine.trace(self.bnn.observe), []
        with poutine.block():
            outputs = self.bnn.observe(weights, x, None, num_data=num_data)
            for component in range(self.components):
                trace = observe.get_trace(
                    self._weights(latents, component), x, y, num_data=num_data
                )
                seen: Any = trace.nodes["obs"]
                each.append(seen["fn"].log_prob(seen["value"]))
        shape = outputs.shape[each[0].ndim - 1 :]
        _, counts = self.bnn.unpack(self.bnn.targets(y, shape), shape)
        with pyro.plate("rows", each[0].shape[-1], dim=-1):
            pyro.factor("obs", seen["scale"] * _log_mean(each, counts))
        return outputs

    def _sample_latents(self, law: Callable[[Site], Any]) -> dict[str, Tensor]:
        points = {site.name: pyro.sample(site.name, law(site)) for site in self.points}
        with poutine.scale(scale=1 / self.components):
            return points | {s.name: pyro.sample(s.name, law(s)) for s in self.gaussians}

    def _one_component(self, latents: dict[str, Tensor]) -> dict[str, Tensor]:
        """The weights of a random component, which differs between a plate's particles."""
        particles = latents[self.gaussians[0].name].shape[:-2]
        component = self._sample_component().reshape(particles)
        one_hot = torch.nn.functional.one_hot(component, self.components)
        factors = {
            site.name: (latents[site.name] * one_hot.unsqueeze(-1)).sum(-2)
            for site in self.gaussians
        }
        return self._multiplied_out(latents | factors)


def _log_mean(log_probs: list[Tensor], weights: Tensor | None) -> Tensor:
    """Of each row. A row of weight 2 counts as two rows, each with its own component."""
    each = torch.stack(log_probs)
    if weights is None:
        return each.logsumexp(0) - math.log(len(each))
    count = weights.reshape(len(weights), -1).amax(1)
    return count * ((each / count.where(count > 0, 1)).logsumexp(0) - math.log(len(each)))


OBJECTIVES = {family.objective: family for family in (RankOne, RankOneMixture)}
