"""Pictures of the evidence behind a verdict. Each takes the report that `diagnose` returns."""

from typing import Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy import stats

from bnnkit.checks import check_choice, listed
from bnnkit.diagnostics.mixing import MIN_DRAWS_FOR_ARVIZ, Mixing
from bnnkit.diagnostics.temperature import OVERALL
from bnnkit.diagnostics.verdict import LOW_ESS, Diagnostics
from bnnkit.plots.style import BLUE, GREY, LIGHT_GREY, ORANGE, PALETTE, RED, axes, colour, literal

_MOST_TENSORS = 12


class HasDiagnostics(Protocol):
    @property
    def diagnostics(self) -> Diagnostics: ...


Diagnosed = Diagnostics | HasDiagnostics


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
        legend_above(ax)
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
    legend_above(ax)
    return ax


def traces(report: Diagnosed, *, quantity: str | None = None, ax: Axes | None = None) -> Axes:
    """One quantity along each chain. Mixed chains overlap and show no trend.

    `quantity` is a row of `report.summary`, by default the one with the largest R-hat.

    Examples:
        >>> bk.plots.traces(report, quantity="log_likelihood")
    """
    name, values = _trace(_mixing(report), quantity)
    ax = axes(ax)
    marker = "." if values.shape[1] <= 50 else None
    for chain, series in enumerate(values):
        ax.plot(series, color=colour(chain), linewidth=1, marker=marker, ms=4, label=str(chain))
    ax.set(xlabel="draw", ylabel=literal(name))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    chain_legend(ax, len(values))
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
    measured = diagnostics_of(report).temperatures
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


def diagnostics_of(report: Diagnosed) -> Diagnostics:
    found = getattr(report, "diagnostics", report)
    if not isinstance(found, Diagnostics):
        raise TypeError(
            f"This plot takes the report that bk.diagnose returns, got {type(report).__name__}."
        )
    return found


def _mixing(report: Diagnosed) -> Mixing:
    diagnostics = diagnostics_of(report)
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


def legend_above(ax: Axes, columns: int = 3) -> None:
    """In a row above the Axes, where it can hide no data."""
    ax.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=columns,
        frameon=False,
        fontsize="small",
        borderaxespad=0,
        handlelength=1.4,
        handletextpad=0.4,
        columnspacing=1,
    )


def chain_legend(ax: Axes, chains: int) -> None:
    if 1 < chains <= len(PALETTE):
        ax.lines[-chains].set_label("chain 0")
        legend_above(ax, columns=chains)


def _shortened(name: str, most: int = 28) -> str:
    return name if len(name) <= most else "…" + name[1 - most :]
