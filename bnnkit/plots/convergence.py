"""Pictures of the evidence behind a verdict. Each takes the report that `diagnose` returns."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy import stats

from bnnkit.checks import check_choice, listed
from bnnkit.diagnostics.dynamics import TOLERANCE
from bnnkit.diagnostics.mixing import MIN_DRAWS_FOR_ARVIZ, Mixing
from bnnkit.diagnostics.temperature import OVERALL
from bnnkit.diagnostics.verdict import LOW_ESS, Diagnostics
from bnnkit.plots.style import (
    BLUE,
    GREY,
    LIGHT_GREY,
    ORANGE,
    PALETTE,
    RED,
    axes,
    colour,
    legend,
    literal,
)
from bnnkit.variational.posterior import VariationalFit

Diagnosed = Any  # a Report, which is of a higher layer, or its Diagnostics

_MOST_TENSORS = 12


def rhat(report: Diagnosed, *, ax: Axes | None = None) -> Axes:
    """A histogram of R-hat over all quantities, with the limits of the verdict.

    Examples:
        >>> bk.plots.rhat(bk.diagnose(samples, (x_test, y_test)))
    """
    mixing = _mixing(report)
    values = _column(mixing, "r_hat", "R-hat needs at least 2 chains, with")
    ax = axes(ax)
    finite = values[np.isfinite(values)]
    span = (finite.min(initial=0.99), finite.max(initial=mixing.limits.worst))
    ax.hist(finite, bins=40, range=span, color=BLUE)
    if mixing.obstacle is None:
        ax.axvline(mixing.limits.typical, color=ORANGE, linestyle="--", label="limit for 95%")
        ax.axvline(mixing.limits.worst, color=RED, label="limit for all")
        _legend_above(ax)
    infinite = len(values) - len(finite)
    ax.set_xlabel(r"$\hat{R}$" + (f" (infinite for {infinite:,} more)" if infinite else ""))
    _count_axis(ax)
    return ax


def ess(report: Diagnosed, *, ax: Axes | None = None) -> Axes:
    """Histograms of the bulk and tail effective sample sizes over all quantities.

    Examples:
        >>> bk.plots.ess(report)
    """
    mixing = _mixing(report)
    bulk, tail = (_column(mixing, name, "ESS needs") for name in ("ess_bulk", "ess_tail"))
    ax = axes(ax)
    span = (0, 1.05 * np.nanmax([*bulk, *tail, LOW_ESS]))
    ax.hist(bulk, bins=40, range=span, color=BLUE, label="bulk")
    ax.hist(tail, bins=40, range=span, color=ORANGE, histtype="step", linewidth=1.5, label="tail")
    ax.axvline(mixing.chains * mixing.draws, color=GREY, linestyle="--", label="number of draws")
    ax.set_xlabel("effective sample size")
    _count_axis(ax)
    _legend_above(ax)
    return ax


def traces(report: Diagnosed, *, quantity: str | None = None, ax: Axes | None = None) -> Axes:
    """One quantity along each chain. Mixed chains overlap and show no trend.

    `quantity` is a row of `report.summary`, by default the one with the largest R-hat.

    Examples:
        >>> bk.plots.traces(report, quantity="log_likelihood")
    """
    name, values = _trace(_mixing(report), quantity)
    ax = axes(ax)
    _draw_chains(ax, np.arange(values.shape[1]), values, 1)
    ax.set(xlabel="draw", ylabel=literal(name))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return ax


def ranks(report: Diagnosed, *, quantity: str | None = None, ax: Axes | None = None) -> Axes:
    """For each chain, a histogram of its draws' ranks among all draws. Mixed chains are flat.

    `quantity` is a row of `report.summary`, by default the one with the largest R-hat.

    Examples:
        >>> bk.plots.ranks(report, quantity="potential")
    """
    name, values = _trace(_mixing(report), quantity)
    ax = axes(ax)
    chains, draws = values.shape
    # At least five draws to a bar, or chance alone makes the bars ragged.
    edges = np.linspace(0, values.size, min(max(draws // 5, 2), 20) + 1)
    pooled = stats.rankdata(values).reshape(values.shape) - 0.5
    counts = np.array([np.histogram(chain, edges)[0] for chain in pooled])
    height = 0.85 / counts.max()
    for chain, count in enumerate(counts):
        ax.bar(
            edges[:-1],
            height * count,
            width=np.diff(edges),
            bottom=chain,
            align="edge",
            color=colour(chain),
            edgecolor="white",
        )
    flat = np.arange(chains) + height * counts.mean()
    ax.hlines(flat, 0, values.size, color="black", linestyle="--", linewidth=0.8)
    ax.set(xlabel=f"rank of {literal(name)}", ylabel="chain", xlim=(0, values.size))
    ax.set_yticks(range(0, chains, 1 + chains // 12))
    ax.grid(visible=False)
    return ax


def temperatures(
    report: Diagnosed, *, kind: str = "configurational", ax: Axes | None = None
) -> Axes:
    """The "kinetic" or "configurational" temperature, over all weights and per tensor.

    A reading fails, and is a red cross, if its error bar misses the band of tolerance.
    Of more than 12 tensors, those closest to failing are shown.

    Examples:
        >>> bk.plots.temperatures(report, kind="kinetic")
    """
    measured = _diagnostics_of(report).temperatures
    if measured is None:
        raise ValueError("This report has no temperatures. Only bk.sgmcmc records them.")
    check_choice("kind", kind, measured.kinds)
    ax = axes(ax)
    table = measured.table.loc[kind]
    excess = ((table["ratio"] - 1).abs() - table["tolerance"] - table["error"]).drop(OVERALL)
    shown = table[table.index.isin([OVERALL, *excess.nlargest(_MOST_TENSORS).index])]
    rows = np.arange(len(shown))
    tolerance = shown["tolerance"].to_numpy()
    ax.barh(rows, 2 * tolerance, left=1 - tolerance, height=1, color=LIGHT_GREY)
    ax.axvline(1, color=GREY, linewidth=0.8)
    for row, reading in enumerate(shown.itertuples()):
        ax.errorbar(
            reading.ratio,
            row,
            xerr=reading.error if np.isfinite(reading.error) else None,
            color=BLUE if reading.ok else RED,
            marker="o" if reading.ok else "X",
            markersize=5 if reading.ok else 7,
        )
    ax.set_yticks(rows, [literal(_shortened(name)) for name in shown.index])
    ax.get_yticklabels()[0].set_fontweight("bold")
    # A small tensor's long bar may run off the edge, or it would squeeze all the others.
    left, right = np.clip(ax.get_xlim(), shown["ratio"].min() - 1, shown["ratio"].max() + 1)
    ax.set(xlim=(min(left, 0.5), max(right, 1.5)), ylim=(len(shown) - 0.5, -0.5))
    part = f"\n({len(shown) - 1} of {len(excess)} tensors)" if len(shown) < len(table) else ""
    ax.set_xlabel(f"{kind} temperature / T{part}")
    ax.grid(visible=False, axis="y")
    return ax


def cycle_profile(report: Diagnosed, *, ax: Axes | None = None) -> Axes:
    """The log-likelihood along a cycle, against that of its draw, averaged over cycles and chains.

    Chains in equilibrium stay in the band, or dip in proportion to lr, like the dashed line.

    Examples:
        >>> bk.plots.cycle_profile(bk.diagnose(samples, (x_test, y_test)))
    """
    dynamics = _diagnostics_of(report).dynamics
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
    _legend_above(ax)
    return ax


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
    _draw_chains(ax, steps, values, 0.8)
    low, high = values[:, len(steps) // 10 :].min(), values.max()
    if high > low:
        ax.set_ylim(np.array([low, high]) + (high - low) * np.array([-0.3, 0.05]))
    ax.set(xlabel="step", ylabel="ELBO (nats)")
    return ax


def _diagnostics_of(report: Diagnosed) -> Diagnostics:
    found = getattr(report, "diagnostics", report)
    if not isinstance(found, Diagnostics):
        raise TypeError(
            f"This plot takes the report that bk.diagnose returns, got {type(report).__name__}."
        )
    return found


def _mixing(report: Diagnosed) -> Mixing:
    diagnostics = _diagnostics_of(report)
    if diagnostics.mixing is None:
        raise ValueError(f"This report has no chains to plot. {diagnostics.reasons[0]}")
    return diagnostics.mixing


def _column(mixing: Mixing, name: str, needs: str) -> np.ndarray:
    if not mixing.has(name):
        raise ValueError(
            f"{needs} at least {MIN_DRAWS_FOR_ARVIZ} draws per chain, and draws that differ. "
            f"This report has {mixing.chains} × {mixing.draws} (chains × draws)."
        )
    return mixing.summary[name].to_numpy()


def _trace(mixing: Mixing, quantity: str | None) -> tuple[str, np.ndarray]:
    if quantity is None:
        quantity = mixing.worst if mixing.has("r_hat") else next(iter(mixing.traces))
    if quantity not in mixing.traces:
        raise ValueError(
            f"There is no quantity {quantity!r}. Give a row of report.summary: "
            f"{listed(mixing.traces)}."
        )
    return quantity, mixing.traces[quantity]


def _count_axis(ax: Axes) -> None:
    ax.set_ylabel("quantities")
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def _legend_above(ax: Axes, columns: int = 3) -> None:
    """In a row above the Axes, where it can hide no data."""
    tight = {"borderaxespad": 0, "handlelength": 1.4, "handletextpad": 0.4, "columnspacing": 1}
    legend(ax, "lower right", bbox_to_anchor=(1, 1), ncols=columns, **tight)


def _draw_chains(ax: Axes, x: np.ndarray, values: np.ndarray, width: float) -> None:
    marker = "." if len(x) <= 50 else None
    for chain, series in enumerate(values):
        label = str(chain) if chain else "chain 0"
        ax.plot(x, series, color=colour(chain), lw=width, marker=marker, ms=4, label=label)
    if 1 < len(values) <= len(PALETTE):
        _legend_above(ax, columns=len(values))


def _shortened(name: str, most: int = 28) -> str:
    return name if len(name) <= most else "…" + name[1 - most :]
