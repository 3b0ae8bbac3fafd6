"""Run a net's fixed trunk once over the rows, and fit or predict with its head alone."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from bnnkit.data.batches import ArrayRows, Minibatches
from bnnkit.data.inputs import (
    Inputs,
    count_rows,
    in_pieces,
    join_rows,
    map_inputs,
    named_inputs,
    row_shapes,
    slice_rows,
)
from bnnkit.data.weights import padded_targets
from bnnkit.memory import fits_with_room
from bnnkit.model.binding import check_without_data
from bnnkit.model.bnn import BNN
from bnnkit.model.network import Mode
from bnnkit.model.trunk import Cut, find_cut, moved_weights
from bnnkit.model.watcher import tensors_in
from bnnkit.run.context import Run

Convert = Callable[[Inputs], Inputs]

_ALWAYS_KEPT = 2**28  # bytes of features. More are kept only where there is room.


def past_trunk(run: Run, mode: Mode = "sample") -> Run:
    """`run` on the trunk's features, where those are the same in every epoch. Else `run` itself.

    Its model takes features, so a result must hold the model of the original run.
    """
    batches = run.batches
    if batches.augment is not None or not run.bnn.fixed:
        return run
    cut = find_cut(run.bnn, next(batches.in_order()).x, [mode])
    if cut is None or not repeats_itself(batches):
        return run
    pieces = (piece.x for piece in batches.in_bounded_pieces())
    if (features := _all_features(cut, pieces, run.num_rows)) is None:
        return run
    targets = [batch.y for batch in batches.in_order()]
    y = padded_targets(targets, batches.rows.weighted)
    weighted = batches.rows.weighted or y.ndim > targets[0].ndim
    rows = ArrayRows(features, y, batches.rows.need_company, weighted)
    return replace(
        run,
        bnn=cut.bnn,
        batches=replace(batches, rows=rows),
        has_convolutions=cut.head.has_convolutions,
        uncut=run if _bytes_of(features) > _ALWAYS_KEPT else None,
    )


def for_prediction(bnn: BNN, x: Inputs, mode: Mode, draws: int) -> tuple[BNN, Inputs, Convert]:
    """The head with the features of `x` if that spares work, or else the whole model with `x`."""
    convert = bnn.conversion(x)
    if bnn.schema.example is None:
        check_without_data(bnn, convert(slice_rows(x, 0, 8)))
    if draws > 1 and (cut := find_cut(bnn, convert(slice_rows(x, 0, 3)), [mode])):
        features = _all_features(cut, (convert(piece) for _, piece in in_pieces(x)), count_rows(x))
        if features is not None:
            return cut.bnn, features, lambda piece: piece  # They are as the head needs them.
    return bnn, x, convert


def _all_features(cut: Cut, pieces: Iterable[Inputs], rows: int) -> Inputs | None:
    """None if they would crowd the device, or if the cut does not hold for some piece."""
    found: list[Inputs] = []
    for piece in pieces:
        if (features := cut.features(piece)) is None:
            return None
        size = _bytes_of(features) * rows // count_rows(piece)
        if not (found or size <= _ALWAYS_KEPT or fits_with_room(2 * size, cut.whole.device)):
            return None
        found.append(features)
    whole = join_rows(found)
    place = min(range(len(found)), key=lambda at: sum(map(math.prod, row_shapes(found[at]))))
    if row_shapes(found[place]) == row_shapes(whole):
        return whole
    # Batches of several lengths may be padded to one, if the head's outputs do not show it.
    if cut.whole.network.has_statistics:
        return None
    start, weights = sum(map(count_rows, found[:place])), moved_weights(cut.whole)
    rows_of_whole = slice_rows(whole, start, start + count_rows(found[place]))
    own, long = (
        cut.bnn.network(weights, map_inputs(torch.clone, x)) for x in (found[place], rows_of_whole)
    )
    gap = (long[tuple(map(slice, own.shape))] - own).abs().max()
    return whole if gap <= 1e-5 * own.abs().max() else None


def _bytes_of(features: Inputs) -> int:
    return sum(tensor.nbytes for tensor in named_inputs(features).values())


def repeats_itself(batches: Minibatches) -> bool:
    """False for a Dataset with random transforms."""
    if isinstance(batches.rows, ArrayRows):
        return True
    twice = zip(batches.in_order(), batches.in_order(), strict=True)
    return all(all(map(torch.equal, tensors_in(one), tensors_in(other))) for one, other in twice)
