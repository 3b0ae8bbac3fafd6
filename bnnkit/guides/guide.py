"""A family with values for its parameters, in the form that Pyro trains."""

from collections.abc import Callable
from typing import Any, Self

import pyro
import torch
from torch import Tensor, nn

from bnnkit.errors import warn
from bnnkit.guides.family import Family
from bnnkit.memory import require_memory
from bnnkit.model.bnn import BNN


class Guide(nn.Module):
    """What `mean_field`, `low_rank` and `rank1` return: a Pyro guide that owns its parameters.

    Pyro's `SVI` trains it in place. `bk.svi` starts from it and leaves it as it is.

    Examples:
        >>> svi = pyro.infer.SVI(guide.model, guide, optimiser, pyro.infer.Trace_ELBO())
        >>> svi.step(x_batch, y_batch, num_data=len(x))
    """

    def __init__(self, family: Family, parameters: Tensor) -> None:
        super().__init__()
        self._family = family
        for name, value in family.layout.views(parameters).items():
            self.register_parameter(name, nn.Parameter(value.clone()))
        self._versions_when_copied: list[int] | None = None

    @property
    def bnn(self) -> BNN:
        return self._family.bnn

    @property
    def model(self) -> Callable[..., Tensor]:
        """The Pyro model to pair this guide with. That of `rank1` has the factors as more sites."""
        return self._family.pyro_model

    @property
    def mean(self) -> dict[str, Tensor]:
        """The mean of every weight, as {site name: tensor}."""
        return self._family.moments(self._flat())[0]

    @property
    def std(self) -> dict[str, Tensor]:
        """The standard deviation of every weight, as {site name: tensor}."""
        return {name: v.sqrt() for name, v in self._family.moments(self._flat())[1].items()}

    def covariance(self) -> Tensor:
        """The dense covariance of all weights, flattened in the order of `bnn.sites`.

        Examples:
            >>> fit.guide().covariance()
        """
        if self._family.points:
            raise TypeError("A rank-1 guide is not Gaussian in the weights. See its mean and std.")
        parts, size = self._family.layout.views(self._flat()), self._family.size
        scale = parts["log_scale"].exp()
        what = f"The covariance of {size:,} weights"
        require_memory(2 * size**2 * scale.itemsize, scale.device, what, "Use std.")
        factor = parts.get("cov_factor", scale.new_zeros(1, size)) * scale
        return torch.diag(scale.square()).addmm_(factor.T, factor)

    def forward(self, x: Any = None, y: Any = None, *, num_data: int | None = None) -> Any:
        """Sample every site of `model`, and return the net's weights."""
        if not torch.is_grad_enabled() and self._versions() == self._versions_when_copied:
            warn(
                "bk.svi fitted a copy of this guide and left this one at its start. "
                "Predict with the result, or with its guide()."
            )
        self._follow_model()
        # Pyro's store keeps a tensor alive, so no other can take its id while it is in there.
        parts = {n: pyro.param(f"{n}@{id(p):x}", p) for n, p in self.named_parameters()}
        return self._family.pyro_guide(parts)

    def __repr__(self) -> str:
        family, size = self._family, sum(site.size for site in self.bnn.sites.values())
        title = f"{family.name} guide of {type(self.bnn.net).__name__}"
        counts = f"{family.layout.size:,} parameters for {size:,} weights"
        return "\n  ".join([f"{title}: {counts}", *family.describe()])

    def _hand_over(self) -> tuple[Family, Tensor]:
        """The family and a copy of the parameters, for a fit that will not write back."""
        parameters = self._flat()
        self._versions_when_copied = self._versions()
        return self._family, parameters

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self.parameters()]

    def _flat(self) -> Tensor:
        self._follow_model()
        return self._family.layout.flatten({n: p.detach() for n, p in self.named_parameters()})

    def _follow_model(self) -> None:
        device, dtype = self.bnn.device, self.bnn.dtype
        if any((p.device, p.dtype) != (device, dtype) for p in self.parameters()):
            super()._apply(lambda tensor: tensor.to(device, dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Behind .to() and .double(): the model moves, and the guide follows it.
        self.bnn._apply(fn)
        self._follow_model()
        return self
