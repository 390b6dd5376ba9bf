"""What the backward kernels know of each pair, and how a document finds its own pairs."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.addressing import are_real, locate, row_starts
from lateops.triton_kernels.arguments import Pairing, SideArguments, size


class Saved(NamedTuple):
    """An entry is one query token in one pair."""

    upstream: Any  # per entry and value, or for the max per pair unless `per_token`
    winners: Any
    per_token: tl.constexpr


class Notes(NamedTuple):
    """Each is None unless the document kernel needs it.

    Several programs of a query kernel may write one, and then they all write the same.
    """

    q_scales: Any  # each token's inverse norm
    d_scales: Any
    entries: Any  # [entries, the fold's notes]


class Visits(NamedTuple):
    """With candidates, document n is in the pairs `order[starts[n]:starts[n + 1]]`."""

    order: Any
    starts: Any


class RowBlock(NamedTuple):
    """Some rows of one side."""

    starts: Any
    tokens: Any
    inside: Any
    real: Any


@triton.jit
def block_of(
    side: SideArguments, item: tl.tensor, first: tl.tensor, ROWS: tl.constexpr
) -> RowBlock:
    start, token, length, _ = locate(side, item)
    positions = first + tl.arange(0, ROWS)
    real = are_real(side, token, positions, positions < length)
    return RowBlock(row_starts(side, start, positions), token + positions, positions < length, real)


@triton.jit
def count_visits(
    q: SideArguments, pairing: Pairing, visits: Visits, document: tl.tensor, block: RowBlock
) -> tl.tensor:
    """How many pairs the document is in, or 0 if the block has no real row."""
    if visits.order is None:
        count = tl.where(size(pairing.slot_step) == 0, size(q.items), 1)
    else:
        count = tl.load(visits.starts + document + 1) - tl.load(visits.starts + document)
    return tl.where(tl.max(block.real.to(tl.int32), 0) > 0, count, 0).to(tl.int32)


@triton.jit
def visited(
    pairing: Pairing, visits: Visits, document: tl.tensor, visit: tl.tensor, live: tl.tensor
) -> tl.tuple:
    """The pair and the query of one or many of a document's visits."""
    slots = size(pairing.slots)
    if visits.order is None:  # the document is in one column of the pairs, or is one pair
        pair, query = document + visit * slots, document // slots + visit
    else:
        pair = tl.load(visits.order + tl.load(visits.starts + document) + visit, live, 0)
        query = pair // slots
    return pair, query
