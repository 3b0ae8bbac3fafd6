"""Rewrites the tables of the two pages, each between <!-- name --> and <!-- /name -->."""

import re
from collections.abc import Iterable
from typing import Any

from timing import sections as s
from timing.quality import GOAL_NLL
from timing.sections import SECTIONS, Results
from timing.targets import TARGETS, Target

Record = dict[str, Any]  # {section: {"machine", "results"}}


def manual(page: str, record: Record, chart: str) -> str:
    """The summary, for docs/performance.md."""
    steps = step_sections(record)
    machines = dict.fromkeys(record[name]["machine"] for name in steps)
    blocks = {
        "chart": f"![Time per step and chain of each contender]({chart})" if steps else "",
        "speed-ups": _speed_ups(steps) if steps else "",
        "mixing": _mixing(record["quality"]["results"]) if "quality" in record else "",
        "hardware": "\n\n".join(f"Measured on {machine}." for machine in machines),
    }
    return _filled(page, blocks)


def details(page: str, record: Record) -> str:
    """The targets and every timing, for benchmarks/README.md."""
    results = {name: record[name]["results"] for name in SECTIONS if name in record}
    steps = step_sections(record)
    blocks = {
        "targets": _targets(results),
        "steps": "\n\n".join(f"**{SECTIONS[n].title}**\n\n{_steps(r)}" for n, r in steps.items()),
        "quality": _quality(results["quality"]) if "quality" in results else "",
        "cores": _steps(results["cores"]) if "cores" in results else "",
        "scaling": _scaling(results["scaling"]) if "scaling" in results else "",
        "machines": _machines(record),
    }
    return _filled(page, blocks)


def _filled(page: str, blocks: dict[str, str]) -> str:
    for name, text in blocks.items():
        block = f"<!-- {name} -->\n{text or 'Not measured.'}\n<!-- /{name} -->"
        found = re.search(f"<!-- {name} -->.*?<!-- /{name} -->", page, flags=re.DOTALL)
        if found is None:
            raise ValueError(f"The page has lost its <!-- {name} --> and <!-- /{name} --> lines.")
        page = page[: found.start()] + block + page[found.end() :]
    return page


def step_sections(record: Record) -> dict[str, Results]:
    """The measured sections that compare the time of our step with that of peers."""
    names = [n for n in SECTIONS if n in record and n not in ("quality", "cores", "scaling")]
    return {name: record[name]["results"] for name in names}


def number(value: float | None) -> str:
    """Three significant digits, with no exponent."""
    if value is None:
        return "not reached"
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)


def _speed_ups(steps: dict[str, Results]) -> str:
    peers = {
        "BlackJAX": (s.BLACKJAX_VMAP, s.BLACKJAX_LOOP),
        "posteriors": (s.POSTERIORS,),
        "Pyro": (s.PYRO,),
    }

    def ratio(results: Results, forms: tuple[str, ...]) -> str:
        times = [results[form]["us"] for form in forms if form in results]
        return number(float(f"{min(times) / results[s.OURS]['us']:.2g}")) if times else ""

    rows = (
        [SECTIONS[name].title, *(ratio(results, forms) for forms in peers.values())]
        for name, results in steps.items()
    )
    return _table(["problem", *peers], rows)


def _mixing(results: Results) -> str:
    keys = "ess_per_1000_steps", "ess_per_second"
    rows = (
        [label, *(f"{results[label][key]:.2g}" for key in keys)]
        for label in (s.OURS, s.BLACKJAX_LOOP)
    )
    return _table(["sampler", "ESS per 1,000 steps", "ESS per second"], rows)


def _targets(results: dict[str, Results]) -> str:
    def row(target: Target) -> list[str]:
        try:
            value = target.figure(results[target.section])
        except KeyError:
            value = None

        def judged(limit: float | None) -> str:
            if limit is None:
                return ""
            text = f"{'≤' if target.at_most else '≥'} {limit:g}"
            if value is None:
                return text
            return f"{text}: {'met' if target.is_met(value, limit) else '**not met**'}"

        shown = "not measured" if value is None else number(value)
        title = SECTIONS[target.section].title
        return [title, target.what, shown, judged(target.needed), judged(target.aim)]

    return _table(["problem", "figure", "measured", "target", "aim"], map(row, TARGETS))


def _steps(results: Results) -> str:
    first = next(iter(results.values()))["us"]
    header = ["", "µs", "range", "÷ first row", "start-up, s", "peak MB", "path"]
    rows = (
        [
            label,
            number(r["us"]),
            f"{number(r['lowest_us'])} to {number(r['highest_us'])}",
            number(r["us"] / first),
            f"{r['start_up']:.1f}",
            f"{r['peak_mb']:,.0f}",
            r.get("path", ""),
        ]
        for label, r in results.items()
    )
    return _table(header, rows)


def _quality(results: Results) -> str:
    columns = {
        "steps run": "steps",
        f"steps to NLL {GOAL_NLL}": "steps_to_goal",
        f"s to NLL {GOAL_NLL}": "seconds_to_goal",
        "last NLL": "nll",
        "log prior per weight": "log_prior",
        "ESS": "ess",
        "ESS per 1,000 steps": "ess_per_1000_steps",
        "ESS/s": "ess_per_second",
    }
    rows = (
        [
            label,
            *(number(r[key]) if key in r else "" for key in columns.values()),
            r.get("path", ""),
        ]
        for label, r in results.items()
    )
    error = max(r.get("gradient_error", 0.0) for r in results.values())
    note = f"The peers' gradients differ from that of `bnn.log_joint` by at most {error:.1e} of it."
    return f"{_table(['', *columns, 'path'], rows)}\n\n{note}"


def _scaling(results: Results) -> str:
    header = ["", "seconds", "peak MB", "data and draws, MB", "working MB"]
    rows = (
        [label, number(r["seconds"])]
        + [f"{mb:,.0f}" for mb in (r["peak_mb"], r["held_mb"], r["peak_mb"] - r["held_mb"])]
        for label, r in results.items()
    )
    return _table(header, rows)


def _machines(record: Record) -> str:
    groups: dict[str, list[str]] = {}
    for name in SECTIONS:
        if name in record:
            groups.setdefault(record[name]["machine"], []).append(f"`{name}`")
    return "\n".join(f"- {machine}. Sections: {', '.join(n)}." for machine, n in groups.items())
