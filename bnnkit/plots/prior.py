"""What a prior implies, seen through the net's predictions."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from bnnkit.data.inputs import as_inputs
from bnnkit.model import BNN
from bnnkit.plots.regression import along_input, pick_target
from bnnkit.plots.style import BLUE, GREY, axes, literal
from bnnkit.posterior import prior_predictive as prior


def prior_predictive(
    bnn: BNN,
    x: Any,
    *,
    draws: int = 30,
    seed: int | None = None,
    target: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """What nets drawn from the prior say about `x`, to judge whether it is too narrow or too wide.

    For classes: how confident each net is. For real values: the functions themselves if `x` has one
    number a row, and else the spread of their values. `target` picks one of several targets.

    Examples:
        >>> bk.plots.prior_predictive(bnn, x, seed=0)
    """
    prediction = prior.prior_predictive(bnn, x, draws=draws, seed=seed)
    if prediction.task == "classification":
        probs = bnn.likelihood.log_probs(prediction.draws.flatten(0, 1)).exp()
        return _confidence(probs, axes(ax))
    columns, name = pick_target(prediction, target)
    values = prediction.draws.reshape(draws, len(prediction), -1)[..., list(columns)].numpy()
    inputs = as_inputs(x, bnn.schema.columns)
    if not (isinstance(inputs, torch.Tensor) and inputs.numel() == len(prediction)):
        ax = axes(ax)
        ax.hist(values.ravel(), bins=50, density=True, color=BLUE)
        ax.set(xlabel=f"{name or 'y'} without noise, over all rows and draws", ylabel="Density")
        return ax
    position = along_input(prediction, inputs, columns)
    order = position.argsort()
    ax = axes(ax)
    ax.plot(position[order], values[:, order, 0].T, color=BLUE, alpha=0.45, linewidth=0.9)
    ax.set(xlabel=literal(getattr(x, "name", None) or "x"), ylabel=name or "y")
    ax.margins(x=0)
    return ax


def _confidence(probs: torch.Tensor, ax: Axes) -> Axes:
    chance = 1 / probs.shape[-1]
    top = probs.amax(-1).flatten().double().numpy().clip(chance, 1)
    ax.hist(top, bins=30, range=(chance, 1), weights=np.full(len(top), 1 / len(top)), color=BLUE)
    ax.axvline(chance, color=GREY, linestyle="--", linewidth=0.9)
    ax.text(chance, 1.01, "chance", transform=ax.get_xaxis_transform(), ha="center", color=GREY)
    ax.set(xlabel="Top probability of one net", ylabel="Share of rows and draws", xlim=(0, 1.01))
    return ax
