"""Where a model meets data: everything is checked here, before any method takes a step."""

from typing import Any

import torch
from torch import Tensor

from bnnkit.data.arrays import check_finite, column_names
from bnnkit.data.batches import ArrayRows, Batch, DatasetRows, Rows
from bnnkit.data.inputs import (
    Inputs,
    Nodes,
    as_inputs,
    check_inputs_finite,
    count_rows,
    is_of_edges,
    map_inputs,
    row_shapes,
    slice_rows,
)
from bnnkit.data.magnitudes import Magnitudes, magnitudes_of, warn_if_rescaled, why_unscaled
from bnnkit.data.sources import LazyRows, open_data
from bnnkit.data.weights import check_some_weight, joined_targets
from bnnkit.errors import warn
from bnnkit.model.bnn import BNN, Schema
from bnnkit.model.reach import checked_reach, warn_if_rows_mix
from bnnkit.model.watcher import Call, Watcher, tensors_in

_TRIAL_ROWS = 8
_SCALE_ROWS = 32
_MOST_ROUNDING = 0.01  # of real-valued targets, as a share of their sd


def bind(bnn: BNN, data: Any, device: torch.device | None = None) -> tuple[BNN, Rows]:
    """The model as it suits this data, and the rows ready for it, both on `device`.

    A model that has met data before keeps its columns and labels.
    """
    if device is not None and device != bnn.device:
        bnn = bnn.adapted().to(device)
    source = open_data(data)
    if isinstance(source, LazyRows):
        return _bind_lazy(bnn, source)
    x, y = source
    inputs = as_inputs(x, bnn.schema.columns)
    inputs = bnn.conversion(inputs)(inputs)
    check_inputs_finite(inputs)
    bnn, row_shape = _adapt(bnn, inputs, y, column_names(x), magnitudes_of(inputs))
    shape = (count_rows(inputs), *row_shape)
    targets = _checked_targets(bnn, y, shape)
    weighted = _has_weights(bnn, targets, shape)
    return bnn, ArrayRows(inputs, targets, _needs_two_rows(bnn, inputs), weighted)


def _bind_lazy(bnn: BNN, source: LazyRows) -> tuple[BNN, Rows]:
    first, _ = next(source.scan())
    convert = bnn.conversion(first)
    known: dict[tuple[torch.Size, ...], torch.Size] = {}

    def output_shape(x: Inputs) -> tuple[int, ...]:
        """A batch that is padded to its own length has outputs of its own shape."""
        if row_shapes(x) not in known:
            row = map_inputs(Tensor.clone, convert(slice_rows(x, 0, 2)))
            with torch.no_grad():
                known[row_shapes(x)] = bnn.network(bnn.net_weights(), row).shape[1:]
        return (count_rows(x), *known[row_shapes(x)])

    targets, shapes, seen = [], [], 0
    magnitudes: Magnitudes = {}
    for x, y in source.scan():
        check_inputs_finite(x, first_row=seen)
        if convert.has_indices(x):
            bnn.conversion(x)  # Refuses an index that the net lacks.
        magnitudes = magnitudes_of(convert(x), magnitudes)
        targets.append(y)
        shapes.append(output_shape(x))
        seen += count_rows(x)
    all_targets = joined_targets(targets)
    bound, _ = _adapt(bnn, convert(first), all_targets, None, magnitudes)
    longest = (seen, *map(max, zip(*(shape[1:] for shape in shapes), strict=True)))
    weighted = _has_weights(bound, _checked_targets(bound, all_targets, longest), longest)

    def encode(x: Inputs, y: Any) -> Batch:
        inputs = map_inputs(Tensor.contiguous, convert(x))
        return Batch(inputs, bound.targets(y, output_shape(x), weighted))

    return bound, DatasetRows(source, encode, _needs_two_rows(bound, convert(first)), weighted)


def _has_weights(bnn: BNN, targets: Tensor, output_shape: tuple[int, ...]) -> bool:
    """Refuses weights that leave nothing."""
    _, weights = bnn.unpack(targets, output_shape)
    if weights is not None:
        check_some_weight(float(weights.sum()))
    return weights is not None


def _adapt(
    bnn: BNN, x: Inputs, y: Any, columns: tuple[str, ...] | None, magnitudes: Magnitudes
) -> tuple[BNN, torch.Size]:
    outputs = _checked_outputs(bnn, x)
    if bnn.schema.magnitudes is not None:
        warn_if_rescaled(bnn.schema.magnitudes, x, bnn.schema.columns)
    elif (doubt := why_unscaled(magnitudes, columns)) and not _scales_itself(bnn, x):
        warn(doubt)
    schema = Schema(
        magnitudes=bnn.schema.magnitudes or magnitudes,
        columns=bnn.schema.columns or columns,
        names=bnn.schema.names or bnn.likelihood.names(y, outputs.shape),
        example=_made_up_graph(bnn, x) if isinstance(x, Nodes) else map_inputs(_made_up_rows, x),
    )
    return bnn.adapted(schema=schema, noise_columns=bnn.columns(outputs.shape)), outputs.shape[1:]


def _checked_targets(bnn: BNN, y: Any, output_shape: tuple[int, ...]) -> Tensor:
    exact, _ = bnn.likelihood.weighted_targets(y, output_shape, bnn.schema.names)
    if exact.dtype == torch.float64:
        rounding, spread = (t.std(0, correction=0) for t in (exact - exact.to(bnn.dtype), exact))
        if (rounding > _MOST_ROUNDING * spread).any():
            warn(
                f"y varies so little for its size, up to {exact.abs().max():.3g}, that {bnn.dtype} "
                "rounds part of the variation away. Subtract its mean, or lift net.double()."
            )
    return bnn.targets(y, output_shape)


def check_without_data(bnn: BNN, x: Inputs) -> None:
    """What `bind` would refuse about the outputs, for a model that predicts without a fit."""
    with torch.inference_mode(False), torch.enable_grad():
        weights = {name: w.clone().requires_grad_() for name, w in bnn.net_weights().items()}
        outputs = bnn.network(weights, map_inputs(Tensor.clone, x))
        if outputs.isfinite().all():  # A prediction names the row that is not.
            bnn.likelihood.check_outputs(outputs)


def _checked_outputs(bnn: BNN, x: Inputs) -> Tensor:
    few = slice_rows(x, 0, _TRIAL_ROWS)
    outputs = checked_reach(bnn, few, x)
    check_finite(outputs.detach(), "The net's output")
    bnn.likelihood.check_outputs(outputs)
    warn_if_rows_mix(bnn, few, outputs.detach())
    return outputs.detach()


def _scales_itself(bnn: BNN, x: Inputs) -> bool:
    """Whether the first random layer is a norm layer, or gets inputs of a usual size."""
    weights = bnn.net_weights()
    answers: list[bool] = []
    own = set(map(id, weights.values()))

    def look(call: Call) -> Any:
        given = tensors_in((call.args, call.kwargs))
        others = [t for t in given if id(t) not in own and t.is_floating_point() and t.ndim]
        if others and not answers and not own.isdisjoint(map(id, given)):
            is_usual = not why_unscaled(magnitudes_of(others[0].detach().to_dense()), None)
            answers.append("norm" in call.name or is_usual)
        return call.run()

    rows = map_inputs(Tensor.clone, slice_rows(x, 0, _SCALE_ROWS))
    with torch.no_grad(), Watcher(look):
        bnn.network(weights, rows, "sample" if count_rows(rows) > 1 else "eval")
    return bool(answers) and answers[0]


def _needs_two_rows(bnn: BNN, x: Inputs) -> bool:
    """BatchNorm does, unless one row gives it several values, as the pixels of an image do."""
    if not bnn.network.has_statistics:
        return False
    try:
        bnn.network(bnn.net_weights(), map_inputs(Tensor.clone, slice_rows(x, 0, 1)), "sample")
    except ValueError:
        return True
    return False


def _made_up_graph(bnn: BNN, x: Nodes) -> Inputs | None:
    """Two nodes and two edges, which look like two rows. None if the net cannot run on them."""
    example = {}
    for key, tensor in x.graph.tensors.items():
        shape = (2, 2) if is_of_edges(key) else (2, *tensor.shape[1:])
        example[key] = _made_up_rows(torch.empty(shape, dtype=tensor.dtype, device="cpu"))
    try:
        bnn.conversion(example)
    except ValueError:
        return None
    return example


def _made_up_rows(like: Tensor) -> Tensor:
    """Two rows that hold nothing of the user's data, so that they may go into a file."""
    shape = (2, *like.shape[1:])
    if not like.is_floating_point():
        return torch.ones(shape, dtype=like.dtype)
    return torch.arange(2 * like[0].numel(), dtype=like.dtype).view(shape).mul(2.4).sin()
