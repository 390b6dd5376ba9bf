"""Arrow lists of token rows as a table on their own buffers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lateops._core.padding import offsets_of
from lateops._core.rows import TableRows
from lateops._input.arrays import from_array
from lateops._input.columns import Column


class _Items(NamedTuple):
    """Some items of one chunk."""

    numbers: Tensor  # all the chunk's elements
    starts: np.ndarray  # among those
    lengths: np.ndarray  # in tokens
    columns: int | None  # None if there is no token to tell


class _Views(Sequence[Tensor]):
    """Makes an item's tensor when it is asked for. The kernels only need its address."""

    def __init__(self, numbers: list[Tensor], places: np.ndarray, columns: int) -> None:
        self.numbers, self.places, self.columns = numbers, places, columns

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Views(self.numbers, self.places[index], self.columns)
        chunk, start, length = self.places[index].tolist()
        return self.numbers[chunk][start : start + length * self.columns].view(length, self.columns)


_PLACE = np.dtype([("chunk", np.int64), ("start", np.int64), ("length", np.int64)])


def read_column(name: str, column: Column, ids: np.ndarray | None) -> TableRows:
    """The items `ids`, by default all. Only the chunks that hold them are looked at.

    W is 0 if there is no token to tell it.
    """
    if column.order is not None:
        ids = (column.order if ids is None else column.order[ids]).astype(np.int64)
    firsts = np.cumsum([0, *map(len, column.chunks)])
    ids = np.arange(firsts[-1]) if ids is None else ids
    by_id = np.argsort(ids, kind="stable")
    cuts = np.searchsorted(ids[by_id], firsts)
    places, addresses = np.zeros(len(ids), _PLACE), np.zeros(len(ids), np.int64)
    found: list[_Items] = []
    for chunk in np.flatnonzero(np.diff(cuts)) if len(ids) else [0]:
        own = by_id[cuts[chunk] : cuts[chunk + 1]]
        items = _read_chunk(name, column.chunks[chunk], ids[own] - firsts[chunk])
        places["chunk"][own], places["start"][own] = len(found), items.starts
        places["length"][own] = items.lengths
        addresses[own] = items.numbers.data_ptr() + items.starts * items.numbers.itemsize
        found.append(items)

    widths = {items.columns for items in found if items.columns is not None}
    if len(widths) > 1:
        raise ValueError(f"every token of {name} must have one D, got {sorted(widths)}")
    like = found[0].numbers.new_empty(0, widths.pop() if widths else 0)
    offsets = offsets_of(torch.from_numpy(places["length"].copy()))
    return TableRows(
        items=_Views([items.numbers for items in found], places, like.shape[1]),
        offsets=offsets,
        count=len(ids),
        length=int(places["length"].max(initial=0)),
        tokens=int(offsets[-1]),
        like=like,
        addresses=torch.from_numpy(addresses),
        row_stride=like.shape[1] * like.itemsize,
    )


def _read_chunk(name: str, chunk: Any, ids: np.ndarray) -> _Items:
    chunk = getattr(chunk, "storage", chunk)  # of an extension type, such as Array2D
    tokens = chunk.values if _is_list(chunk) else None
    tokens = getattr(tokens, "storage", tokens)
    if tokens is None or not _is_list(tokens) or not _is_numbers(tokens.values):
        raise TypeError(f"{name} must be a column of lists of token rows, got {chunk.type}")
    begin, end = _offsets(chunk, ids), _offsets(chunk, ids + 1)
    if chunk.null_count:
        end = np.where(chunk.is_null().to_numpy(zero_copy_only=False)[ids], begin, end)
    starts, numbers = _offsets(tokens, begin), tokens.values
    if _has_nulls(tokens, begin, end) or _has_nulls(numbers, starts, _offsets(tokens, end)):
        raise ValueError(f"{name} has a null token or number; only a whole item may be null")
    return _Items(_as_tensor(numbers), starts, end - begin, _width(name, tokens, begin, end))


def _is_list(array: Any) -> bool:
    return hasattr(array.type, "value_field") and not hasattr(array, "sizes")  # not a list view


def _is_numbers(array: Any) -> bool:
    return str(array.type) in _NUMBERS


_NUMBERS = {"halffloat": "f2", "float": "f4", "double": "f8", "int8": "i1", "uint8": "u1"}
_NUMBERS |= {f"int{8 * size}": f"i{size}" for size in (2, 4, 8)}  # refused later, by their dtype


def _as_tensor(numbers: Any) -> Tensor:
    dtype, memory = np.dtype(_NUMBERS[str(numbers.type)]), numbers.buffers()[1]
    count = numbers.offset + len(numbers)
    return from_array(np.frombuffer(memory or b"", dtype, count)[numbers.offset :])


def _offsets(lists: Any, ids: np.ndarray) -> np.ndarray:
    """Where those lists begin among `lists.values`."""
    if hasattr(lists.type, "list_size"):
        return (lists.offset + ids) * lists.type.list_size
    return _all_offsets(lists)[ids].astype(np.int64)


def _all_offsets(lists: Any) -> np.ndarray:
    # From the buffer, since `lists.offsets` has nulls where the lists do.
    dtype = np.int64 if str(lists.type).startswith("large") else np.int32
    memory = lists.buffers()[1] if len(lists) else bytes(8 * (lists.offset + 1))
    return np.frombuffer(memory, dtype, lists.offset + len(lists) + 1)[lists.offset :]


def _has_nulls(array: Any, begin: np.ndarray, end: np.ndarray) -> bool:
    if not array.null_count:
        return False
    return any(array[a:b].null_count for a, b in zip(begin.tolist(), end.tolist(), strict=True))


def _width(name: str, tokens: Any, begin: np.ndarray, end: np.ndarray) -> int | None:
    if hasattr(tokens.type, "list_size"):
        return tokens.type.list_size
    lengths, offsets = end - begin, _all_offsets(tokens)
    if not lengths.any():
        return None
    if np.array_equal(begin[1:], end[:-1]):
        widths = np.diff(offsets[begin[0] : end[-1] + 1])
    else:
        own = np.repeat(end - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        widths = offsets[own + 1] - offsets[own]
    if widths.min() != widths.max():
        found = [int(widths.min()), int(widths.max())]
        raise ValueError(f"every token of {name} must have one D, got {found}")
    return int(widths[0])
