"""HTML pages that need no other file and run no script."""

import html
import math
from collections.abc import Mapping
from typing import Any

import jinja2

from bnnkit.diagnostics.mixing import GLOBALS
from bnnkit.report.figures import Picture

_SHOWN_PROBES = 5


def render(contents: Mapping[str, Any], figures: Mapping[str, list[Picture]]) -> str:
    summary = contents["summary"]
    probes = [name for name in summary if name not in GLOBALS]
    probes.sort(key=lambda name: -summary[name]["r_hat"])
    return fill(
        "report.html",
        **contents,
        figures=figures,
        shown_globals=[name for name in GLOBALS if name in summary],
        shown_probes=probes[:_SHOWN_PROBES],
    )


def fill(template: str, /, **values: Any) -> str:
    """A page from one of the templates. Text in `values` stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bnnkit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
    environment.filters["setting"] = _setting
    return environment.get_template(template).render(values)


def framed(page: str, title: str) -> str:
    """For a notebook. A frame keeps the page's style and the notebook's apart."""
    style = "width: 100%; height: 800px; border: 1px solid #e5e7eb; resize: vertical"
    return f'<iframe sandbox title="{title}" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _setting(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_setting(item)}" for key, item in value.items())
    return f"{value:g}" if isinstance(value, float) else str(value)


def _number(value: float | None, spec: str | None = None) -> str:
    """By default four significant digits, and whole numbers from a thousand on."""
    if value is None or math.isnan(value):
        return "–"
    spec = spec or (",.0f" if 999.5 <= abs(value) < 1e9 else "#.4g")
    return format(value, spec).replace("inf", "∞").replace("-", "−")
