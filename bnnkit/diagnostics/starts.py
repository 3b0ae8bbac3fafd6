"""Whether chains that began at one point have left it.

R-hat on outputs relies on dispersed starts. A weight that barely moves keeps the value that all
chains began with, and they agree on it however wrong it is.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from bnnkit.diagnostics.mixing import MIN_DRAWS
from bnnkit.diagnostics.verdict import Cause, Finding, Status
from bnnkit.posterior.samples import Samples

_TOGETHER = 0.1  # the sd over all draws, as a share of that of fresh starts
_UNMIXED = 1.6  # split R-hat. A random walk gives about 2.3, and 20 independent draws under 1.4.
_LEAST_SHARE = 0.005  # of a tensor
_MOST_WEIGHTS = 5000  # of a tensor, evenly spread


def check_starts(samples: Samples) -> Iterator[Finding]:
    """Fails where the chains are still close together in a weight, and have not mixed in it."""
    per_cycle = samples.draws_per_cycle
    if "init" not in samples.settings or samples.chains < 2:
        return
    if samples.draws < MIN_DRAWS * per_cycle:
        return
    for name, site in samples.bnn.net_sites.items():
        places = torch.arange(site.size).view(site.shape)
        if site.padding_row is not None:
            places = places[torch.arange(len(places)) != site.padding_row]
        places = places.flatten()[:: max(1, site.size // _MOST_WEIGHTS)]
        draws = samples.weights[name].reshape(samples.chains, samples.draws, -1)
        values = draws[:, per_cycle - 1 :: per_cycle, places].cpu().double()
        scale = torch.full((), min(site.std, site.start_std))
        if samples.settings["init"] == "fresh":
            # Equivalent modes differ by about a weight's size, however small the inputs make that.
            scale = values.mean((0, 1)).abs().minimum(scale)
        is_stuck = (values.std((0, 1)) < _TOGETHER * scale) & ~(_split_rhat(values) < _UNMIXED)
        if (count := int(is_stuck.sum())) >= max(1, _LEAST_SHARE * len(places)):
            yield Finding(
                Status.FAILED,
                f"The chains have not left their shared start: {count:,} of {len(places):,} "
                f"weights of {name!r} have barely moved, so their agreement shows nothing.",
                ("scale each input to about 1", "run longer cycles"),
                Cause.SHARED_START,
            )
            return


def _split_rhat(values: Tensor) -> Tensor:
    """Without ranks, so that thousands of weights take no time. NaN for one that never moves."""
    length = values.shape[1] // 2
    halves = torch.cat([values[:, :length], values[:, -length:]])
    return (1 - 1 / length + halves.mean(1).var(0) / halves.var(1).mean(0)).sqrt()
