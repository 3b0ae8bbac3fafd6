"""The three variational guides: a family with values for its parameters, as Pyro trains it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import pyro
import torch
from torch import Tensor, nn

from bnnkit import priors
from bnnkit.checks import check_choice, check_count
from bnnkit.errors import warn
from bnnkit.guides.factored import factorable
from bnnkit.guides.family import Family
from bnnkit.guides.rank_one import OBJECTIVES, Objective
from bnnkit.memory import require_memory
from bnnkit.model.bnn import BNN, check_bnn
from bnnkit.torch_internals import convert_tensors, version_of

_RANK = 10
_FACTOR_PRIORS = (priors.Gaussian, priors.Laplace, priors.StudentT)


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
        self._versions_when_copied: list[object] | None = None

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

    def _versions(self) -> list[object]:
        return [version_of(parameter) for parameter in self.parameters()]

    def _flat(self) -> Tensor:
        self._follow_model()
        return self._family.layout.flatten({n: p.detach() for n, p in self.named_parameters()})

    def _follow_model(self) -> None:
        device, dtype = self.bnn.device, self.bnn.dtype
        if any((p.device, p.dtype) != (device, dtype) for p in self.parameters()):
            convert_tensors(self, lambda tensor: tensor.to(device, dtype), as_plain=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Behind .to() and .double(): the model moves, and the guide follows it.
        convert_tensors(self.bnn, fn)
        self._follow_model()
        return self


@torch.inference_mode(False)
def mean_field(bnn: BNN) -> Guide:
    """An independent Gaussian for each weight, starting narrow around the lifted net's weights.

    Examples:
        >>> fit = bk.svi(bk.guides.mean_field(bnn), (x, y), seed=0)
    """
    check_bnn(bnn)
    return _at_the_net(Family(bnn))


@torch.inference_mode(False)
def low_rank(bnn: BNN, *, rank: int | None = None) -> Guide:
    """One Gaussian over all weights, whose covariance is a diagonal plus a matrix of low rank.

    Args:
        rank: None is 10, or the number of weights if that is less. Memory grows as weights × rank.

    Examples:
        >>> fit = bk.svi(bk.guides.low_rank(bnn, rank=20), (x, y), seed=0)
    """
    check_bnn(bnn)
    size = sum(site.size for site in bnn.sites.values())
    if rank is not None and check_count("rank", rank) > size:
        raise ValueError(
            f"rank={rank} is more than the model's {size:,} random weights. "
            f"rank={size} already allows every covariance."
        )
    return _at_the_net(Family(bnn, _RANK if rank is None else int(rank)))


@torch.inference_mode(False)
def rank1(
    bnn: BNN,
    *,
    components: int = 4,
    prior: priors.Prior = priors.Gaussian(),
    objective: Objective = "average",
) -> Guide:
    """A mixture of nets that share point-estimated weights W, and differ by Gaussian factors.

    In component k, a dense or conv layer has the weights W ∘ r_k s_k'. All other tensors stay
    point estimates, and `print(guide)` lists them. The model's priors act on the point estimates.

    Args:
        prior: Of the factors, centred at 1: Gaussian (the default), Laplace or StudentT. Its std
            defaults to 0.3.
        objective: "average" makes every component fit the data, and runs one of them a step.
            "mixture" asks that only of their mixture, row by row, and runs all of them a step.

    Examples:
        >>> cauchy = bk.priors.StudentT(df=1, scale=0.1)
        >>> fit = bk.svi(bk.guides.rank1(bnn, prior=cauchy), (x, y), seed=0)
    """
    check_bnn(bnn)
    bnn = bnn.with_fixed_scales("A rank-1 guide")
    components = check_count("components", components)
    check_choice("objective", objective, OBJECTIVES)
    if type(prior) not in _FACTOR_PRIORS:
        raise TypeError(
            f"The factors' prior must be priors.Gaussian, Laplace or StudentT, got {prior!r}."
        )
    if prior.center == "net":
        raise ValueError('The factors are centred at 1, so their prior takes no center="net".')
    return _at_the_net(OBJECTIVES[objective](bnn, components, prior, factorable(bnn)))


def _at_the_net(family: Family) -> Guide:
    bnn, size = family.bnn, family.layout.size
    what = f"A {family.name} guide of {size:,} parameters"
    fix = "Lower rank or components, or make fewer weights random."
    require_memory(3 * size * bnn.dtype.itemsize, bnn.device, what, fix)
    # Its own generator: building a guide is repeatable, and leaves the caller's state alone.
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    start = family.start(bnn.net_weights(), lambda *n: normal(n).to(bnn.device, bnn.dtype))
    return Guide(family, start)
