"""What a net is called with: one tensor, or a dict of tensors passed as keywords."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from bnnkit.data.arrays import as_tensor, check_finite, in_column_order, padded
from bnnkit.torch_internals import pytree

Inputs = Tensor | dict[str, Tensor]

_PIECE_ELEMENTS = 2**19
_PIECE_ROWS = 4096
_TOKEN_ELEMENTS = 256  # An index turns into a whole embedding.


@dataclass(frozen=True, eq=False)
class Graph:
    """Inputs that the net needs whole, such as the features of all nodes and `edge_index`."""

    tensors: dict[str, Tensor]
    size: int  # the number of nodes, for each of which the net returns a row


class Nodes(dict[str, Tensor]):
    """Some of a graph's nodes, as {"nodes": indices}. The net runs on all, and these are picked."""

    def __init__(self, nodes: Tensor, graph: Graph) -> None:
        super().__init__(nodes=nodes)
        self.graph = graph

    def pick(self, outputs: Tensor) -> Tensor:
        if outputs.shape[:1] != (self.graph.size,):
            raise ValueError(
                f"For {self.graph.size} nodes the net returns shape {tuple(outputs.shape)}. It "
                'must return a row per node, and the nodes\' features must be "x" or come first'
            )
        return outputs[self["nodes"]]


pytree.register_pytree_node(
    Nodes, lambda x: ([x["nodes"]], x.graph), lambda leaves, graph: Nodes(next(iter(leaves)), graph)
)


class Ragged(list[Inputs]):
    """Batches that cannot be joined, since each is padded to its own length."""

    source: Any  # the rows that they were read from


def as_inputs(x: Any, columns: tuple[str, ...] | None = None) -> Inputs:
    """As `as_rows`, but a dict whose entries are not all per row is a graph of nodes."""
    if isinstance(x, Nodes):
        return x
    if isinstance(x, Mapping) and len(x) > 1:
        tensors = {
            key: value if _is_sparse(value) else as_tensor(value, f"x[{key!r}]")
            for key, value in x.items()
        }
        if size := _nodes_if_graph(tensors):
            return Nodes(torch.arange(size), Graph(tensors, size))
    return as_rows(x, columns)


def as_rows(x: Any, columns: tuple[str, ...] | None = None) -> Inputs:
    """Tensors with the same, non-zero number of rows. `columns` orders those of a DataFrame."""
    if isinstance(x, tuple) and x and hasattr(x[0], "shape"):
        raise TypeError(
            f"x is a tuple of {len(x)} arrays. Pass the inputs alone, and several inputs as a "
            "dict, {argument name: array}."
        )
    if isinstance(x, DataLoader | Dataset):
        raise TypeError(
            f"x is a {type(x).__name__}. Pass the inputs alone, as an array or one batch at a "
            "time. bk.diagnose(posterior, data).metrics scores a whole Dataset or DataLoader."
        )
    inputs: Inputs
    if isinstance(x, Mapping):
        inputs = {key: _with_rows(value, f"x[{key!r}]") for key, value in x.items()}
    else:
        inputs = _with_rows(in_column_order(x, columns, "x"), "x")
    lengths = {name: len(tensor) for name, tensor in named_inputs(inputs).items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"The inputs must have the same number of rows, got {lengths}.")
    if count_rows(inputs) == 0:
        raise ValueError("x has no rows. Pass at least one.")
    return inputs


def named_inputs(x: Inputs) -> dict[str, Tensor]:
    """Each tensor under the name that messages give it."""
    return {"x": x} if isinstance(x, Tensor) else {f"x[{key!r}]": t for key, t in x.items()}


def map_inputs(function: Callable[[Tensor], Tensor], x: Inputs) -> Inputs:
    if isinstance(x, Nodes):
        return Nodes(function(x["nodes"]), x.graph)
    return function(x) if isinstance(x, Tensor) else {key: function(t) for key, t in x.items()}


def count_rows(x: Inputs) -> int:
    return len(x if isinstance(x, Tensor) else next(iter(x.values())))


def row_shapes(x: Inputs) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape[1:] for tensor in named_inputs(x).values())


def slice_rows(x: Inputs, start: int, stop: int) -> Inputs:
    return map_inputs(lambda tensor: tensor[start:stop], x)


def take_rows(x: Inputs, rows: Sequence[int]) -> Inputs:
    """A copy of a few rows. The count starts again past the last."""
    return map_inputs(lambda tensor: torch.stack([tensor[row % len(tensor)] for row in rows]), x)


def join_rows(pieces: list[Any]) -> Inputs:
    if isinstance(pieces[0], Tensor):
        return padded(pieces)
    return {key: padded([piece[key] for piece in pieces]) for key in pieces[0]}


def in_pieces(x: Inputs) -> Iterator[tuple[slice, Inputs]]:
    """Runs of rows, small enough that a net's activations take bounded memory."""
    if isinstance(x, Nodes):  # Fewer would cost just as much.
        yield slice(0, count_rows(x)), x
        return
    per_row = sum(
        tensor[0].numel() * (1 if tensor.is_floating_point() else _TOKEN_ELEMENTS)
        for tensor in named_inputs(x).values()
    )
    rows = min(_PIECE_ROWS, max(1, _PIECE_ELEMENTS // max(1, per_row)))
    for start in range(0, count_rows(x), rows):
        yield slice(start, start + rows), slice_rows(x, start, start + rows)


def check_inputs_finite(x: Inputs, first_row: int = 0) -> None:
    for name, tensor in named_inputs(x.graph.tensors if isinstance(x, Nodes) else x).items():
        values = tensor.to_sparse_coo().coalesce().values() if _is_sparse(tensor) else tensor
        check_finite(values, name, first_row)


def is_of_edges(key: Any) -> bool:
    return str(key).startswith(("edge_index", "adj"))


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout != torch.strided


def _nodes_if_graph(tensors: dict[str, Tensor]) -> int | None:
    """The number of nodes is the length of "x", or else of the first entry that is not of edges."""
    edges = [key for key in tensors if is_of_edges(key)]
    others = [t for key, t in tensors.items() if key not in edges and t.ndim]
    if not others:
        return None
    size = len(tensors["x"] if "x" in tensors and tensors["x"].ndim else others[0])
    is_per_row = all(t.shape[:1] == (size,) and not _is_sparse(t) for t in tensors.values())
    # [rows, 2, edges] or [rows, nodes, nodes] is a graph in each row, and is sliced as usual.
    return size if not is_per_row or any(tensors[key].ndim == 2 for key in edges) else None


def _with_rows(values: Any, name: str) -> Tensor:
    tensor = as_tensor(values, name)
    if tensor.ndim == 0:
        raise ValueError(f"{name} is the single number {tensor.item()}. Give one row per example.")
    return tensor
