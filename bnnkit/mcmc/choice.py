"""The `sampler` option: which dynamics a call gets."""

from collections.abc import Mapping
from typing import Any

from bnnkit.checks import check_choice, listed
from bnnkit.mcmc.samplers.base import Sampler
from bnnkit.mcmc.samplers.isokinetic import FEWEST_WEIGHTS, Isokinetic
from bnnkit.mcmc.samplers.langevin import Langevin
from bnnkit.mcmc.start import has_hidden_layer
from bnnkit.model.bnn import BNN
from bnnkit.run.context import Run
from bnnkit.schedules import Schedule

Choice = str | type[Sampler]

_SAMPLERS: dict[str, type[Sampler]] = {"langevin": Langevin, "isokinetic": Isokinetic}


def narrowed(sampler: Choice, bnn: BNN, options: Mapping[str, Any]) -> Choice:
    """What the call alone decides. "auto" remains if the isokinetic sampler may suit the data."""
    if isinstance(sampler, type) and issubclass(sampler, Sampler):
        return sampler
    check_choice("sampler", sampler, ("auto", *_SAMPLERS))
    given = _only_for_langevin(options)
    if sampler == "isokinetic" and given:
        raise ValueError(
            f'sampler="isokinetic" tunes its own step on exact gradients, so it cannot take '
            f'{listed(given)}. Leave that out, or pass sampler="langevin".'
        )
    is_open = not given and options["momentum"] is None and has_hidden_layer(bnn)
    return "langevin" if sampler == "auto" and not is_open else sampler


def chosen(sampler: Choice, run: Run, until: str | None, stored: str | None) -> type[Sampler]:
    """`sampler` is what `narrowed` gave, and `stored` is that of the checkpoint.

    Isokinetic steps reach a verdict sooner, but a plain call with fixed scales keeps its sampler.
    """
    if not isinstance(sampler, str):
        return sampler
    obstacle = _obstacle(run)
    if sampler == "auto":
        is_wanted = has_fine_scales(run.bnn) or (stored == "isokinetic" if stored else until)
        return Isokinetic if is_wanted and not obstacle else Langevin
    if sampler == "isokinetic" and obstacle:
        raise ValueError(f'sampler="isokinetic" needs {obstacle}, or pass sampler="langevin".')
    return _SAMPLERS[sampler]


def _only_for_langevin(options: Mapping[str, Any]) -> list[str]:
    schedule: Schedule | None = options["schedule"]
    is_given = {name: options[name] is not None for name in ("lr", "mass", "refresh", "augment")}
    is_given |= {"metropolis": options["metropolis"], "explore": getattr(schedule, "explore", 0)}
    is_given |= {"precision": options["precision"] != "fp32"}
    return [name for name, value in is_given.items() if value]


def has_fine_scales(bnn: BNN) -> bool:
    """Scales per input or per weight, which a mass per tensor cannot follow."""
    return any(scale.size > 1 for site in bnn.sites.values() for scale in site.scales)


def _obstacle(run: Run) -> str | None:
    if run.batches.per_epoch > 1:
        return (
            f"all {run.num_rows:,} rows in each step, got batches of {run.batches.batch_size:,}. "
            "Leave batch_size out"
        )
    if run.layout.size < FEWEST_WEIGHTS:
        return f"at least {FEWEST_WEIGHTS} weights, got {run.layout.size}. Use a larger model"
    if run.chain_states is not None or run.bnn.network.template.generators:
        return "a net that gives the same outputs twice, and this one changes as it runs. Fix that"
    return None
