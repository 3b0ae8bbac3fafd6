"""The `init` option: where chains, members or restarts begin."""

from dataclasses import replace
from typing import Literal

from torch import Tensor

from bnnkit.checks import listed
from bnnkit.memory import require_memory
from bnnkit.model.bnn import BNN, check_bnn
from bnnkit.model.scales import scale_sites
from bnnkit.posterior.base import Posterior
from bnnkit.run.context import Run

Init = Literal["fresh", "net"] | Posterior

_WORKING_COPIES = 4  # of the weights, which every method needs at least


def with_names_of(bnn: BNN, earlier: object) -> BNN:
    """The model, set to read columns and labels in the order that an earlier fit's weights expect.

    Anything but a posterior changes nothing. Call it before `start_run`.
    """
    check_bnn(bnn)
    if not isinstance(earlier, Posterior):
        return bnn
    own, theirs = bnn.schema, earlier.bnn.schema
    names = theirs.names if type(earlier.bnn.likelihood) is type(bnn.likelihood) else None
    return bnn.adapted(
        schema=replace(own, columns=theirs.columns or own.columns, names=names or own.names)
    )


def starting_points(run: Run, init: Init, count: int) -> Tensor:
    """A new [count, weights] buffer."""
    require_memory(
        _WORKING_COPIES * count * run.layout.size * run.bnn.dtype.itemsize,
        run.bnn.device,
        f"Moving {count:,} sets of {run.layout.size:,} weights",
        "Use fewer chains or members, or make fewer weights random.",
    )
    if not isinstance(init, Posterior):
        if init not in ("fresh", "net"):
            raise ValueError(f'init must be "fresh", "net" or a Posterior, got {init!r}.')
        if init == "fresh":
            return run.fresh_weights(count)
        return run.layout.flatten(run.bnn.net_weights()).repeat(count, 1)
    # A fit with fixed scales, such as a trained net, starts the inferred ones at 1.
    scales = scale_sites(run.bnn.sites)
    shapes = {name: site.shape for name, site in (scales | init.bnn.sites).items()}
    if different := [
        name for name, shape in run.layout.shapes.items() if shapes.get(name) != shape
    ]:
        raise ValueError(
            f"init is a posterior of another model: it has no match for {listed(different)}. "
            'Pass one over the same weights, or "fresh".'
        )
    _check_same_names(run.bnn, init)
    starts = {name: w.to(run.bnn.device, run.bnn.dtype) for name, w in init.starts(count).items()}
    return run.layout.flatten(
        {name: site.loc.expand(count, *site.shape) for name, site in scales.items()} | starts
    )


def describe_init(init: Init) -> str:
    return f"draws by {init.method}" if isinstance(init, Posterior) else init


def _check_same_names(bnn: BNN, init: Posterior) -> None:
    own, expected = bnn.schema, with_names_of(bnn, init).schema
    for now, then in [(own.columns, expected.columns), (own.names, expected.names)]:
        if now and then and now != then:
            raise ValueError(
                f"init was fitted to {listed(then)}, but this data has {listed(now)}. "
                "Give the same columns and labels, in the same order."
            )
