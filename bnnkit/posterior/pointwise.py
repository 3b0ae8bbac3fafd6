"""Each row's log-likelihood and replicated targets under each stored draw."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bnnkit.data.batches import Batch
from bnnkit.data.inputs import map_inputs
from bnnkit.data.weights import per_term
from bnnkit.errors import warn
from bnnkit.memory import require_memory
from bnnkit.model.bnn import BNN
from bnnkit.posterior.arviz_bridge import draws_of, labelled
from bnnkit.posterior.over_draws import Draw, Lookup, over_draws
from bnnkit.run.context import Run, start_run
from bnnkit.run.trunk import past_trunk

if TYPE_CHECKING:
    from bnnkit.posterior.samples import Samples

_BATCH_SIZE = 512
_COPIES_OF_TERMS, _COPIES_OF_TARGETS = 8, 2  # at the peak, which for the terms is ArviZ's
# A sure label has a log-likelihood of exactly 0 in most draws. ArviZ cannot fit a tail to ties.
_TIE_BREAK = 1e-9


class _Piece(NamedTuple):
    """Of some rows. Targets are flat within a row, and only those that count are replicated."""

    terms: Tensor  # [draws, rows]
    y: Tensor  # [rows, ...]
    weights: Tensor  # [rows, targets]
    replicates: Tensor | None  # [draws, counted targets]
    is_discrete: bool


@dataclass(frozen=True)
class Pointwise:
    """Rows with no target that counts are left out.

    Attributes:
        log_likelihood: [chains, draws, kept rows]: a row's weighted sum over its targets, which is
            its factor in the posterior.
        rows: The place of each kept row among the `total_rows`.
        has_weights: Whether any weight is neither 0 nor 1.
    """

    log_likelihood: np.ndarray
    rows: np.ndarray
    total_rows: int
    has_weights: bool

    def group(self) -> Any:
        return draws_of(self.log_likelihood, {"row": self.rows})


def pointwise(samples: "Samples", data: Any) -> Pointwise:
    return _joined(samples, _pieces(samples, data, 0, replicate=False))


def predictive_groups(
    samples: "Samples", data: Any, seed: int | None
) -> tuple[Pointwise, dict[str, Any]]:
    """Also ArviZ's groups of the log-likelihood, the observations and their replicates."""
    pieces = _pieces(samples, data, seed, replicate=True)
    found, (dims, extra) = _joined(samples, pieces), _coordinates(samples.bnn, pieces)
    shape = [len(values) for values in dims.values()]
    is_whole = pieces[0].is_discrete

    def array(values: Tensor, *leading: int) -> np.ndarray:
        is_exact = is_whole and bool((values.abs() < 2**53).all())
        return (values.long() if is_exact else values).view(*leading, *shape).numpy()

    y = torch.cat([piece.y.reshape(piece.weights.shape)[piece.weights > 0] for piece in pieces])
    groups = {"observed_data": labelled(array(y), dims)}
    replicates = [piece.replicates for piece in pieces if piece.replicates is not None]
    if len(replicates) == len(pieces):
        draws = array(torch.cat(replicates, 1), samples.chains, samples.draws)
        groups["posterior_predictive"] = draws_of(draws, dims)
    else:
        warn(
            "The likelihood's law cannot be sampled, so the group posterior_predictive is left "
            "out. Give the law a method sample."
        )
    groups = {name: group.assign_coords(extra) for name, group in groups.items()}
    if samples.bnn.likelihood.task == "classification" and samples.bnn.schema.names:
        for group in groups.values():
            group.attrs["classes"] = list(map(str, samples.bnn.schema.names))
    return found, groups | {"log_likelihood": found.group()}


def _pieces(samples: "Samples", data: Any, seed: int | None, replicate: bool) -> list[_Piece]:
    bnn = samples.bnn
    with start_run(bnn, data, batch_size=_BATCH_SIZE, seed=seed, device=bnn.device) as whole:
        _check_room(whole, samples.chains * samples.draws, replicate)
        run = past_trunk(whole, samples._mode)
        return [_piece(samples, run, rows, replicate) for rows in run.batches.in_bounded_pieces()]


def _check_room(run: Run, draws: int, replicate: bool) -> None:
    targets = next(run.batches.in_order()).y[0].numel() // (1 + run.batches.rows.weighted)
    copies = _COPIES_OF_TERMS + replicate * _COPIES_OF_TARGETS * targets
    what = "The log-likelihoods and replicated targets" if replicate else "The log-likelihoods"
    require_memory(
        8 * draws * run.num_rows * copies,
        torch.device("cpu"),
        f"{what} of {run.num_rows:,} rows under {draws:,} draws",
        "Pass fewer rows." if replicate else "Score held-out rows with bk.evaluate.",
    )


def _piece(samples: "Samples", run: Run, batch: Batch, replicate: bool) -> _Piece:
    bnn, count, rows = samples.bnn, samples.chains * samples.draws, len(batch.y)

    def outputs_of(draw: Draw, piece: Batch) -> Tensor:
        x = map_inputs(Tensor.clone, piece.x)
        return run.bnn.network(draw.weights, x, samples._mode, draw.statistics)

    def terms_of(draw: Draw, piece: Batch) -> Tensor:
        terms = bnn.pointwise(outputs_of(draw, piece), piece.y, draw.weights)
        return terms.reshape(rows, -1).sum(1)

    def over(function: Any) -> Any:
        draws = Lookup(range(count), samples._draw, samples._block)
        return over_draws(bnn, function, draws, count, [batch])

    first = samples._draw(0)
    outputs = outputs_of(first, batch)
    law = bnn.likelihood.law(outputs, *bnn.likelihood_values(first.weights))
    y, given = bnn.unpack(batch.y, outputs.shape)
    given = per_term(torch.ones_like(y) if given is None else given, len(law.batch_shape))
    weights = given.reshape(*given.shape, *[1] * (y.ndim - given.ndim)).expand(y.shape)
    weights = weights.reshape(rows, -1).cpu()
    terms = torch.cat([values.cpu() for *_, values in over(terms_of)])
    try:
        replicates = [
            _replicated(bnn, block, values).cpu()[:, weights > 0]
            for _, block, _, values in (over(outputs_of) if replicate else ())
        ]
    except NotImplementedError:
        replicates = []
    try:
        is_discrete = bool(law.support and law.support.is_discrete)
    except NotImplementedError:
        is_discrete = False
    joined = torch.cat(replicates) if replicates else None
    return _Piece(terms, y.cpu(), weights, joined, is_discrete)


def _replicated(bnn: BNN, block: Draw, outputs: Tensor) -> Tensor:
    """One y for each of a block's draws, as [draws, rows, targets]."""
    shape = bnn.likelihood.target_shape(outputs.shape[1:])
    sites = [
        site.view(len(site), *[1] * (len(shape) - 1), -1).expand(len(site), *shape).flatten(0, 1)
        for site in bnn.likelihood_values(block.weights)
    ]
    y = bnn.likelihood.law(outputs.flatten(0, 1), *sites).sample()
    return y.reshape(*outputs.shape[:2], -1)


def _joined(samples: "Samples", pieces: list[_Piece]) -> Pointwise:
    is_kept = torch.cat([(piece.weights > 0).any(1) for piece in pieces]).numpy()
    terms = torch.cat([piece.terms for piece in pieces], 1).numpy()[:, is_kept]
    terms = terms - _TIE_BREAK * np.random.default_rng(0).random((len(terms), 1))
    has_weights = any(bool(((p.weights != 0) & (p.weights != 1)).any()) for p in pieces)
    by_chain = terms.reshape(samples.chains, samples.draws, -1)
    return Pointwise(by_chain, np.flatnonzero(is_kept), len(is_kept), has_weights)


def _coordinates(bnn: BNN, pieces: list[_Piece]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dimensions of y, and further coordinates along them.

    Rows that are partly masked, or of several lengths, leave one flat list of the targets that
    count. NaN in their place would upset ArviZ's predictive checks.
    """
    masks = [(piece.weights > 0).numpy() for piece in pieces]
    is_ragged = len({piece.y.shape[1:] for piece in pieces}) > 1
    if is_ragged or any((mask.any(1) != mask.all(1)).any() for mask in masks):
        firsts = np.cumsum([0, *map(len, masks[:-1])])
        each = [np.argwhere(mask) + np.array([n, 0]) for mask, n in zip(masks, firsts, strict=True)]
        rows, places = np.concatenate(each).T
        extra = {"target_row": ("target", rows), "target_place": ("target", places)}
        return {"target": np.arange(len(rows))}, extra
    dims: dict[str, Any] = {"row": np.flatnonzero(np.concatenate(masks).any(1))}
    sizes = [size for size in pieces[0].y.shape[1:] if size != 1]
    names = bnn.schema.names if bnn.likelihood.task == "regression" else None
    if names and sizes == [len(names)]:
        return dims | {"column": list(map(str, names))}, {}
    return dims | {f"y_dim_{i}": np.arange(size) for i, size in enumerate(sizes)}, {}
