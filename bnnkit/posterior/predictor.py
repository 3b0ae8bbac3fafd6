"""A posterior as a plain module, to differentiate, serve and export."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn

from bnnkit.data.inputs import Inputs, as_inputs, map_inputs, named_inputs
from bnnkit.likelihoods.base import Likelihood
from bnnkit.memory import require_memory
from bnnkit.metrics.probabilities import entropy_of
from bnnkit.model.bnn import BNN
from bnnkit.posterior.batched_nets import Tensors
from bnnkit.posterior.over_draws import Draw


class Predictor(nn.Module):
    """What `posterior.predictor()` returns. Each draw is one fixed function of x.

    It holds its draws as buffers, and changes nothing when it runs. Unlike `predict`, it does not
    check x: a row with a NaN gives NaN. It computes in its own dtype, so call `.double()` before
    `gradcheck`.

    A draw of Laplace is the linearised net, and a draw of MC dropout is the net under one mask for
    all rows. These have the same distribution as those of `predict`, but other values.

    Attributes:
        draws: How many it holds.
        names: Of the classes, or of the columns of y, if the training data had any.

    Examples:
        >>> predictor = posterior.predictor(draws=20, seed=0)
        >>> predictor(x_test).shape  # [draws, rows, classes]
        >>> probs, entropy = predictor.moments(x_test)
    """

    draws: int
    like: Tensor  # has the dtype and the device

    def __init__(
        self, bnn: BNN, net: nn.Module, likelihood: Likelihood, sites: Mapping[str, Tensor]
    ) -> None:
        """`net` gives outputs [draws, rows, ...]. The likelihood's `sites` are [draws, columns]."""
        super().__init__()
        self.net, self.likelihood, self.sites = net, likelihood, Tensors(sites)
        self.draws = cast(int, net.count)
        self.names, self._columns = bnn.schema.names, bnn.schema.columns
        self.register_buffer("like", torch.zeros(1, dtype=bnn.dtype, device=bnn.device), False)
        example = bnn.schema.example
        given = [] if example is None else named_inputs(bnn.conversion(example)(example)).values()
        self._takes_only_floats = bool(given) and all(t.is_floating_point() for t in given)
        self.eval()

    def forward(self, x: Any) -> Tensor:
        """[draws, rows, ...]: class probabilities, or means in the units of y."""
        if self.likelihood.task == "classification":
            return self.log_probs(x).exp()
        return self._laws(x)[0]

    @cached_property
    def moments(self) -> nn.Module:
        """x to (mean, sd with the noise), or (probabilities, entropy). It exports too."""
        return _Moments(self)

    def with_noise(self, x: Any) -> tuple[Tensor, Tensor]:
        """For real values: each draw's means and noise sds, as [draws, rows, ...]."""
        mean, noise = self._laws(x)
        return mean, noise.expand_as(mean)

    def log_probs(self, x: Any) -> Tensor:
        """For classes: each draw's log-probabilities, as [draws, rows, ..., classes]."""
        outputs = self._outputs(x, "classification")
        return self.likelihood.log_probs(outputs.flatten(0, 1)).unflatten(0, outputs.shape[:2])

    def __repr__(self) -> str:
        return f"Predictor(draws={self.draws}, likelihood={self.likelihood})"

    def _laws(self, x: Any) -> tuple[Tensor, Tensor]:
        """The means, and sds that broadcast to them."""
        outputs, likelihood = self._outputs(x, "regression"), self.likelihood
        shape = (self.draws, *likelihood.target_shape(outputs.shape[1:]))
        column = (self.draws, *[1] * (len(shape) - 2), -1)
        sites = [site.view(column) for site in self.sites.forward().values()]
        if likelihood.moments_broadcast:
            return likelihood.moments(outputs, *sites)
        sites = [site.expand(shape).flatten(0, 1) for site in sites]
        mean, noise = likelihood.moments(outputs.flatten(0, 1), *sites)
        leading = outputs.shape[:2]
        return mean.unflatten(0, leading), noise.expand_as(mean).unflatten(0, leading)

    def _outputs(self, x: Any, task: str) -> Tensor:
        if self.likelihood.task != task:
            raise TypeError(f"That is for {task}, and the likelihood is {self.likelihood}.")
        inputs: Inputs = x if isinstance(x, Tensor) else self._tensors(x)
        return self.net(map_inputs(self._converted, inputs))

    def _tensors(self, x: Any) -> Inputs:
        is_plain = isinstance(x, Mapping) and all(isinstance(t, Tensor) for t in x.values())
        return dict(x) if is_plain else as_inputs(x, self._columns)

    def _converted(self, tensor: Tensor) -> Tensor:
        is_feature = self._takes_only_floats or tensor.is_floating_point()
        return tensor.to(self.like) if is_feature else tensor.to(self.like.device)


class _Moments(nn.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = predictor
        self.training = False

    def forward(self, x: Any) -> tuple[Tensor, Tensor]:
        predictor = self.predictor
        if predictor.likelihood.task == "classification":
            probs = predictor(x).mean(0)
            # The floor keeps the gradient finite where a probability rounds to zero.
            return probs, entropy_of(probs.clamp(min=torch.finfo(probs.dtype).tiny).log())
        means, noise = predictor.with_noise(x)
        mean = means.mean(0)
        return mean, ((means - mean).square() + noise.square()).mean(0).sqrt()


def held(bnn: BNN, count: int, draws: Iterable[Draw]) -> Draw:
    """The draws as one, with a leading dimension and without latent scales."""
    sites = bnn.net_sites | bnn.likelihood_sites
    check_room(bnn, count, sum(site.size for site in sites.values()))
    weights = {name: site.loc.new_empty(count, *site.shape) for name, site in sites.items()}
    statistics: dict[str, Tensor] = {}
    for place, draw in enumerate(draws):
        for name, values in weights.items():
            values[place] = bnn.network.pinned(name, draw.weights[name])
        for name, value in (draw.statistics or {}).items():
            if name not in statistics:
                statistics[name] = value.new_empty(count, *value.shape)
            statistics[name][place] = value
    return Draw(weights, statistics)


def check_room(bnn: BNN, count: int, size: int) -> None:
    """For two copies, since the draws are laid out anew."""
    what = f"{count:,} draws of {size:,} weights"
    require_memory(2 * count * size * bnn.dtype.itemsize, bnn.device, what, "Pass fewer draws=.")
