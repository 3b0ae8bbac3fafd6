"""The verdict on a fit with its evidence, as text, a page or JSON."""

import textwrap
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from torch.utils.data import DataLoader, Dataset

from bnnkit.data import held_out
from bnnkit.diagnostics.advice import NextStep, next_step
from bnnkit.diagnostics.assess import assess, check_finite_draws
from bnnkit.diagnostics.mixing import COLUMNS
from bnnkit.diagnostics.monte_carlo import check_tails, monte_carlo_error
from bnnkit.diagnostics.prior import InferredScales, inferred_scales
from bnnkit.diagnostics.scores import check_scores
from bnnkit.diagnostics.verdict import Diagnostics
from bnnkit.evaluation import evaluate
from bnnkit.files import PathLike, write_atomically
from bnnkit.posterior.base import Posterior
from bnnkit.posterior.prediction import Prediction
from bnnkit.posterior.samples import Samples
from bnnkit.report.contents import collect, to_json
from bnnkit.report.figures import Scored, draw_figures
from bnnkit.report.overview import overview
from bnnkit.report.page import framed, render

_PRINTED_INPUTS = 8


class Report:
    """What `diagnose` found. A notebook shows it as a page.

    Attributes:
        verdict: "converged", "not converged" or "not assessed".
        reasons: Why, and what to change.
        warnings: Doubts that leave the verdict as it is.
        next_step: Options for the next `bk.sgmcmc` call. None if none is needed, or would help.
        metrics: The scores of `evaluate`.
        monte_carlo_error: The sd of each score over reruns and, under "prediction", that of the
            predictions as a share of the predictive sd. It is empty without several chains.
        relevance: A score for each input, from 1 down. None unless the prior infers their scales.
        lengthscales: The 5%, 50% and 95% quantiles of each inferred lengthscale. Else None.

    Examples:
        >>> report = bk.diagnose(samples, (x_test, y_test))
        >>> report.verdict, report.metrics["nll"], report.monte_carlo_error["nll"]
        >>> if report.next_step:
        ...     samples = bk.sgmcmc(bnn, (x, y), **report.next_step)
    """

    def __init__(
        self,
        posterior: Posterior,
        diagnostics: Diagnostics,
        scored: Scored | None,
        scales: InferredScales | None = None,
    ) -> None:
        self.diagnostics = diagnostics
        self.verdict: str = diagnostics.verdict
        self.reasons: list[str] = diagnostics.reasons
        self.warnings: list[str] = diagnostics.warnings
        self.metrics: dict[str, float] = {} if scored is None else dict(scored.metrics)
        self.monte_carlo_error: dict[str, float] = {} if scored is None else dict(scored.errors)
        step = NextStep()
        if isinstance(posterior, Samples):
            step = next_step(posterior, diagnostics, None if scored is None else scored.prediction)
        self.next_step: dict[str, Any] | None = step.options
        self.relevance: pd.Series | None = scales and scales.relevance
        self.lengthscales: pd.DataFrame | None = None
        if scales is not None and len(scales.lengthscales):
            self.lengthscales = scales.lengthscales
        self._scored = scored
        self._contents = collect(posterior, diagnostics, scored, scales)
        self._contents |= overview(posterior, self.verdict, step, self.monte_carlo_error)

    @property
    def summary(self) -> pd.DataFrame:
        """A row per quantity that varies: mean, sd, r_hat, ess_bulk and ess_tail."""
        if self.diagnostics.mixing is None:
            return pd.DataFrame(index=pd.Index([], name="quantity"), columns=COLUMNS, dtype=float)
        return self.diagnostics.mixing.summary.copy()

    def save(self, path: PathLike) -> None:
        """Write one self-contained page (.html), or its numbers (.json).

        Examples:
            >>> report.save("report.html")
        """
        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".json"):
            raise ValueError(f"A report's file name must end in .html or .json, got {str(path)!r}.")
        text = self._page if suffix == ".html" else to_json(self._contents)
        write_atomically(path, text.encode())

    @cached_property
    def _page(self) -> str:
        return render(self._contents, draw_figures(self.diagnostics, self._scored))

    def _repr_html_(self) -> str:
        return framed(self._page, "bnnkit report")

    def __str__(self) -> str:
        def filled(text: str, first: str = "") -> str:
            return textwrap.fill(
                text, 100, initial_indent=first, subsequent_indent="  ", break_on_hyphens=False
            )

        contents = self._contents
        lines = [f"Verdict: {self.verdict}"]
        if self.verdict != "converged":
            lines.append(filled(contents["meaning"]))
        if contents["advice"]:
            lines.append(filled(f"Next step: {contents['advice']}"))
        if contents["next_call"]:
            lines.append(f"    {contents['next_call']}")
        points = [*self.reasons, *(f"Warning: {text}" for text in self.warnings)]
        lines += [filled(point, "- ") for point in points]
        if self.metrics:
            lines.append("Metrics: " + ", ".join(f"{k} {v:.4g}" for k, v in self.metrics.items()))
        if self.monte_carlo_error:
            errors = ", ".join(f"{k} {self.monte_carlo_error[k]:.2g}" for k in self.metrics)
            lines.append(filled(f"Monte-Carlo error: {errors}. {contents['rerun']}"))
        if self.relevance is not None:
            first = self.relevance.head(_PRINTED_INPUTS).items()
            lines.append(
                filled("Most relevant inputs: " + ", ".join(f"{k} ({v:.2g})" for k, v in first))
            )
        if self.lengthscales is not None:
            each = (
                f"{name} {row['median']:.3g} ({row['low']:.3g} to {row['high']:.3g})"
                for name, row in self.lengthscales.iterrows()
            )
            lines.append(filled("Lengthscales, with 90% intervals: " + ", ".join(each)))
        return "\n".join(lines)

    __repr__ = __str__


def diagnose(posterior: Posterior, data: Any, ood: Any = None) -> Report:
    """Judge whether a fit can be trusted, and score it on `data`.

    `data`, best held out, gives the metrics and the rows on which the chains are compared.
    `ood`, out-of-distribution inputs or an (x, y) pair, adds the metric "ood_auroc".

    Examples:
        >>> report = bk.diagnose(samples, (x_test, y_test))
        >>> print(report)
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(
            f"diagnose needs a fitted posterior, got {type(posterior).__name__}. "
            "Fit first, as with bk.sgmcmc, or wrap other draws in bk.Samples(bnn, weights)."
        )
    x, y = held_out(data)
    failure = check_finite_draws(posterior)
    if failure is not None:
        return Report(posterior, failure, None)
    # A fixed seed, so that a posterior that draws afresh gives the same report each time.
    prediction = posterior.predict(x, seed=0)
    others = [] if ood is None else [posterior.predict(ood_inputs(ood), seed=0)]

    def score(prediction: Prediction, ood: Prediction | None = None) -> dict[str, float]:
        return evaluate(prediction, y, ood=ood)

    metrics, errors = score(prediction, *others), {}
    if isinstance(posterior, Samples):
        with warnings.catch_warnings(action="ignore"):  # They were given once, just now.
            errors = monte_carlo_error(posterior, score, prediction, *others)
    found = assess(posterior, prediction, (x, y))
    found.findings.extend(check_tails(prediction, y))
    found.findings.extend(check_scores(prediction, metrics))
    scales = inferred_scales(posterior, x) if isinstance(posterior, Samples) else None
    return Report(posterior, found, Scored(prediction, y, metrics, errors), scales)


def ood_inputs(ood: Any) -> Any:
    """The inputs alone, whether or not they came with targets."""
    # A list of two flat arrays is two rows, not a pair.
    is_pair = isinstance(ood, tuple) or (
        isinstance(ood, list)
        and len(ood) == 2
        and (isinstance(ood[0], Mapping) or getattr(ood[0], "ndim", 0) > 1)
    )
    return held_out(ood)[0] if is_pair or isinstance(ood, Dataset | DataLoader) else ood
