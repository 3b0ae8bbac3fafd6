"""The verdict on a fit with its evidence, as text, a page or JSON."""

import textwrap
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from torch.utils.data import DataLoader, Dataset

from bnnkit.data import held_out
from bnnkit.diagnostics.assess import assess, check_finite_draws
from bnnkit.diagnostics.mixing import COLUMNS
from bnnkit.diagnostics.verdict import Diagnostics
from bnnkit.evaluation import evaluate
from bnnkit.files import PathLike, write_atomically
from bnnkit.posterior.base import Posterior
from bnnkit.report.contents import collect, to_json
from bnnkit.report.figures import Scored, draw_figures
from bnnkit.report.page import framed, render


class Report:
    """What `diagnose` found. A notebook shows it as a page.

    `verdict` is "converged", "not converged" or "not assessed", `reasons` says why and what to
    change, and `warnings` lists doubts that leave the verdict as it is. `summary` is a table of
    R-hat and ESS per quantity, and `metrics` holds the scores of `evaluate`.

    Examples:
        >>> report = bk.diagnose(samples, (x_test, y_test))
        >>> report.verdict, report.metrics["nll"]
    """

    def __init__(
        self, posterior: Posterior, diagnostics: Diagnostics, scored: Scored | None
    ) -> None:
        self.diagnostics = diagnostics
        self.verdict: str = diagnostics.verdict
        self.reasons: list[str] = diagnostics.reasons
        self.warnings: list[str] = diagnostics.warnings
        self.metrics: dict[str, float] = {} if scored is None else dict(scored.metrics)
        self._scored = scored
        self._contents = collect(posterior, diagnostics, scored)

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
        points = [*self.reasons, *(f"Warning: {text}" for text in self.warnings)]
        lines = [f"Verdict: {self.verdict}"]
        lines += [
            textwrap.fill(
                p, 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
            )
            for p in points
        ]
        if self.metrics:
            lines.append("Metrics: " + ", ".join(f"{k} {v:.4g}" for k, v in self.metrics.items()))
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
    ood_prediction = None if ood is None else posterior.predict(ood_inputs(ood), seed=0)
    scored = Scored(prediction, y, evaluate(prediction, y, ood=ood_prediction))
    return Report(posterior, assess(posterior, prediction, (x, y)), scored)


def ood_inputs(ood: Any) -> Any:
    """The inputs alone, whether or not they came with targets."""
    # A list of two flat arrays is two rows, not a pair.
    is_pair = isinstance(ood, tuple) or (
        isinstance(ood, list)
        and len(ood) == 2
        and (isinstance(ood[0], Mapping) or getattr(ood[0], "ndim", 0) > 1)
    )
    return held_out(ood)[0] if is_pair or isinstance(ood, Dataset | DataLoader) else ood
