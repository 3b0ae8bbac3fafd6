"""The Bayesian network: one table of sites, read by Pyro and by our own engines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from bnnkit.checks import check_count, listed
from bnnkit.data.inputs import Inputs, as_inputs, count_rows, map_inputs, slice_rows
from bnnkit.data.magnitudes import Magnitudes
from bnnkit.data.weights import packed, times
from bnnkit.errors import warn
from bnnkit.likelihoods.base import Likelihood
from bnnkit.likelihoods.observed import observed
from bnnkit.model.conversion import Conversion, find_conversion
from bnnkit.model.examination import examine
from bnnkit.model.network import Behaviour, Mode, Network, Weights
from bnnkit.model.scales import log_prior, scale_sites
from bnnkit.model.site import Site
from bnnkit.runtime import seeded


@dataclass(frozen=True)
class Schema:
    """What the training data taught the model about its own form."""

    columns: tuple[str, ...] | None = None  # of x
    names: tuple[Any, ...] | None = None  # of the classes, or of the columns of y
    example: Inputs | None = None  # made-up rows in the form of x, which tell nets apart
    magnitudes: Magnitudes | None = None  # of x


class BNN(PyroModule):
    """A net with a prior on its weights and a likelihood on its outputs. `lift` builds one.

    Calling it runs the Pyro model. `log_joint` is the same density as a plain tensor function.

    Attributes:
        sites: The random tensors, under their names in `net.named_parameters()`. Inferred noise
            is one more, "log_noise", and so is each latent scale, such as `"<name>.log_gain"`.

    Examples:
        >>> print(bnn)  # each tensor and its prior
        >>> bnn.log_joint(bnn.net_weights(), x, y)
    """

    def __init__(
        self, network: Network, sites: dict[str, Site], likelihood: Likelihood, schema: Schema
    ) -> None:
        super().__init__()
        self.network = network  # not a submodule, so that nothing reaches Pyro's parameter store
        self.sites = sites
        self.likelihood = likelihood
        self.schema = schema

    @property
    def net(self) -> nn.Module:
        """The private copy of the net, with the weights that it had when it was lifted."""
        return self.network.module

    @property
    def device(self) -> torch.device:
        return next(iter(self.sites.values())).loc.device

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.sites.values())).loc.dtype

    @property
    def net_sites(self) -> dict[str, Site]:
        """The sites that are tensors of the net: all but inferred noise and scales."""
        others = {*self.likelihood.sites(), *scale_sites(self.sites)}
        return {name: site for name, site in self.sites.items() if name not in others}

    @property
    def likelihood_sites(self) -> dict[str, Site]:
        """The likelihood's own sites, such as inferred noise. Each is the log of a scale."""
        return {name: self.sites[name] for name in self.likelihood.sites()}

    @property
    def fixed(self) -> list[str]:
        """The names of the parameters that are not random."""
        return [name for name, _ in self.net.named_parameters() if name not in self.sites]

    def forward(self, x: Any, y: Any = None, *, num_data: int | None = None) -> Tensor:
        """Sample each site, then "obs", and return the net's outputs.

        For a minibatch, `num_data` is the number of rows in the whole training set.
        """
        if y is None and self.network.has_statistics:
            warn(
                "In Pyro, random BatchNorm layers use the statistics of the rows given, not those "
                "of the training data. To predict new rows, use posterior.predict(x)."
            )
        weights: dict[str, Tensor] = {}
        for name, site in (scale_sites(self.sites) | self.sites).items():
            prior = site.distribution(site.log_scale(weights), site.root(weights))
            weights[name] = pyro.sample(name, prior)
        return self.observe(weights, x, y, num_data=num_data)

    def observe(self, weights: Weights, x: Any, y: Any, *, num_data: int | None) -> Tensor:
        """The "obs" half of the Pyro model. Weights may have the leading dimensions of plates."""
        inputs = self._inputs(x)
        particles, draws = self._particles(weights)
        each = [self._outputs(draw, inputs) for draw in draws]
        own = map(self.likelihood_values, draws)
        laws = [self.likelihood.parameters(f, *sites) for f, sites in zip(each, own, strict=True)]
        law = self.likelihood.distribution(*map(torch.cat, zip(*laws, strict=True)))
        shape = each[0].shape
        targets, counts = (None, None) if y is None else self.unpack(self.targets(y, shape), shape)
        rows = count_rows(inputs)
        with pyro.plate("rows", rows, dim=-1), pyro.poutine.scale(scale=_scale(num_data, rows)):
            pyro.sample("obs", observed(law, particles, counts), obs=targets)
        return torch.stack(each).reshape(*particles, *shape)

    def log_prior(self, weights: Weights) -> Tensor:
        """log p(w). Leading dimensions, such as [chains, draws], are kept."""
        self.check_names(weights)
        return log_prior(self.sites, weights)

    def log_joint(self, weights: Weights, x: Any, y: Any, *, num_data: int | None = None) -> Tensor:
        """log p(w) + (num_data / rows) Σ log p(y | x, w), for one draw of the weights."""
        prior = self.log_prior(weights)
        outputs = self._outputs(weights, self._inputs(x))
        terms = self.pointwise(outputs, self.targets(y, outputs.shape), weights)
        return prior + _scale(num_data, len(outputs)) * terms.sum()

    def log_likelihood(
        self, weights: Weights, x: Inputs, y: Tensor, mode: Mode = "sample"
    ) -> Tensor:
        """Σ log p(y | x, w) over a batch that is checked and converted already."""
        return self.pointwise(self.network(weights, x, mode), y, weights).sum()

    def pointwise(self, outputs: Tensor, y: Tensor, weights: Weights) -> Tensor:
        """log p(y | outputs) times the weight of each target, for a `y` from `targets`."""
        y, counts = self.unpack(y, outputs.shape)
        if counts is not None:
            outputs = self.likelihood.without_empty_rows(outputs, counts)
        return times(counts, self.likelihood.log_prob(outputs, y, *self.likelihood_values(weights)))

    def unpack(self, y: Tensor, output_shape: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """A result of `targets` as the values and their weights, or None if it has none."""
        has_weights = y.ndim > len(self.likelihood.target_shape(output_shape))
        return (y[..., 0], y[..., 1]) if has_weights else (y, None)

    def likelihood_values(self, weights: Weights) -> list[Tensor]:
        """The likelihood's own sites in one draw, in the order that its methods take them."""
        return [weights[name] for name in self.likelihood.sites()]

    def columns(self, output_shape: Sequence[int]) -> int:
        """How many entries each of the likelihood's own sites needs for such outputs."""
        shape = self.likelihood.target_shape(output_shape)
        return shape[1] if len(shape) == 2 else 1

    def targets(self, y: Any, output_shape: Sequence[int], weighted: bool = False) -> Tensor:
        """The user's `y`, checked, and packed with its weights if it has any or `weighted`."""
        targets, counts = self.likelihood.weighted_targets(y, output_shape, self.schema.names)
        if counts is not None or weighted:
            targets = packed(
                targets, torch.ones(targets.shape).double() if counts is None else counts
            )
        return targets.to(self.device, self.dtype if targets.is_floating_point() else torch.int64)

    def conversion(self, x: Inputs) -> Conversion:
        """How inputs like `x` reach the net. Refuses those that it cannot run on."""
        network, weights = self.network, self.net_weights()
        if "eval" not in network.behaviours:  # It may write to them.
            weights = {name: weight.clone() for name, weight in weights.items()}
        dtypes = list(dict.fromkeys([self.dtype, *network.float_dtypes]))
        with seeded(0, self.device, wait=self.may_draw()):
            convert = find_conversion(lambda x: network(weights, x), x, self.device, dtypes)
        self.behaviour(convert(slice_rows(x, 0, 3)))
        return convert

    def behaviour(self, x: Inputs, mode: Mode = "eval") -> Behaviour:
        """What a forward pass does beside computing outputs, judged once, on converted rows."""
        return examine(self.network, self.net_weights(), x, mode)

    def may_draw(self, mode: Mode = "eval") -> bool:
        """False if a forward pass is known to leave the global random generators alone."""
        behaviour = self.network.behaviours.get(mode)
        return behaviour is None or behaviour.is_random

    def net_weights(self) -> dict[str, Tensor]:
        """The lifted net's own values at the sites. Noise and scales are at their centres."""
        own = dict(self.net.named_parameters())
        return {
            name: own.get(name, site.loc).detach().expand(site.shape)
            for name, site in self.sites.items()
        }

    def check_names(self, weights: Weights) -> None:
        if weights.keys() != self.sites.keys():
            missing = [name for name in self.sites if name not in weights]
            extra = [name for name in weights if name not in self.sites]
            raise ValueError(
                f"The weights do not match the sites. Missing: {listed(missing) or 'none'}. "
                f"Unknown: {listed(extra) or 'none'}. Give one tensor for each name in bnn.sites."
            )

    def adapted(self, *, schema: Schema | None = None, noise_columns: int | None = None) -> "BNN":
        """A model that shares this one's net, with what data has shown. This one is unchanged."""
        sites = dict(self.sites)
        for name, site in self.likelihood_sites.items():
            if site.loc.numel() not in (1, noise_columns or site.size):
                raise ValueError(
                    f"The median of the prior of {name} has {site.loc.numel()} columns, but the "
                    f"targets have {noise_columns}. Give one number, or one per column."
                )
            sites[name] = replace(site, shape=torch.Size([noise_columns or site.size]))
        return BNN(self.network, sites, self.likelihood, schema or self.schema)

    def with_fixed_scales(self, method: str) -> "BNN":
        """The model for a method that seeks a mode, at which each latent scale would collapse."""
        scales = scale_sites(self.sites)
        if not scales:
            return self
        lost = [site for site in self.sites.values() if site.prior.warns_if_fixed]
        if any(site.lengthscale for site in lost):
            gains = ", with every gain at 1" if any(site.scales for site in lost) else ""
            warn(
                f"{method} cannot infer a lengthscale, so it uses lengthscale=1{gains}. Lift with "
                "a fixed one, or use bk.sgmcmc or a mean-field or low-rank guide."
            )
        elif any(site.scales for site in lost):
            warn(
                f"{method} cannot infer the scales of a hierarchical prior, so it uses the base "
                "prior. Lift with that, or use bk.sgmcmc or a mean-field or low-rank guide."
            )
        kept = {name: s.without_scales() for name, s in self.sites.items() if name not in scales}
        return BNN(self.network, kept, self.likelihood, self.schema)

    def __repr__(self) -> str:
        rows = [("site", "shape", "std", "prior")]
        rows += [
            (name, str(tuple(site.shape)), f"{site.std:.3g}", repr(site.prior))
            for name, site in self.sites.items()
        ]
        rows += [(n, str(tuple(self.net.get_parameter(n).shape)), "", "fixed") for n in self.fixed]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        size = sum(site.size for site in self.sites.values())
        title = f"BNN of {type(self.net).__name__}: {size:,} random weights, {self.likelihood}"
        return "\n  ".join([title, *lines])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Behind .to() and .double(). It copies, because earlier results share the old net.
        self.network = self.network.converted(fn)
        self.sites = {name: site.converted(fn) for name, site in self.sites.items()}
        return self

    def _inputs(self, x: Any) -> Inputs:
        if isinstance(x, Tensor) and x.is_floating_point() and len(self.network.float_dtypes) == 1:
            return x.to(self.device, self.dtype)
        inputs = as_inputs(x, self.schema.columns)
        return self.conversion(inputs)(inputs)

    def _outputs(self, weights: Weights, x: Inputs) -> Tensor:
        outputs = self.network(weights, map_inputs(Tensor.clone, x), "sample")
        for name, site in self.likelihood_sites.items():
            if site.size not in (1, self.columns(outputs.shape)):
                raise ValueError(
                    f"The inferred {name} has {site.size} columns, but the net returns shape "
                    f"{tuple(outputs.shape)}. Without data, lift goes by the Linear layer that "
                    "is declared last. Pass standardize=y_train to the likelihood."
                )
        return outputs

    def _particles(self, weights: Weights) -> tuple[tuple[int, ...], list[Weights]]:
        """The shape of Pyro's particles, left of the plate of rows, and the draw of each."""
        shapes = {name: site.shape for name, site in self.sites.items()}
        leading = torch.broadcast_shapes(
            *(w.shape[: w.ndim - len(shapes[name])] for name, w in weights.items())
        )
        flat = {
            name: w.expand(leading + shapes[name]).reshape(-1, *shapes[name])
            for name, w in weights.items()
        }
        draws: list[Weights] = [{n: w[i] for n, w in flat.items()} for i in range(leading.numel())]
        return leading[:-1] if leading[-1:] == (1,) else leading, draws


def check_bnn(bnn: object) -> None:
    if not isinstance(bnn, BNN):
        raise TypeError(
            f"Expected a lifted model, got {type(bnn).__name__}. Pass bk.lift(net, ...)."
        )


def _scale(num_data: int | None, rows: int) -> float:
    return 1.0 if num_data is None else check_count("num_data", num_data, minimum=rows) / rows
