"""One panel of bars for each net."""

from pathlib import Path

from matplotlib.figure import Figure

from bnnkit.plots.style import BLUE, GREY, ORANGE
from timing.page import number
from timing.sections import OURS, PRODUCTS, SECTIONS, SGD, Results


def draw(sections: dict[str, Results], path: Path) -> None:
    panels = list(sections.items())
    rows = [panels[i : i + 2] for i in range(0, len(panels), 2)]
    heights = [2 + max(len(results) for _, results in row) for row in rows]
    figure = Figure(figsize=(10, 0.5 + 0.23 * sum(heights)), layout="constrained")
    figure.suptitle("Microseconds per step and chain (shorter is faster)")
    grid = figure.add_gridspec(len(rows), 2, height_ratios=heights)
    for index, (name, results) in enumerate(panels):
        ax = figure.add_subplot(grid[index])
        times = [result["us"] for result in results.values()]
        bars = ax.barh(list(results), times, color=[_colour(label) for label in results])
        ax.bar_label(bars, [number(time) for time in times], padding=3, fontsize="small")
        ax.set(xlim=(0, 1.2 * max(times)), ylim=(heights[index // 2] - 2.4, -0.6), xticks=[])
        ax.set_title(SECTIONS[name].title, loc="left", fontsize="medium", fontweight="bold")
        ax.spines[:].set_visible(False)
        ax.tick_params(length=0, labelsize="small")
    figure.savefig(path, dpi=110)


def _colour(label: str) -> str:
    if label.startswith(OURS):
        return BLUE
    return GREY if label in (SGD, PRODUCTS) else ORANGE
