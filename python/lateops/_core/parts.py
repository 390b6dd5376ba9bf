"""Parts of a side or a problem: by range, by id, and in another codec."""

from typing import Any

import torch
from torch import Tensor

from lateops._core.codecs import BITS, INT8, NO_TABLES, Codec
from lateops._core.padding import Tokens, taken, tokens_of
from lateops._core.problem import Pairing, Problem, Side
from lateops._core.rows import PackedRows, PaddedRows, Rows, TableRows, with_values


def sliced(side: Side, begin: int, end: int) -> Side:
    """Items [begin, end) as a side of their own. It copies no rows, and never waits for the GPU.

    Packed rows keep all their values, and only narrow their offsets. A 4-D side cannot be sliced.
    """
    rows, count = side.rows, end - begin
    if count == rows.count:
        return side
    if isinstance(rows, PackedRows):
        return side._replace(rows=rows._replace(offsets=rows.offsets[begin : end + 1], count=count))
    part: Rows
    if isinstance(rows, PaddedRows):
        tokens, part = slice(begin, end), PaddedRows(rows.values[begin:end], count, rows.length)
    else:
        tokens = slice(int(rows.offsets[begin]), int(rows.offsets[end]))
        part = rows._replace(
            items=rows.items[begin:end],
            offsets=rows.offsets[begin : end + 1] - tokens.start,
            count=count,
            tokens=tokens.stop - tokens.start,
            addresses=None if rows.addresses is None else rows.addresses[begin:end],
        )
    mask, weight = (None if t is None else t[tokens] for t in (side.mask, side.weight))
    return Side(part, side.codec, mask, weight, side.tables.of_tokens(tokens))


def picked(side: Side, ids: Tensor) -> tuple[Side, Tokens]:
    """A padded and masked copy of the items `ids`, `[n]`, and where its tokens came from.

    Tokens keep their positions. Only a table makes it wait for the GPU.
    """
    rows, tokens = side.rows, tokens_of(side.rows, ids)
    index: Any = tokens.numbers
    if isinstance(rows, TableRows):
        values = rows.like.new_zeros(len(ids), rows.length, rows.like.shape[-1])
        for place, item in enumerate(ids.tolist()):
            if 0 <= item < rows.count:
                found = rows.items[item]
                values[place, : len(found)] = found
    elif isinstance(rows, PackedRows) or not rows.count:
        values = taken(rows.values.flatten(0, -2), tokens)
    else:
        known = ids.clamp(0, rows.count - 1)
        group = rows.values.shape[1]
        index = known if rows.values.ndim == 3 else (known // group, known % group)
        values = rows.values[index]
    mask = tokens.inside
    mask = mask if side.mask is None else mask & taken(side.mask.flatten(), tokens)
    weight = None if side.weight is None else taken(side.weight.flatten(), tokens)
    tables = side.tables.of_tokens(index) if rows.token_shape[0] else NO_TABLES
    part = PaddedRows(values, ids.shape[0], rows.length)
    return Side(part, side.codec, mask, weight, tables), tokens


def document_ids(problem: Problem) -> Tensor:
    """The documents that the queries meet: `[Nq, slots]` if listed, and `[1, slots]` if not."""
    listed, slots, candidates = problem.pairing
    if candidates is not None:
        return candidates if listed else candidates[None]
    groups = problem.q.rows.count if listed else 1
    return torch.arange(groups * slots, device=problem.q.values.device).view(groups, slots)


def meeting(problem: Problem, ids: Tensor) -> Problem:
    """The problem over a copy of just the documents `ids`, shaped as `document_ids` gives them."""
    d, tokens = picked(problem.d, ids.flatten())
    # An id out of range stays so, and an empty document needs none: its mask is all clear.
    places = torch.arange(ids.numel(), device=ids.device).where(tokens.valid, -2)
    listed = problem.pairing.listed
    pairing = Pairing(listed, ids.shape[1], places.view(ids.shape) if listed else places)
    return problem._replace(d=d, pairing=pairing)


def converted(side: Side, problem: Problem) -> Side:
    """The side in one tensor, in a codec that holds the problem's product as it is."""
    side = side.joined()
    codec: Codec = INT8 if problem.product is BITS else problem.product
    if side.codec is codec:
        return side
    tables, kept = (NO_TABLES, side.tables) if codec.is_integer else (side.tables, NO_TABLES)
    values = side.codec.decode(side.values, tables, problem.dim, codec.dtype)
    rows = with_values(side.rows, values)
    return Side(rows, codec, side.mask, side.weight, kept)
