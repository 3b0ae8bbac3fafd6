"""The result of a sweep: its table, its curves and its page."""

import math
import textwrap
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from bnnkit.checks import check_choice
from bnnkit.files import PathLike, write_atomically
from bnnkit.lab.comparisons import Comparison, Comparisons, tabulate_comparisons
from bnnkit.lab.drawing import METRIC_NAMES, default_axis, draw_curves, draw_differences, height_for
from bnnkit.lab.findings import (
    Finding,
    about_convergence,
    about_cooling,
    about_intervals,
    about_priors,
)
from bnnkit.lab.job import Outcome
from bnnkit.lab.tables import Design, label_text, summarise, tabulate_scales, to_csv
from bnnkit.report.figures import Picture, draw_picture
from bnnkit.report.page import fill, framed

_NOT_ON_THE_PAGE = ("brier", "classwise_ece")
MOST_WARNINGS = 5  # The page has all.
_MOST_DRAWN, _MOST_LISTED = 60, 300  # differences on the page


class Study:
    """What `sweep` found. A notebook shows it as a page.

    In `differences`, `cooling` and `scales`, a setting that is named like one of their own columns
    gets a prefix, as in "grid_scale".

    Examples:
        >>> print(study)  # which prior wins, and whether cooling helps
        >>> study.table.groupby("prior")["nll"].min()
    """

    def __init__(
        self,
        table: pd.DataFrame,
        design: Design,
        facts: dict[str, str],
        notes: list[str],
        outcomes: list[Outcome],
    ) -> None:
        self._table, self._design, self._facts, self._notes = table, design, facts, notes
        self._outcomes, self._found = outcomes, Comparisons(table, outcomes, design)

    @property
    def table(self) -> pd.DataFrame:
        """A row per cell: its labels and seed, the metrics, r_hat, verdict, seconds and reason.

        If runs had `until=` or a time budget, "stopped" says why each ended.
        """
        return self._table.copy()

    @property
    def summary(self) -> pd.DataFrame:
        """A row per prior and setting: each metric's mean over repeats, and its "..._se"."""
        return summarise(self._table, self._outcomes, self._design)

    @property
    def differences(self) -> pd.DataFrame:
        """A row per pair of priors and setting: the NLL of "prior" minus that of "reference".

        The intervals, "low" to "high", hold jointly with a chance of 95%. They allow for other
        test rows, training rows and seeds, and a "difference" is "decided" if its interval leaves
        out 0. "low_given_train" and "high_given_train" are for these very training rows, and NaN
        with folds. Of the "cells" behind a row, so many "converged". "note" says what would decide
        it, or why it has no interval.
        """
        return tabulate_comparisons(self._found.pairs, self._design, with_reference=True)

    @property
    def cooling(self) -> pd.DataFrame:
        """As `differences`, for the NLL at each temperature or KL weight below 1, against 1."""
        return tabulate_comparisons(self._cold(), self._design, with_reference=False)

    @property
    def scales(self) -> pd.DataFrame:
        """A row per cell and sampled "scale" that is one number, such as a gain or the noise.

        It has the posterior's "median", and its central 95% interval from "low" to "high".
        """
        return tabulate_scales(self._table, self._outcomes, self._design)

    @property
    def findings(self) -> list[str]:
        """What the page says about the priors, cold posteriors and convergence."""
        return [str(finding) for finding in self._findings().values() if finding]

    def plot(self, metric: str = "nll", ax: Axes | None = None, *, x: str | None = None) -> Axes:
        """A metric's mean and standard error against a setting, with a curve for each prior.

        Args:
            x: A setting of the grid, or "prior". None is the temperature, if that was swept.

        Examples:
            >>> study.plot("ece").figure.savefig("ece.png")
        """
        check_choice("metric", metric, self._design.metrics)
        x = default_axis(self._design) if x is None else x
        check_choice("x", x, [*self._design.axes, "prior"])
        return draw_curves(self.summary, self._design, metric, x, ax)

    def plot_differences(self, reference: str | None = None, ax: Axes | None = None) -> Axes:
        """Each prior's NLL minus that of `reference` at each setting. None is the first prior.

        Thin bars are the intervals of `differences`, and thick ones those given the training rows.

        Examples:
            >>> study.plot_differences("Gaussian").figure.savefig("differences.png")
        """
        priors = self._design.priors
        if len(priors) < 2:
            raise ValueError(f"The study has one prior, {priors[0]!r}, and a difference takes two.")
        reference = priors[0] if reference is None else reference
        check_choice("reference", reference, priors)
        return draw_differences(self._found.against(reference), self._design, reference, ax)

    def save(self, path: PathLike) -> None:
        """Write one self-contained page (.html), or the table (.csv).

        Examples:
            >>> study.save("study.html")
        """
        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".csv"):
            raise ValueError(f"A study's file name must end in .html or .csv, got {str(path)!r}.")
        text = self._page() if suffix == ".html" else to_csv(self._table)
        write_atomically(path, text.encode())

    def _cold(self) -> list[Comparison]:
        return [test for curve in self._found.cooling for test in curve]

    def _findings(self) -> dict[str, Finding | None]:
        found, design, summary = self._found, self._design, self.summary
        baseline = float(summary["nll"][design.is_baseline(summary)].min())
        return {
            "priors": about_priors(found, design, baseline),
            "cooling": about_cooling(found, design),
            "convergence": about_convergence(self._table, design),
        }

    def _page(self) -> str:
        design = self._design
        metrics = {m: METRIC_NAMES[m] for m in design.metrics if m not in _NOT_ON_THE_PAGE}
        found, cold = self._found, self._cold()
        is_cut = found.pair_count > _MOST_LISTED
        first = design.priors[0]
        forests = [(first, found.against(first)), (f"{design.temperature} = 1", cold)]
        return fill(
            "study.html",
            design=design,
            metrics=metrics,
            precision={metric: _precision(self._table[metric]) for metric in metrics},
            findings=self._findings(),
            caveat=about_intervals(found, design),
            pairs=found.by_point if is_cut else found.pairs,
            is_cut=is_cut,
            cold=cold,
            forests=[
                self._forest(reference, tests)
                for reference, tests in forests
                if 0 < len(tests) <= _MOST_DRAWN
            ],
            pictures=[self._picture(metric) for metric in metrics],
            groups=self.summary.to_dict("records"),
            cells=self._table.to_dict("records"),
            facts=self._facts,
            notes=self._notes,
            label=lambda value: "" if pd.isna(value) else label_text(value),
        )

    def _picture(self, metric: str) -> Picture:
        curves = len(self.summary) / len(self._design.axes.get(default_axis(self._design), [0]))
        description = f"{METRIC_NAMES[metric]} by {default_axis(self._design)}"
        return _drawn(description, partial(self.plot, metric), 2.9 + 0.13 * curves)

    def _forest(self, reference: str, tests: list[Comparison]) -> Picture:
        plot = partial(draw_differences, tests, self._design, reference)
        return _drawn(f"Differences in NLL from {reference}", plot, height_for(len(tests)))

    def _repr_html_(self) -> str:
        return framed(self._page(), "bnnkit study")

    def __repr__(self) -> str:
        design = self._design
        sizes = {"prior": design.priors, **design.axes, "repeat": range(design.repeats)}
        sizes |= {"fold": range(design.folds)} if design.folds else {}
        shape = " × ".join(f"{name} ({len(labels)})" for name, labels in sizes.items())
        wrap = partial(textwrap.fill, width=100, initial_indent="- ", subsequent_indent="  ")
        warned = [f"Warning: {note}" for note in self._notes[:MOST_WARNINGS]]
        if (more := len(self._notes) - MOST_WARNINGS) > 0:
            warned.append(f"Further warnings on the study's page: {more:,}.")
        texts = [*self.findings, about_intervals(self._found, design), *warned]
        lines = [wrap(text, break_on_hyphens=False) for text in texts if text]
        return "\n".join([f"Study of {shape}", *lines])


def _drawn(description: str, plot: Callable[..., Axes], height: float) -> Picture:
    with warnings.catch_warnings():  # The browser has the glyphs.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        return draw_picture(description, plot, height, as_text=True)


def _precision(values: pd.Series) -> str:
    """One format for a column: four decimals, or as many as suit the units of y."""
    size = values[values.abs().between(0, math.inf, inclusive="neither")].abs().median()
    if pd.isna(size) or 0.001 <= size < 10:
        return ".4f"
    return f",.{max(0, 3 - math.floor(math.log10(size)))}f"
