"""The result of `laplace`: a posterior and a Pyro guide."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from bnnkit.checks import check_count, listed
from bnnkit.data.inputs import (
    Inputs,
    as_inputs,
    check_inputs_finite,
    count_rows,
    in_pieces,
    slice_rows,
)
from bnnkit.files import nest, unnest
from bnnkit.laplace import links
from bnnkit.laplace.blocks import Block, shifts_of, spread_of
from bnnkit.laplace.linearisation import CentredNet, Linearisation, Plan
from bnnkit.laplace.linearised_net import LinearisedNet
from bnnkit.laplace.planning import MOST_OUTPUTS
from bnnkit.layout import Layout
from bnnkit.memory import require_memory
from bnnkit.model.bnn import BNN
from bnnkit.posterior.base import Draw, Posterior
from bnnkit.posterior.prediction import Prediction
from bnnkit.posterior.predictor import Predictor, check_room

Steps = Callable[[], Iterable[list[Tensor]]]  # groups of whitened draws, by block

_MOST_HELD = 2**24  # numbers in a group of draws
_NUMBERS = ("precision_factor", "logit_scale", "log_evidence")
_STRUCTURES = {"diag": "diagonal", "kron": "Kronecker-factored", "full": "full"}
_TUNINGS = {
    "marglik": "tuned by marginal likelihood",
    "validation": "tuned on validation data",
    None: "not tuned",
}


class Laplace(Posterior):
    """A Gaussian around trained weights, as `bk.guides.laplace` returns it.

    `predict` linearises the net. For real values, each of its `draws` is one function over all
    the rows. Those of classes hold for each row alone. `sample`, `to_module` and the Pyro guide
    give weights, which often fit badly when they are run through the net itself, unless only the
    last layer is random.

    Attributes:
        log_evidence: The Laplace estimate of log p(y | x), under the tuned prior and noise.
        precision_factor: What tuning multiplied the precision of the model's prior by.
        logit_scale: What `predict` multiplies a classifier's logits by. Below 1 only by `adjust`.
    """

    kind = "laplace"
    single_fit = (
        "A Laplace approximation is one Gaussian around one set of trained weights, so there are "
        "no chains to compare. Judge it by its scores on held-out data."
    )

    def __init__(
        self,
        linear: Linearisation,
        blocks: Sequence[Block],
        settings: Mapping[str, Any],
        precision_factor: float,
        logit_scale: float,
        log_evidence: float,
    ) -> None:
        super().__init__(linear.net.bnn, "Laplace", settings)
        self.precision_factor = precision_factor
        self.logit_scale = logit_scale
        self.log_evidence = log_evidence
        self.default_draws = links.default_draws(linear.plan.width)
        self._linear = linear
        self._blocks = list(blocks)
        self._centre = linear.net.centre
        self._layout = Layout({name: self.bnn.sites[name].shape for name in linear.plan.sites})

    @property
    def model(self) -> BNN:
        """The Pyro model that this is a guide for."""
        return self.bnn

    @property
    def prior_precision(self) -> dict[str, float]:
        """1 / std² of the prior after tuning, for each site of the subset."""
        sites = self.bnn.sites
        return {name: self.precision_factor / sites[name].std ** 2 for name in self._layout.shapes}

    @property
    def mean(self) -> dict[str, Tensor]:
        """The centre at every site, with any inferred noise."""
        return {name: value.clone() for name, value in self._centre.weights.items()}

    def __call__(
        self, x: Any = None, y: Any = None, *, num_data: int | None = None
    ) -> dict[str, Tensor]:
        """The Pyro guide. Sites outside the subset are point masses.

        Examples:
            >>> pyro.infer.Predictive(guide.model, guide=guide, num_samples=100)(x_test)
        """
        scales = self._scales()
        latent = pyro.sample(
            "_laplace_latent",
            dist.Normal(torch.zeros_like(scales), scales).to_event(1),
            infer={"is_auxiliary": True},
        )
        values = {}
        for name, value in self._weights_at(latent).items():
            whitening = self._linear.whitening.get(name)
            log_density = -whitening.log_determinant if whitening else 0.0
            law = dist.Delta(value, log_density, event_dim=len(self.bnn.sites[name].shape))
            values[name] = pyro.sample(name, law)
        return values

    @torch.no_grad()
    def output_moments(self, x: Any) -> tuple[Tensor, Tensor]:
        """The mean [N, ..., C] and covariance [N, ..., C, C] of the linearised net's outputs.

        They are logits for a classifier, and z-scores with `standardize=`. Neither the noise
        nor `logit_scale` is included. The classes come last whatever `class_dim` is, and so
        do the channels of a convolution with more than 1,024 outputs a row.

        Examples:
            >>> logits, covariance = posterior.output_moments(x_test)
        """
        inputs = as_inputs(x, self.bnn.schema.columns)
        check_inputs_finite(inputs)
        means: list[Tensor] = []
        covariances = []
        for outputs, spread in self._pieces(inputs, self._along_last(inputs)):
            width = spread.variances.shape[1]
            if not means:
                require_memory(
                    2 * count_rows(inputs) * outputs[0].numel() * width * outputs.element_size(),
                    torch.device("cpu"),
                    f"{width:,} by {width:,} covariances for {count_rows(inputs):,} rows",
                    "Pass fewer rows, or use predict.",
                )
            last = outputs.movedim(spread.dim, -1)
            means.append(last.reshape(len(last), *last.shape[1:-1], width).cpu())
            covariances.append(spread.covariance().view(*means[-1].shape, width).cpu())
        return torch.cat(means), torch.cat(covariances)

    def describe(self) -> list[str]:
        plan, centre = self._linear.plan, self._centre.weights
        facts = [
            f"{_STRUCTURES[plan.structure]} curvature over {self._layout.size:,} weights: "
            f"{listed(plan.sites, 12)}"
        ]
        diagonal = [name for name in plan.sites if name not in plan.factored]
        if plan.structure == "kron" and diagonal:
            facts.append(f"diagonal, as they have no Kronecker factors: {listed(diagonal, 1000)}")
        if points := [name for name in self.bnn.net_sites if name not in plan.sites]:
            facts.append(f"point estimates: {listed(points, 12)}")
        tuning = _TUNINGS[self.settings["tune"]] + (
            " and adjusted" if self.settings["adjust"] else ""
        )
        facts.append(f"prior precision {self.precision_factor:.3g} times the model's, {tuning}")
        if self.logit_scale != 1:
            facts.append(f"logits scaled by {self.logit_scale:.3g}, for the expected overfitting")
        for name in self.bnn.likelihood_sites:
            sds = ", ".join(f"{sd:.3g}" for sd in centre[name].exp().tolist()[:12])
            facts.append(f"estimated {name.removeprefix('log_')} {sds}")
        return [*facts, f"log evidence {self.log_evidence:,.2f}"]

    @classmethod
    def restore(cls, bnn: BNN, tensors: dict[str, Tensor], header: dict[str, Any]) -> Self:
        weights, state = unnest("centre", tensors), header["state"]
        centre = Draw({name: weights[name] for name in bnn.sites}, unnest("statistics", tensors))
        linear = Linearisation(CentredNet(bnn, centre), Plan(**state["plan"]))
        blocks = [Block(**unnest(f"blocks/{place}", tensors)) for place in range(state["blocks"])]
        return cls(linear, blocks, header["settings"], *(state[name] for name in _NUMBERS))

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = nest("centre", self._centre.weights)
        tensors |= nest("statistics", self._centre.statistics or {})
        for place, block in enumerate(self._blocks):
            parts = {name: part for name, part in block._asdict().items() if part is not None}
            tensors |= nest(f"blocks/{place}", parts)
        state = {"plan": vars(self._linear.plan), "blocks": len(self._blocks)}
        return tensors, state | {name: getattr(self, name) for name in _NUMBERS}

    def _predict(self, x: Inputs, count: int, generator: torch.Generator, index: Any) -> Prediction:
        bnn, normals, steps, rows = self.bnn, None, None, count_rows(x)
        if bnn.likelihood.task != "classification":
            seed = torch.randint(2**31, (), generator=generator, device=generator.device)
            steps = self._steps(count, int(seed))
        if self.settings["link"] == "mc" or steps is not None:
            check_count("draws * rows", count * rows)
            normals = links.shared_normals(count, self._linear.plan.width, generator, bnn.dtype)
        model = BNN(bnn.network, bnn.sites, bnn.likelihood.on_logits(), bnn.schema)
        sites = [value.cpu() for value in bnn.likelihood_values(self._centre.weights)]
        pieces = self._pieces(x, steps=steps, draws=0 if normals is None else count)
        return links.predict(model, pieces, rows, normals, self.logit_scale, sites, index)

    def _predictor(self, count: int, generator: torch.Generator) -> Predictor:
        """The linearised net. For real values, its draws are those of `predict`."""
        bnn, whitening = self.bnn, self._linear.whitening
        check_room(bnn, count, self._layout.size)
        seed = torch.randint(2**31, (), generator=generator, device=generator.device)
        steps = torch.cat([torch.cat(group, -1) for group in self._steps(count, int(seed))()])
        deviations = {
            name: whitening[name].to_weights(z).contiguous()
            for name, z in self._layout.views(steps).items()
        }
        for name, values in deviations.items():
            if (row := bnn.sites[name].padding_row) is not None:
                values[:, row] = 0
        net = LinearisedNet(
            bnn, self._centre, deviations, self.logit_scale, is_linear=self._linear.plan.is_head
        )
        sites = {name: self._centre.weights[name].repeat(count, 1) for name in bnn.likelihood_sites}
        return Predictor(bnn, net, bnn.likelihood.on_logits(), sites)

    def _draws(self, count: int, generator: torch.Generator) -> Iterator[Draw]:
        scales = self._scales()
        for _ in range(count):
            latent = scales * torch.empty_like(scales).normal_(generator=generator)
            yield Draw(self._weights_at(latent), self._centre.statistics)

    def _pieces(
        self,
        x: Inputs,
        linear: Linearisation | None = None,
        steps: Steps | None = None,
        draws: int = 0,
    ) -> links.Pieces:
        convert, linear = self.bnn.conversion(x), linear or self._linear
        batches = ((convert(piece), None) for _, piece in in_pieces(x))
        for local, _ in linear.pieces(batches, draws=draws):
            spread = spread_of(local, self._blocks, linear.plan)(self.precision_factor)
            if steps is not None:
                shifts = torch.cat([shifts_of(local, group) for group in steps()])
                spread = spread._replace(joint=shifts.view(len(shifts), -1, linear.plan.width))
            yield local.outputs, spread

    def _steps(self, count: int, seed: int) -> Steps:
        """The same `count` draws on each call. If they are large, they are made anew in groups."""
        scales = self._scales()
        most = 2 * max(1, _MOST_HELD // (2 * len(scales)))

        def groups() -> Iterator[list[Tensor]]:
            generator = torch.Generator(self.bnn.device).manual_seed(seed)
            for start in range(0, count, most):
                size = min(most, count - start)
                normals = links.shared_normals(size, len(scales), generator, scales.dtype)
                yield self._whitened(scales * normals)

        made = cache(lambda: list(groups()))  # at first use, once the result is known to fit
        return groups if count > most else made

    def _along_last(self, x: Inputs) -> Linearisation | None:
        """For covariances along the last dimension, where the channels need not take its place."""
        net, plan = self._linear.net, self._linear.plan
        if plan.dim == -1 or self.bnn.likelihood.coupled_dim is not None:
            return None
        outputs = net(self.bnn.conversion(x)(slice_rows(x, 0, 1)))
        along = replace(plan, is_head=False, dim=-1, width=outputs.shape[-1])
        return Linearisation(net, along) if outputs.numel() <= MOST_OUTPUTS else None

    def _scales(self) -> Tensor:
        """The posterior sd along each eigenvector."""
        variances = [block.variances(self.precision_factor).flatten() for block in self._blocks]
        return torch.cat(variances).sqrt().to(self.bnn.dtype)

    def _whitened(self, latent: Tensor) -> list[Tensor]:
        parts = latent.split([block.eigenvalues.numel() for block in self._blocks], dim=-1)
        return [b.from_eigenbasis(part) for b, part in zip(self._blocks, parts, strict=True)]

    def _weights_at(self, latent: Tensor) -> dict[str, Tensor]:
        weights = dict(self._centre.weights)
        for name, z in self._layout.views(torch.cat(self._whitened(latent), dim=-1)).items():
            weights[name] = weights[name] + self._linear.whitening[name].to_weights(z)
        return weights
