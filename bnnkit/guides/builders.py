"""The three variational guides."""

from functools import partial

import torch

from bnnkit import priors
from bnnkit.checks import check_choice, check_count
from bnnkit.guides.factored import factorable
from bnnkit.guides.family import Family
from bnnkit.guides.guide import Guide
from bnnkit.guides.rank_one import OBJECTIVES, Objective
from bnnkit.memory import require_memory
from bnnkit.model.bnn import BNN, check_bnn

_RANK = 10
_FACTOR_PRIOR = priors.Gaussian()
_FACTOR_PRIORS = (priors.Gaussian, priors.Laplace, priors.StudentT)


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
    prior: priors.Prior = _FACTOR_PRIOR,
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
