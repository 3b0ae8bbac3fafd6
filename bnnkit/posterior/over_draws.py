"""One function of many draws: in blocks under `vmap` where that pays, else one by one."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from bnnkit.model.bnn import BNN
from bnnkit.model.network import Weights
from bnnkit.model.watcher import Call, Watcher, tensors_in
from bnnkit.runtime import vmap_fallback

Piece = TypeVar("Piece")

# Values in a block's weights and largest intermediate. On a CPU they should stay in the cache.
_CPU_BLOCK, _GPU_BLOCK = 2**19, 2**24
_SMALLEST_BLOCK = 8  # Below this, vmap's own overhead is more than it saves.
_FEWEST_DRAWS = 16


class Draw(NamedTuple):
    weights: Weights
    statistics: Weights | None = None  # of the norm layers; None keeps the net's own


class Lookup(Iterator[Draw]):
    """The stored draws at `places`. `many` fetches a block far faster than `one` could."""

    def __init__(
        self,
        places: Iterable[int],
        one: Callable[[int], Draw],
        many: Callable[[list[int]], Draw],
    ) -> None:
        self.places, self.one, self.many = deque(places), one, many

    def __next__(self) -> Draw:
        if not self.places:
            raise StopIteration
        return self.one(self.places.popleft())


def over_draws(
    bnn: BNN,
    function: Callable[[Draw, Piece], Tensor],
    draws: Iterable[Draw],
    count: int,
    pieces: Sequence[Piece],
) -> Iterator[tuple[slice, Draw, Piece, Tensor]]:
    """`function(draw, piece)` for each of `count` draws and each piece, largest piece first.

    Yields the places of a block of draws, the block, a piece, and the results with the draws first.
    It goes through `draws` once, and holds one block at a time.
    """
    remaining = iter(draws)
    if isinstance(remaining, Lookup):
        first = remaining.one(remaining.places[0])
    else:
        first = next(remaining)
        remaining = itertools.chain([first], remaining)
    size = _block_size(bnn, function, first, pieces[0]) if count >= _FEWEST_DRAWS else 1
    start = 0
    while start < count:
        length = min(size, count - start)
        block = _take(remaining, length)
        for piece in pieces:
            results = _vectorised(function, block, piece) if size > 1 else None
            is_trial = start == 0 and piece is pieces[0]
            if results is None or (
                is_trial and not agree(results[-1], function(_member(block, -1), piece))
            ):
                size = 1
                results = torch.stack([function(_member(block, i), piece) for i in range(length)])
            yield slice(start, start + length), block, piece, results
        start += length


def stacked(draws: Sequence[Draw]) -> Draw:
    """Several draws as one, with a leading dimension."""

    def stack(groups: list[Weights]) -> Weights:
        return {name: torch.stack([group[name] for group in groups]) for name in groups[0]}

    return Draw(stack([d.weights for d in draws]), stack([d.statistics or {} for d in draws]))


def _block_size(
    bnn: BNN, function: Callable[[Draw, Piece], Tensor], draw: Draw, piece: Piece
) -> int:
    room = _CPU_BLOCK if bnn.device.type == "cpu" else _GPU_BLOCK
    weights = sum(weight.numel() for weight in draw.weights.values())
    if weights * _SMALLEST_BLOCK > room:
        return 1
    sizes = [0]

    def measure(call: Call) -> Any:
        result = call.run()
        sizes.extend(tensor.numel() for tensor in tensors_in(result))
        return result

    with Watcher(measure):
        function(draw, piece)
    size = room // (weights + max(sizes))
    return size if size >= _SMALLEST_BLOCK else 1


def _take(draws: Iterator[Draw], count: int) -> Draw:
    if count == 1:
        return _member(next(draws), None)
    if isinstance(draws, Lookup):
        return draws.many([draws.places.popleft() for _ in range(count)])
    return stacked(list(itertools.islice(draws, count)))


def _member(block: Draw, index: int | None) -> Draw:
    return Draw(*({name: t[index] for name, t in (group or {}).items()} for group in block))


def _vectorised(
    function: Callable[[Draw, Piece], Tensor], block: Draw, piece: Piece
) -> Tensor | None:
    try:
        with vmap_fallback("error"):
            return torch.vmap(lambda draw: function(draw, piece))(block)
    except (RuntimeError, UserWarning):  # The loop does what vmap cannot, such as random nets.
        return None


def agree(result: Tensor, expected: Tensor) -> bool:
    """False for a net with state or randomness outside torch, which vmap reads only once."""
    scale = float(expected.nan_to_num(0.0, 0.0, 0.0).abs().max())
    tolerance = torch.finfo(expected.dtype).eps ** 0.5
    return torch.allclose(result, expected, rtol=0, atol=tolerance * scale)
