"""Pictures of single rows and of a fitted calibration."""

import math

import numpy as np
import torch
from matplotlib.axes import Axes

from bnnkit.calibration import Calibrator
from bnnkit.checks import check_choice, check_count
from bnnkit.data.arrays import as_tensor
from bnnkit.metrics.probabilities import as_probabilities, class_names, true_classes
from bnnkit.plots.style import BLUE, GREEN, axes, heat_map, literal
from bnnkit.posterior.prediction import Prediction

_MOST_IMAGES = 64
_MOST_NAMED_CLASSES = 30
_MOST_PRINTED_CLASSES = 12


def most_uncertain(
    prediction: object,
    images: object,
    y: object = None,
    *,
    count: int = 12,
    by: str = "entropy",
    ax: Axes | None = None,
) -> Axes:
    """The `count` most uncertain images, each above its three most probable classes.

    `images` are (N, H, W), or have 1 or 3 channels first or last. With `y`, the true class is
    named and its bar is green. `by` is "entropy", "epistemic" or "aleatoric".

    Examples:
        >>> bk.plots.most_uncertain(samples.predict(x_test), x_test, y_test, by="epistemic")
    """
    table = as_probabilities(prediction, "prediction")
    splits = ("epistemic", "aleatoric") if isinstance(prediction, Prediction) else ()
    check_choice("by", by, ("entropy", *splits))
    if check_count("count", count) > _MOST_IMAGES:
        raise ValueError(f"count must be at most {_MOST_IMAGES} to stay legible, got {count}.")
    if table.probs[0].numel() != table.num_classes:
        raise ValueError(
            f"Each image needs one label, got {tuple(table.probs.shape)} probabilities."
        )
    pixels = _channels_last(images, len(table.probs))
    truth = None if y is None else true_classes(table, y).flatten()
    rows = getattr(table, by).flatten().argsort(descending=True, stable=True)[:count].tolist()
    names = [literal(name) for name in class_names(table)]

    lines = max(1, round(math.sqrt(len(rows) / 3)))
    across = math.ceil(len(rows) / lines)
    ax = axes(ax, (1.3 * across, 2.3 * lines))
    ax.set_axis_off()
    for position, row in enumerate(rows):
        line, column = divmod(position, across)
        left, bottom, width = (column + 0.05) / across, 1 - (line + 1) / lines, 0.9 / across
        picture = ax.inset_axes((left, bottom + 0.37 / lines, width, 0.5 / lines), anchor="S")
        _draw_image(picture, pixels[row])
        true = None if truth is None else int(truth[row])
        title = f"row {literal(row if table.index is None else table.index[row])}"
        title += "" if true is None else f"\ntrue: {names[true]}"
        picture.set_title(title, fontsize="x-small", pad=2)
        bars = ax.inset_axes((left, bottom + 0.09 / lines, width, 0.26 / lines))
        _draw_top_classes(bars, table.probs[row].flatten(), names, true)
    return ax


def calibration_matrix(calibrator: Calibrator, *, ax: Axes | None = None) -> Axes:
    """A calibration's weights as a heat map, with each class's bias on the right.

    Examples:
        >>> bk.plots.calibration_matrix(bk.calibration.dirichlet(probs_val, y_val))
    """
    if not isinstance(calibrator, Calibrator):
        raise TypeError(
            "calibrator must come from bk.calibration, as in bk.calibration.dirichlet(probs, y), "
            f"got {type(calibrator).__name__}."
        )
    weight, size = calibrator.weight.numpy(), len(calibrator.bias)
    limit = np.abs(weight).max()
    ax = axes(ax)
    heat_map(ax, weight, limit, {"label": "Weight"}, cmap="RdBu", aspect="auto")
    ax.set(xlabel="Log-probability of class", ylabel="Calibrated logit of class")
    if size <= _MOST_NAMED_CLASSES:
        names = [literal(name) for name in calibrator.classes or range(size)]
        slanted = max(map(len, names)) > 3
        ax.set_xticks(
            range(size), names, rotation=45 * slanted, ha="right" if slanted else "center"
        )
        ax.set_yticks(range(size), names)
        margin = ax.secondary_yaxis("right")
        margin.set_ticks(range(size), [f"{b:+z.2f}" for b in calibrator.bias.tolist()])
        margin.set_ylabel("Bias", fontsize="small")
        margin.tick_params(length=0, labelsize="x-small")
        margin.spines[:].set_visible(False)
    if size <= _MOST_PRINTED_CLASSES:
        for (i, j), value in np.ndenumerate(weight):
            ink = "white" if abs(value) > 0.6 * limit else "black"
            ax.text(j, i, f"{value:z.2f}", color=ink, ha="center", va="center", fontsize="xx-small")
    return ax


def _channels_last(images: object, rows: int) -> torch.Tensor:
    pixels = as_tensor(images, "images")
    if pixels.ndim == 3:
        pixels = pixels[..., None]
    elif pixels.ndim == 4 and pixels.shape[1] in (1, 3):
        pixels = pixels.movedim(1, -1)
    if pixels.ndim != 4 or pixels.shape[-1] not in (1, 3):
        raise ValueError(
            "images must be (N, H, W), or have 1 or 3 channels first or last, got shape "
            f"{tuple(pixels.shape)}. Reshape flat rows, as in x.reshape(-1, 28, 28)."
        )
    if len(pixels) != rows:
        raise ValueError(f"There are {len(pixels)} images and {rows} predicted rows.")
    return pixels


def _draw_image(ax: Axes, pixels: torch.Tensor) -> None:
    values = pixels.cpu().double()
    # Stretched to [0, 1], since the net's inputs are often standardised.
    values = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)
    ax.imshow(values.squeeze(-1).numpy(), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    ax.set_axis_off()


def _draw_top_classes(ax: Axes, probs: torch.Tensor, names: list[str], true: int | None) -> None:
    values, classes = (t.tolist() for t in probs.topk(min(3, len(probs))))
    colours = [GREEN if c == true else BLUE for c in classes]
    ax.barh(range(len(values)), values, 0.88, color=colours, alpha=0.35, linewidth=0)
    for place, (value, c) in enumerate(zip(values, classes, strict=True)):
        ax.text(0.03, place, names[c], va="center", fontsize="xx-small", clip_on=True)
        ax.text(0.99, place, f"{value:.0%}", va="center", ha="right", fontsize="xx-small")
    ax.set(xlim=(0, 1), ylim=(2.5, -0.5))
    ax.set_axis_off()
