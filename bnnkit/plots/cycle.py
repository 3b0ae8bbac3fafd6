"""The picture of the test that the chains settle within a cycle."""

import numpy as np
from matplotlib.axes import Axes

from bnnkit.diagnostics.settling import TOLERANCE
from bnnkit.plots.convergence import Diagnosed, diagnostics_of, legend_above
from bnnkit.plots.style import BLUE, GREY, LIGHT_GREY, RED, axes


def cycle_profile(report: Diagnosed, *, ax: Axes | None = None) -> Axes:
    """The log-likelihood along a cycle, against that of its draw, averaged over cycles and chains.

    Settled chains stay in the band, or sag in proportion to lr, like the dashed line.

    Examples:
        >>> bk.plots.cycle_profile(bk.diagnose(samples, (x_test, y_test)))
    """
    dynamics = diagnostics_of(report).dynamics
    if dynamics is None or (settling := dynamics.settling) is None:
        raise ValueError(
            "This report has no cycle profile. It needs a run of bk.sgmcmc with a Cyclical "
            "schedule, at least 3 epochs per cycle, and 2 kept cycles."
        )
    position, lr, gap, error = settling.table[["position", "lr", "gap", "error"]].to_numpy().T
    ax = axes(ax)
    ax.axhspan(-TOLERANCE, TOLERANCE, color=LIGHT_GREY)
    late = position > settling.late_from
    if settling.late < 0:
        following = np.append(lr, 0) * settling.late / lr[late].mean()
        ax.plot([*position, 1], following, color=GREY, ls="--", lw=1, label="in proportion to lr")
    tone = BLUE if settling.fault is None else RED
    ax.errorbar(position, gap, yerr=error, color=tone, marker="o", ms=4, label="measured")
    ax.plot(1, 0, color="black", marker="D", ms=5, ls="", clip_on=False, label="draw")
    ax.set(xlabel="share of the cycle", ylabel="log-likelihood − draw's (sd)", xlim=(0, 1))
    legend_above(ax)
    return ax
