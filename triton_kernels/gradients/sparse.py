"""The gradients of the max, from each entry's saved winner.

A query token gathers the rows that it matched. A block of a document's rows first lists the entries
that it won, in a fixed order, and then gathers their query rows. Together the blocks make a stable
bucket sort of the document's entries, which never exists in memory as a whole.
"""

import triton
import triton.language as tl

from lateops.triton_kernels.addressing import document_id, load_rows, locate, row_starts, weighted
from lateops.triton_kernels.arguments import Pairing, SideArguments, size
from lateops.triton_kernels.gradients.finish import Outputs, deliver
from lateops.triton_kernels.gradients.pairs import (
    Notes,
    Saved,
    Visits,
    block_of,
    count_visits,
    visited,
)
from lateops.triton_kernels.gradients.sums import add_packed_rows, packed
from lateops.triton_kernels.products import inverse_norms, squared_norms

# One step of the search for a block's entries looks at SCAN_VISITS winners in each of SCAN_LANES.
SCAN_VISITS = tl.constexpr(8)
SCAN_LANES = tl.constexpr(64)
SCAN = tl.constexpr(SCAN_VISITS.value * SCAN_LANES.value)
LIST = tl.constexpr(2 * SCAN.value)  # the most entries that a program lists before it sums them
DESCRIBED = tl.constexpr(256)  # entries at a time


@triton.jit
def _load_winners(saved: Saved, entries: tl.tensor, live: tl.tensor) -> tl.tensor:
    """65,535, which is past every document's end, stands for none."""
    return tl.load(saved.winners + entries, live, -1).to(tl.int32) & 0xFFFF


@triton.jit
def _load_upstream(
    saved: Saved, pairs: tl.tensor, entries: tl.tensor, live: tl.tensor
) -> tl.tensor:
    return tl.load(saved.upstream + (entries if saved.per_token else pairs), live, 0.0)


@triton.jit
def sparse_query_kernel(
    q: SideArguments,
    d: SideArguments,
    pairing: Pairing,
    saved: Saved,
    notes: Notes,
    out: Outputs,
    CONST: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    SUMS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """TOKENS of one query gather the rows that they matched, from SLOTS documents at a time.

    The threads span SUMS rows, so summing the loaded ones down to that many needs no exchange.
    """
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(size(q.length), TOKENS)
    query, first = program // blocks, (program % blocks).to(tl.int32) * TOKENS
    block = block_of(q, query, first, TOKENS)
    if notes.q_scales is not None:
        own = load_rows(q, block.starts, block.tokens, block.real, 0, DEPTH, CONST)
        tl.store(notes.q_scales + block.tokens, inverse_norms(squared_norms(own)), block.real)

    lanes, slot_count = tl.arange(0, SLOTS * TOKENS), size(pairing.slots).to(tl.int32)
    positions = first + lanes % TOKENS
    # A lane past the query's end has no slot at all.
    own_slots = tl.where(positions < size(q.length), lanes // TOKENS, slot_count)
    own_entries = own_slots.to(tl.int64) * size(q.length) + positions
    sums = tl.zeros([SUMS, DEPTH], tl.float32)
    for first_slot in range(0, slot_count, SLOTS):
        live, first_pair = own_slots < slot_count - first_slot, query * slot_count + first_slot
        entries = first_pair * size(q.length) + own_entries
        winners = _load_winners(saved, entries, live)
        factors = _load_upstream(saved, first_pair + own_slots, entries, live)
        documents = document_id(pairing, query, first_slot + own_slots, live)
        start, token, length, _ = locate(d, documents)
        matched = (winners < length) & (factors != 0)
        rows = load_rows(
            d, row_starts(d, start, winners), token + winners, matched, 0, DEPTH, CONST
        )
        factors = weighted(d, token + winners, matched, tl.where(matched, factors, 0.0))
        if CONST.normalize:
            factors *= inverse_norms(squared_norms(rows))
        terms = factors[:, None] * rows.to(tl.float32)
        sums += tl.sum(tl.reshape(terms, [SLOTS * TOKENS // SUMS, SUMS, DEPTH]), 0)
    sums = tl.sum(tl.reshape(sums, [SUMS // TOKENS, TOKENS, DEPTH]), 0)
    deliver(q, block, 0, sums, 0, out, CONST)


@triton.jit
def _list_entries(
    q: SideArguments,
    pairing: Pairing,
    saved: Saved,
    visits: Visits,
    document: tl.tensor,
    visit_count: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    end_of_list: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tensor:
    """Appends this step's entries whose winner is in the block from `first`. Says how many.

    Each is its visit in 32 bits, its position in 16, and its winner's row in the block in 16.
    """
    lanes = tl.arange(0, SCAN_LANES)[None, :] + step * SCAN_LANES
    length = size(q.length).to(tl.int32)
    positions = lanes % length
    visit = lanes // length * SCAN_VISITS + tl.arange(0, SCAN_VISITS)[:, None]
    live = visit < visit_count
    entries = visited(pairing, visits, document, visit, live)[0] * length + positions
    winners = _load_winners(saved, entries, live)
    won = (winners >= first) & (winners < tl.minimum(first + CONST.columns, 0xFFFF))
    if saved.per_token:
        won = tl.load(saved.upstream + entries, won, 0.0) != 0
    # A lane is one thread, so only the lanes' totals are summed across threads.
    ones = won.to(tl.int32)
    totals = tl.sum(ones, 0, keep_dims=True)
    places = tl.cumsum(totals, 1) - totals + tl.cumsum(ones, 0) - ones
    low = (positions << 16 | winners - first).to(tl.uint32)
    tl.store(end_of_list + places, visit.to(tl.int64) << 32 | low.to(tl.int64), won)
    return tl.sum(tl.sum(totals, 1), 0)


@triton.jit
def _describe_entries(
    q: SideArguments,
    pairing: Pairing,
    saved: Saved,
    notes: Notes,
    visits: Visits,
    document: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    CONST: tl.constexpr,
) -> None:
    """Turns each entry into its block row and factor, and puts its query row in a second list.

    One thread works each out here, where the sum's loop would have every thread do them all.
    """
    for at in range(0, count, DESCRIBED):
        places = at + tl.arange(0, DESCRIBED)
        live = places < count
        entry = tl.load(listed + places, live, 0)
        pairs, queries = visited(pairing, visits, document, entry >> 32, live)
        start, token, length, _valid = locate(q, queries)
        positions = entry >> 16 & 0xFFFF
        real = live & (positions < length)
        factors = _load_upstream(saved, pairs, pairs * size(q.length) + positions, real)
        factors = weighted(q, token + positions, real, factors)
        if CONST.normalize:
            factors *= tl.load(notes.q_scales + token + positions, real, 0.0)
        tl.debug_barrier()  # several threads may have read the entry that is now replaced
        tl.store(
            listed + places, (entry & 0xFFFF) << 32 | packed(factors, CONST).to(tl.int64), live
        )
        # One past the row's start, so that 0 can stand for a row that need not be loaded.
        starts = tl.where(factors != 0, row_starts(q, start, positions) + 1, 0)
        tl.store(listed + LIST + places, starts, live)


@triton.jit
def _add_entries(
    q: SideArguments,
    listed: tl.tensor,
    count: tl.tensor,
    first_column: tl.tensor,
    sums: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tensor:
    """Tensor cores add each row to its winner, at the same cost however many share one."""
    for at in range(0, count, CONST.rows):
        places = at + tl.arange(0, CONST.rows)
        live = places < count
        starts, entry = tl.load(listed + LIST + places, live, 0), tl.load(listed + places, live, 0)
        won = tl.arange(0, CONST.columns)[:, None] == (entry >> 32).to(tl.int32)[None, :]
        factors = tl.where(won, entry.to(tl.uint32)[None, :], 0)
        rows = load_rows(q, starts - 1, None, starts != 0, first_column, sums.shape[1], CONST)
        sums = add_packed_rows(factors, rows, sums, CONST)
    return sums


@triton.jit
def sparse_document_kernel(
    q: SideArguments,
    d: SideArguments,
    pairing: Pairing,
    saved: Saved,
    notes: Notes,
    visits: Visits,
    lists: tl.tensor,  # int64 [programs, 2, LIST]
    out: Outputs,
    CONST: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program takes blocks in turn, for DEPTH of the columns."""
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    listed = lists + (tl.program_id(1) * programs + program) * 2 * LIST
    first_column = tl.program_id(1) * DEPTH
    # First rows win most often, so all the first blocks are shared out before the second ones.
    for work in range(program, size(d.items) * tl.cdiv(size(d.length), CONST.columns), programs):
        document = work % size(d.items)
        first = (work // size(d.items) * CONST.columns).to(tl.int32)
        block = block_of(d, document, first, CONST.columns)
        visit_count = count_visits(q, pairing, visits, document, block)
        lanes = tl.cdiv(visit_count, SCAN_VISITS) * size(q.length)
        steps, count = tl.cdiv(lanes, SCAN_LANES).to(tl.int32), 0
        sums = tl.zeros([CONST.columns, DEPTH], tl.float32)
        for step in range(steps):
            count += _list_entries(
                q, pairing, saved, visits, document, visit_count, first, step, listed + count, CONST
            )
            if (count > LIST - SCAN) | (step == steps - 1):
                tl.debug_barrier()  # each of these lets the threads read what the others wrote
                _describe_entries(q, pairing, saved, notes, visits, document, listed, count, CONST)
                tl.debug_barrier()
                sums = _add_entries(q, listed, count, first_column, sums, CONST)
                tl.debug_barrier()
                count = 0
        deliver(d, block, first_column, sums, 0, out, CONST)
