"""Parts of a side's documents: by range, by id, and on another device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lateops.arguments import offsets_of
from lateops.problem import Side

CHUNK_SCORES = 1 << 20


def chunks(documents: int, queries: int, most: int | None = None) -> Iterator[tuple[int, int]]:
    """Ranges that cover the documents. There is always one, so that results get their shape."""
    step = max(min(CHUNK_SCORES // max(queries, 1), most or CHUNK_SCORES), 1)
    for begin in range(0, max(documents, 1), step):
        yield begin, min(begin + step, documents)


def sliced(side: Side, begin: int, end: int) -> Side:
    """Items [begin, end) as a side of their own, without copying rows. Offsets must be valid."""
    if end - begin == side.size:
        return side
    values, offsets, mask, weight, length, items, scale = side
    rows = slice(begin, end)
    if offsets is not None:
        rows = slice(int(offsets[begin]), int(offsets[end]))
        offsets = offsets[begin : end + 1] - rows.start
    mask, weight, scale = (None if t is None else t[rows] for t in (mask, weight, scale))
    return Side(values[rows], offsets, mask, weight, length, items and items[begin:end], scale)


def gathered(d: Side, ids: Tensor) -> tuple[Side, Tensor]:
    """A copy of just the listed documents of a packed side, and their ids in it."""
    assert d.offsets is not None
    kept = ids[ids >= 0].unique()
    renumbered = torch.searchsorted(kept, ids).where(ids >= 0, -1)
    kept = kept.to(d.offsets.device)
    starts, lengths = d.offsets[kept], d.offsets[kept + 1] - d.offsets[kept]
    offsets = offsets_of(lengths)
    rows = (starts - offsets[:-1]).repeat_interleave(lengths)
    rows += torch.arange(len(rows), device=rows.device)
    weight, scale = (None if t is None else t[rows] for t in (d.weight, d.scale))
    return Side(d.values[rows], offsets, None, weight, d.length, None, scale), renumbered


def must_move(d: Side, like: Tensor) -> bool:
    return d.values.device != like.device or (d.scale is None and d.values.dtype is not like.dtype)


def moved(d: Side, like: Tensor) -> Side:
    """An unmasked side on the queries' device, and unless it holds codes, in their dtype."""
    if not must_move(d, like):
        return d
    tables = (d.offsets, d.weight, d.scale)
    offsets, weight, scale = (None if t is None else t.to(like.device) for t in tables)
    values = d.values.to(like.device, like.dtype if scale is None else None)
    return Side(values, offsets, None, weight, d.length, None, scale)
