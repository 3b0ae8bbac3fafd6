"""The look that all plots share. It is set per Axes, so the user's rcParams stay as they are."""

from typing import Any

from matplotlib.axes import Axes

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PALETTE = (BLUE, ORANGE, GREEN, "#CC79A7", "#56B4E9", RED, "#333333")
GREY = "#6B7280"  # reference lines
LIGHT_GREY = "#E5E7EB"  # grid lines and bands

FIGURE_SIZE = (5.0, 3.4)  # inches


def axes(ax: Axes | None, size: tuple[float, float] = FIGURE_SIZE) -> Axes:
    """`ax` with the shared look, or the Axes of a new pyplot figure if it is None."""
    if ax is None:
        # Imported here, so that drawing on a given Axes never starts a GUI backend.
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(figsize=size, layout="constrained")
    elif not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes or None, got {type(ax).__name__}.")
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.tick_params(which="both", color=GREY, labelsize="small")
    ax.grid(color=LIGHT_GREY, linewidth=0.6)
    ax.set_axisbelow(True)
    return ax


def legend(ax: Axes, loc: str, **options: Any) -> Any:
    return ax.legend(**{"loc": loc, "frameon": False, "fontsize": "small"} | options)


def heat_map(ax: Axes, matrix: Any, limit: float, bar: dict[str, Any], **look: Any) -> None:
    """Colours from -`limit` to `limit`, beside a colour bar with the options `bar`."""
    ax.grid(False)
    ax.spines[:].set_visible(False)
    image = ax.imshow(matrix, vmin=-limit, vmax=limit, **look)
    ax.figure.colorbar(image, ax=ax, **bar).ax.tick_params(labelsize="small")


def colour(index: int) -> str:
    """The colour of series `index`. The palette repeats."""
    return PALETTE[index % len(PALETTE)]


def literal(text: object) -> str:
    """A user's text, escaped so that matplotlib does not read `$...$` as a formula."""
    return str(text).replace("$", r"\$")
