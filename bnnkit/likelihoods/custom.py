"""A likelihood from any torch distribution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from bnnkit.errors import warn
from bnnkit.likelihoods import laws
from bnnkit.likelihoods.base import BuiltIn, Likelihood
from bnnkit.metrics.mixture import GaussianMixture, Mixture


@dataclass(frozen=True, repr=False)
class Custom(BuiltIn):
    """Any law: `function(outputs)` gives the torch distribution of y, with the rows first.

    All that is inferred comes through the net's outputs. Intervals are exact if the distribution
    has a `cdf`, and sampled otherwise. A file holds no code, so `bk.load` needs the lifted model.

    Attributes:
        missing: "skip" leaves out targets that are NaN.

    Examples:
        >>> def gamma(outputs):
        ...     return torch.distributions.Gamma(outputs[:, 0].exp(), outputs[:, 1].exp())
        >>> bnn = bk.lift(nn.Linear(4, 2), likelihood=bk.likelihoods.Custom(gamma))
    """

    function: Callable[[Tensor], Distribution]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function):
            raise TypeError(
                "Custom takes a function from the net's outputs to a torch distribution, got "
                f"{self.function!r}."
            )

    def distribution(self, outputs: Tensor) -> Distribution:
        law = self.function(outputs)
        if not isinstance(law, Distribution):
            raise TypeError(
                f"Custom's function must return a torch distribution, got {type(law).__name__}."
            )
        return law

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.law(outputs.to(y.dtype)).log_prob(y)

    def without_empty_rows(self, outputs: Tensor, weights: Tensor) -> Tensor:
        return Likelihood.without_empty_rows(self, outputs, weights)

    def check_outputs(self, outputs: Tensor) -> None:
        self._seen["like"] = outputs.detach().new_ones(())
        try:
            laws.validate(law := self.distribution(outputs))
        except (ValueError, RuntimeError, IndexError) as error:
            raise ValueError(
                f"Custom's function fails on the net's outputs, of shape {tuple(outputs.shape)}: "
                f"{str(error).splitlines()[0]} It must take any real values, so pass a scale "
                "through softplus or exp. It also gets any batch of rows, so what is known per "
                "row, such as an exposure, must come through the net."
            ) from error
        shape = (*law.batch_shape, *law.event_shape)
        if law.batch_shape[:1] != outputs.shape[:1] or shape != self.target_shape(outputs.shape):
            raise ValueError(
                f"For outputs of shape {tuple(outputs.shape)}, Custom's function gives a law of "
                f"shape {shape} with the batch shape {tuple(law.batch_shape)}. Both must have the "
                "rows first, and nowhere else. Check that its arguments have the same shape."
            )
        with torch.enable_grad():
            is_trainable = laws.needs_gradient(self.law(outputs.detach()))
        if is_trainable:
            warn(
                "Custom's function uses a tensor that requires a gradient, but only the net's "
                "weights are inferred, so it keeps its value. Make it an output of the net, or a "
                "site of a subclass of Likelihood. If it is meant to be fixed, detach it."
            )

    def target_shape(self, output_shape: Sequence[int]) -> tuple[int, ...]:
        if (row := tuple(output_shape[1:])) not in self._seen:
            law = self._example_law((2, *row), 1.0)
            self._seen[row] = (*law.batch_shape, *law.event_shape)[1:]
        return (output_shape[0], *self._seen[row])

    def predictive(self, outputs: Tensor) -> Mixture:
        mixture = self._mixture(
            outputs, [], outputs.dtype
        )  # The function may hold float32 matrices.
        is_normal = type(law := self.law(outputs[0])).cdf is Normal.cdf and not law.event_shape
        return GaussianMixture(mixture.draws, mixture.noise) if is_normal else mixture

    def options(self) -> None:
        return None

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return super().__repr__().replace(repr(self.function), name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_seen"}

    @cached_property
    def _seen(self) -> dict[Any, Any]:
        """The targets' shape for each shape of a row's outputs, and a tensor "like" those."""
        return {}

    def _example_law(self, output_shape: Sequence[int], value: float) -> Distribution:
        return self.law(self._seen.get("like", torch.ones(())).new_full(output_shape, value))
