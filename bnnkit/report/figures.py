"""Which plots a report shows, drawn as SVG."""

import base64
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

from bnnkit.diagnostics.mixing import GLOBALS
from bnnkit.diagnostics.verdict import Diagnostics
from bnnkit.plots.classification import reliability
from bnnkit.plots.convergence import cycle_profile, elbo, ess, ranks, rhat, temperatures, traces
from bnnkit.plots.regression import coverage, predicted_vs_observed, residuals
from bnnkit.posterior.prediction import Prediction

_WIDTH = 4.6  # inches; two figures fill a line of the page
# matplotlib's defaults, whatever style the user has set. The salt makes the files repeatable.
_STYLE: list[Any] = [
    "default",
    {"font.size": 9.5, "svg.hashsalt": "bnnkit", "axes.formatter.useoffset": False},
]


class Scored(NamedTuple):
    prediction: Prediction
    y: Any
    metrics: dict[str, float]
    errors: dict[str, float]


class Picture(NamedTuple):
    description: str
    uri: str


class _Plan(NamedTuple):
    section: str  # where the template puts it
    description: str
    plot: Callable[..., object]  # takes ax=
    height: float


def draw_figures(diagnostics: Diagnostics, scored: Scored | None) -> dict[str, list[Picture]]:
    """The pictures of each section of the page."""
    sections: dict[str, list[Picture]] = {}
    for plan in _plans(diagnostics, scored):
        picture = draw_picture(plan.description, plan.plot, plan.height)
        sections.setdefault(plan.section, []).append(picture)
    return sections


def draw_picture(
    description: str, plot: Callable[..., object], height: float, *, as_text: bool = False
) -> Picture:
    """`plot` takes ax=. With `as_text` the browser sets the labels, which may be in any script."""
    svg = io.BytesIO()
    with matplotlib.style.context([*_STYLE, {"svg.fonttype": "none" if as_text else "path"}]):
        # Not through pyplot, which would keep the figure and show it in a notebook.
        figure = Figure(figsize=(_WIDTH, height), layout="constrained")
        plot(ax=figure.subplots())
        figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None})
    uri = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    return Picture(description, uri)


def _plans(diagnostics: Diagnostics, scored: Scored | None) -> Iterator[_Plan]:
    if diagnostics.elbo is not None:
        yield _Plan("elbo", "The ELBO of each restart", partial(elbo, diagnostics), 2.6)
    if (mixing := diagnostics.mixing) is not None:
        if mixing.has("r_hat"):
            yield _Plan("mixing", "Histogram of R-hat", partial(rhat, diagnostics), 2.4)
        if mixing.has("ess_bulk"):
            yield _Plan("mixing", "Histogram of ESS", partial(ess, diagnostics), 2.4)
        probes = mixing.summary["r_hat"].drop(list(GLOBALS), errors="ignore")
        measured_globals = [name for name in GLOBALS if name in mixing.traces]
        for name in (
            [*measured_globals, *probes.fillna(0).nlargest(1).index] if mixing.draws > 1 else []
        ):
            yield _Plan(
                "chains", f"Trace of {name}", partial(traces, diagnostics, quantity=name), 2
            )
            if mixing.chains > 1:
                plot = partial(ranks, diagnostics, quantity=name)
                yield _Plan("chains", f"Rank plot of {name}", plot, 2)
    if (measured := diagnostics.temperatures) is not None:
        for kind in measured.kinds:
            plot = partial(temperatures, diagnostics, kind=kind)
            height = min(0.8 + 0.25 * len(measured.table.loc[kind]), 3.8)
            yield _Plan("temperatures", f"The {kind} temperature of each tensor", plot, height)
    if diagnostics.dynamics is not None and diagnostics.dynamics.settling is not None:
        plot = partial(cycle_profile, diagnostics)
        yield _Plan("cycle", "The log-likelihood along a cycle", plot, 2.6)
    if scored is not None:
        if scored.prediction.task == "classification":
            plot = partial(reliability, scored.prediction, scored.y)
            yield _Plan("prediction", "Reliability diagram", plot, 3.8)
        else:
            plot = partial(predicted_vs_observed, scored.prediction, scored.y)
            yield _Plan("prediction", "Predicted against observed values", plot, 3.8)
            plot = partial(residuals, scored.prediction, scored.y)
            yield _Plan("residuals", "Residuals against predicted values", plot, 3)
            plot = partial(coverage, scored.prediction, scored.y)
            yield _Plan("residuals", "Coverage at each level", plot, 3)
