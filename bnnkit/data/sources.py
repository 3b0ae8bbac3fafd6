"""The forms that `data` may take, reduced to two: a pair of arrays, or rows read on demand."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from bnnkit.checks import listed
from bnnkit.data.arrays import as_pandas, is_pandas, is_reordered
from bnnkit.data.inputs import Inputs, Ragged, as_rows, join_rows, named_inputs, row_shapes
from bnnkit.data.loaders import Plan, rows_of, usable_here, worker_options
from bnnkit.data.weights import joined_targets, with_weights

_TARGET_KEYS = ("y", "label", "labels", "target", "targets")
_SCAN_ROWS = 256
_MOST_JOINED = 2**26  # bytes of a loader's inputs that are predicted at once


@dataclass(frozen=True)
class LazyRows:
    """A map-style dataset, read anew each time so that its random transforms stay random."""

    dataset: Any
    rows: list[int]
    collate: Any = None
    workers: int = 0
    worker_options: tuple[tuple[str, Any], ...] = ()

    def read(self, plan: Iterable[Sequence[int]]) -> Iterator[tuple[Inputs, Any]]:
        """One (x, y) for each list of places in `plan`."""
        return map(_split_batch, self.batches(plan))

    def batches(self, plan: Iterable[Sequence[int]]) -> Iterator[Any]:
        """As they are collated. Reads that overlap take a loader each."""
        loader = self._idle_loaders.pop() if self._idle_loaders else self._new_loader()
        loader.batch_sampler.batches = [[self.rows[place] for place in places] for places in plan]
        try:
            yield from loader
        finally:
            self._idle_loaders.append(loader)

    def scan(self) -> Iterator[tuple[Inputs, Any]]:
        """Every row once, in order."""
        return self.read(self.in_runs(_SCAN_ROWS))

    def in_runs(self, size: int) -> Iterator[range]:
        places = range(len(self.rows))
        return (places[start : start + size] for start in places[::size])

    @cached_property
    def _idle_loaders(self) -> list[Any]:
        return []

    def _new_loader(self) -> Any:
        options = usable_here(self.workers, dict(self.worker_options))
        collate = self.collate or _stacked
        return torch_data.DataLoader(
            self.dataset, batch_sampler=Plan(), collate_fn=collate, **options
        )


def open_data(data: Any) -> tuple[Any, Any] | LazyRows:
    if isinstance(data, torch_data.DataLoader | torch_data.Dataset):
        source = _open_loader(data)
        source.rows.sort()  # The loader's order must not change the posterior.
        if not source.rows:
            raise ValueError("The data has no rows. Pass at least one.")
        dataset, rows = source.dataset, source.rows
        while type(dataset) is torch_data.Subset:  # as from random_split
            rows = [int(dataset.indices[row]) for row in rows]
            dataset = dataset.dataset
        if source.collate is None and type(dataset) is torch_data.TensorDataset:
            return _split_batch([tensor[rows] for tensor in dataset.tensors])
        return source
    if _is_list_of_items(data):
        return _split_batch(_stacked(data))
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        length = f" of length {len(data)}" if isinstance(data, tuple | list) else ""
        raise TypeError(
            "data must be a pair (x, y), a triple (x, y, weights), a list of such pairs, a Dataset "
            f"or a DataLoader, got {type(data).__name__}{length}."
        )
    x, y, *weights = data[0], *map(as_pandas, data[1:])
    if isinstance(x, Ragged):
        return x.source
    if is_pandas(x) and is_reordered(x.index, y):
        raise ValueError(
            "x and y have the same index in different orders, so their rows may not belong "
            "together. Pass y.loc[x.index], or y.to_numpy() to pair them by position."
        )
    return x, with_weights(y, *weights, index=x.index if is_pandas(x) else None)


def held_out(data: Any) -> tuple[Any, Any]:
    """Any form of data as one x to predict on and one y to score against."""
    source = open_data(data)
    if not isinstance(source, LazyRows):
        return source
    inputs, targets = zip(*source.scan(), strict=True)
    if len(set(map(row_shapes, inputs))) == 1:
        return join_rows(list(inputs)), joined_targets(targets)
    ragged = Ragged(inputs)
    ragged.source = source
    return ragged, joined_targets(targets)


def input_chunks(data: Any) -> Iterator[Inputs]:
    """The inputs of a Dataset or a DataLoader, which may lack targets, in chunks of one shape."""
    chunk: list[Inputs] = []
    size = 0
    for batch in _collated(data):
        if isinstance(batch, Mapping):
            x = as_rows({key: value for key, value in batch.items() if key not in _TARGET_KEYS})
        else:
            x = as_rows(batch[0] if isinstance(batch, tuple | list) else batch)
        if chunk and (size > _MOST_JOINED or row_shapes(x) != row_shapes(chunk[0])):
            yield join_rows(chunk)
            chunk, size = [], 0
        chunk.append(x)
        size += sum(tensor.nbytes for tensor in named_inputs(x).values())
    if not chunk:
        raise ValueError("The data has no rows. Pass at least one.")
    yield join_rows(chunk)


def _collated(data: Any) -> Iterable[Any]:
    """All batches, in an order that is the same each time."""
    if isinstance(data, torch_data.IterableDataset):
        return torch_data.DataLoader(data, _SCAN_ROWS, collate_fn=_stacked)
    if not isinstance(data, torch_data.DataLoader):
        return (source := _open_loader(data)).batches(source.in_runs(_SCAN_ROWS))
    if data.batch_sampler is None or isinstance(data.dataset, torch_data.IterableDataset):
        return data
    return (source := _open_loader(data)).batches(source.in_runs(data.batch_size or _SCAN_ROWS))


def _open_loader(data: Any) -> LazyRows:
    dataset = data.dataset if isinstance(data, torch_data.DataLoader) else data
    if isinstance(dataset, torch_data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"{type(dataset).__name__} cannot be indexed or has no length, but each chain needs "
            "its own order of a known number of rows. Pass arrays or a map-style Dataset."
        )
    if dataset is data:
        return LazyRows(dataset, list(range(len(dataset))))
    collate = None if data.collate_fn is torch_data.default_collate else data.collate_fn
    return LazyRows(dataset, rows_of(data), collate, data.num_workers, worker_options(data))


def _is_list_of_items(data: Any) -> bool:
    """A list of two lists is [x, y]. As x is never a tuple, two tuples are two rows."""
    if not isinstance(data, list) or not data:
        return False
    pairs = tuple if len(data) == 2 else tuple | list
    return all(isinstance(item, Mapping) for item in data) or all(
        isinstance(item, pairs) and len(item) in ((2, 3) if isinstance(item, tuple) else (2,))
        for item in data
    )


def _stacked(items: Sequence[Any]) -> Any:
    try:
        return torch_data.default_collate([_with_arrays(item) for item in items])
    except (RuntimeError, TypeError, KeyError) as error:
        raise ValueError(
            f"The items of the data cannot be stacked into a batch ({error}). Each must be one "
            "row, of the same form as the others. To pad them, give a DataLoader a collate_fn."
        ) from error


def _with_arrays(item: Any) -> Any:
    """Lists of numbers as arrays, since torch would stack them with the rows last."""

    def as_field(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _with_arrays(value)
        is_numbers = isinstance(value, list | tuple) and value and not getattr(value[0], "ndim", 0)
        return np.array(value) if is_numbers or is_pandas(value) else value

    if isinstance(item, Mapping):
        return {key: as_field(value) for key, value in item.items()}
    return [as_field(value) for value in item] if isinstance(item, tuple | list) else item


def _could_be_weights(values: Any) -> bool:
    return isinstance(values, Tensor) and (values.is_floating_point() or values.dtype == torch.bool)


def _split_batch(batch: Any) -> tuple[Inputs, Any]:
    if isinstance(batch, Mapping):
        keys = [key for key in _TARGET_KEYS if key in batch]
        if len(keys) != 1:
            raise ValueError(
                f"The batches have the keys {listed(batch)}. Exactly one must be the target, "
                f"named one of {listed(_TARGET_KEYS)}."
            )
        inputs = {key: value for key, value in batch.items() if key != keys[0]}
        return as_rows(inputs), batch[keys[0]]
    # Whole numbers in third place are more often an index or an id than a weight.
    if isinstance(batch, tuple | list) and len(batch) == 3 and _could_be_weights(batch[2]):
        return as_rows(batch[0]), with_weights(batch[1], batch[2])
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError(
            "Each item of the data must be a pair (x, y), (x, y, float weight) or a dict. "
            "Give several inputs as ({argument name: tensor}, y)."
        )
    return as_rows(batch[0]), batch[1]
