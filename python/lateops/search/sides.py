"""Parts of a side's documents: by range, by id, and on another device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lateops._core.codecs import CodecTables
from lateops._core.padding import offsets_of
from lateops._core.problem import Side
from lateops._core.rows import PackedRows

CHUNK_SCORES = 1 << 20


def chunks(documents: int, queries: int, most: int | None = None) -> Iterator[tuple[int, int]]:
    """Ranges that cover the documents. There is always one, so that results get their shape."""
    step = max(min(CHUNK_SCORES // max(queries, 1), most or CHUNK_SCORES), 1)
    for begin in range(0, max(documents, 1), step):
        yield begin, min(begin + step, documents)


def gathered(d: Side, ids: Tensor) -> tuple[Side, Tensor]:
    """A copy of just the listed documents of a packed side, and their ids in it."""
    kept = ids[ids >= 0].unique()
    renumbered = torch.searchsorted(kept, ids).where(ids >= 0, -1)
    kept = kept.to(d.values.device)
    starts, lengths = d.rows.offsets[kept], d.rows.offsets.diff()[kept]
    offsets = offsets_of(lengths)
    rows = (starts - offsets[:-1]).repeat_interleave(lengths)
    rows += torch.arange(len(rows), device=rows.device)
    weight = None if d.weight is None else d.weight[rows]
    packed = PackedRows(d.values[rows], offsets, len(kept), d.rows.length)
    return Side(packed, d.codec, None, weight, d.tables.of_tokens(rows)), renumbered


def must_move(d: Side, like: Tensor) -> bool:
    return d.values.device != like.device


def moved(d: Side, like: Tensor) -> Side:
    """An unmasked packed side on the queries' device."""
    if not must_move(d, like):
        return d
    d = gathered(d, torch.arange(d.rows.count))[0]
    values, offsets, weight, *tables = (
        None if t is None else t.to(like.device)
        for t in (d.values, d.rows.offsets, d.weight, *d.tables)
    )
    rows = d.rows._replace(values=values, offsets=offsets)
    return Side(rows, d.codec, None, weight, CodecTables(*tables))
