"""The `init` option: where chains, members or restarts begin."""

from typing import Literal

from torch import Tensor

from bnnkit.checks import listed
from bnnkit.engine.run import Run
from bnnkit.posterior.base import Posterior

Init = Literal["fresh", "net"] | Posterior


def starting_points(run: Run, init: Init, count: int) -> Tensor:
    """A new [count, weights] buffer."""
    if not isinstance(init, Posterior):
        if init not in ("fresh", "net"):
            raise ValueError(f'init must be "fresh", "net" or a Posterior, got {init!r}.')
        if init == "fresh":
            return run.fresh_weights(count)
        return run.layout.flatten(run.bnn.net_weights()).repeat(count, 1)
    shapes = {name: site.shape for name, site in init.bnn.sites.items()}
    if different := [
        name for name, shape in run.layout.shapes.items() if shapes.get(name) != shape
    ]:
        raise ValueError(
            f"init is a posterior of another model: it has no match for {listed(different)}. "
            'Pass one over the same weights, or "fresh".'
        )
    return run.layout.flatten(init.starts(count)).to(run.bnn.device, run.bnn.dtype)


def describe_init(init: Init) -> str:
    return f"draws by {init.method}" if isinstance(init, Posterior) else init
