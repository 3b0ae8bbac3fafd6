"""The picture of a variational fit's progress."""

import numpy as np
from matplotlib.axes import Axes

from bnnkit.plots.convergence import Diagnosed, chain_legend
from bnnkit.plots.style import axes, colour
from bnnkit.variational.posterior import VariationalFit


def elbo(fit: VariationalFit | Diagnosed, *, ax: Axes | None = None) -> Axes:
    """The ELBO of each restart over the run, from the result of `bk.svi` or from its report.

    The first climb may run off the bottom. A finished fit ends each cycle at the same height.

    Examples:
        >>> bk.plots.elbo(bk.svi(guide, (x, y), chains=4))
    """
    diagnostics = getattr(fit, "diagnostics", fit)
    trace = fit.trace if isinstance(fit, VariationalFit) else getattr(diagnostics, "elbo", None)
    if trace is None:
        raise TypeError(
            f"This plot takes the result of bk.svi or its report, and this {type(fit).__name__} "
            "has no ELBO."
        )
    steps, values = trace.steps.numpy(), trace.elbo.numpy()
    ax = axes(ax)
    marker = "." if len(steps) <= 50 else None
    for chain, series in enumerate(values):
        ax.plot(steps, series, color=colour(chain), lw=0.8, marker=marker, ms=4, label=str(chain))
    low, high = values[:, len(steps) // 10 :].min(), values.max()
    if high > low:
        ax.set_ylim(np.array([low, high]) + (high - low) * np.array([-0.3, 0.05]))
    ax.set(xlabel="step", ylabel="ELBO (nats)")
    chain_legend(ax, len(values))
    return ax
