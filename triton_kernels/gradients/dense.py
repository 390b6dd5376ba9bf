"""The gradients of the folds that every similarity reaches. Both kernels compute those again.

They multiply tiles of one shape in one order, and the document kernel is handed the norms that the
query kernel used, so both find the very same similarities.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.addressing import (
    are_real,
    document_id,
    load_rows,
    locate,
    program_work,
    query_tile,
    real_extent,
    row_starts,
)
from lateops.triton_kernels.arguments import Pairing, Settings, SideArguments, size
from lateops.triton_kernels.gradients.finish import Outputs, deliver
from lateops.triton_kernels.gradients.pairs import (
    Notes,
    RowBlock,
    Saved,
    Visits,
    block_of,
    count_visits,
    visited,
)
from lateops.triton_kernels.gradients.slopes import Slopes
from lateops.triton_kernels.gradients.sums import add_weighted_rows
from lateops.triton_kernels.products import (
    LONGEST_RUNNING_SUM,
    dot,
    inverse_norms,
    row_scales,
)


class Operand(NamedTuple):
    block: Any
    rows: Any  # only used, and so only loaded, if one product covers D


@triton.jit
def _operand(side: SideArguments, block: RowBlock, CONST: tl.constexpr) -> Operand:
    rows = load_rows(side, block.starts, block.tokens, block.real, 0, CONST.depth, CONST)
    return Operand(block, rows)


@triton.jit
def _columns(
    side: SideArguments,
    operand: Operand,
    first: tl.tensor,
    DEPTH: tl.constexpr,
    CONST: tl.constexpr,
) -> tl.tensor:
    block, rows = operand
    if CONST.dim > CONST.depth:
        rows = load_rows(side, block.starts, block.tokens, block.real, first, DEPTH, CONST)
    return rows


@triton.jit
def _products(
    q: SideArguments, queries: Operand, d: SideArguments, documents: Operand, CONST: tl.constexpr
) -> tl.tensor:
    s = tl.zeros([CONST.rows, CONST.columns], tl.float32)
    for at in range(0, CONST.dim, CONST.depth):
        a = _columns(q, queries, at, CONST.depth, CONST)
        b = tl.trans(_columns(d, documents, at, CONST.depth, CONST))
        if CONST.dim <= LONGEST_RUNNING_SUM:
            s = dot(a, b, s, CONST)
        else:  # an fma, since the compiler would fold a plain sum back into the product
            s = tl.fma(dot(a, b, tl.zeros_like(s), CONST), tl.full(s.shape, 1, tl.float32), s)
    return s


@triton.jit
def _document_scales(d: SideArguments, documents: Operand, CONST: tl.constexpr) -> tl.tensor:
    """Where it can, it takes the diagonal of the rows' products with one another.

    Rows that anything but a product reads lose their conflict-free layout in shared memory.
    """
    block, rows = documents
    if CONST.dim <= CONST.depth and CONST.rows == CONST.columns:
        among = dot(rows, tl.trans(rows), tl.zeros([CONST.rows, CONST.rows], tl.float32), CONST)
        numbers = tl.arange(0, CONST.rows)
        scales = inverse_norms(tl.sum(tl.where(numbers[:, None] == numbers[None, :], among, 0), 0))
    else:
        scales = row_scales(d, block.starts, block.tokens, block.real, CONST)
    return scales


@triton.jit
def _query_block(
    q: SideArguments,
    pairing: Pairing,
    first_query: tl.tensor,
    chunk: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tuple:
    """A tile's rows, and how far each one's entry lies past the first pair's first."""
    queries, positions, starts, tokens, _, real, _ = query_tile(
        q, pairing, first_query, chunk, CONST
    )
    entries = (queries - first_query) * size(pairing.slots) * size(q.length) + positions
    return RowBlock(starts, tokens, real, real), entries


@triton.jit
def dense_query_kernel(
    q: SideArguments,
    d: SideArguments,
    pairing: Pairing,
    fold: Slopes,
    settings: Settings,
    saved: Saved,
    notes: Notes,
    out: Outputs,
    parameters_out: tl.tensor,  # [programs, 2, padded_width]
    CONST: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A query tile sums over a slice of its documents, for DEPTH of the columns."""
    first_query, chunk, first_slot, end_slot = program_work(pairing)
    block, own_entries = _query_block(q, pairing, first_query, chunk, CONST)
    queries = _operand(q, block, CONST)
    shared = fold.prepare(settings, parameters_out is not None, CONST)
    q_scales = row_scales(q, block.starts, block.tokens, block.real, CONST)
    first_column = tl.program_id(1) * DEPTH
    if notes.q_scales is not None:
        tl.store(notes.q_scales + block.tokens, q_scales, block.real)
    sums = tl.zeros([CONST.rows, DEPTH], tl.float32)
    parameters = ()  # type: Any
    if parameters_out is not None:
        nothing = tl.zeros([CONST.padded_width, CONST.columns], tl.float32)
        parameters = (nothing, nothing)

    for slot in range(first_slot, end_slot):
        start, token, length, _ = locate(d, document_id(pairing, first_query, slot, end_slot > 0))
        first, end, holes = real_extent(d, token, length)
        entries = (first_query * size(pairing.slots) + slot) * size(q.length) + own_entries
        state = fold.open(saved, entries, block.real, shared, CONST)
        running = sums if fold.close is None else tl.zeros_like(sums)
        # Only one of the two loops runs. Rows that wait for a mask are not loaded ahead.
        for HOLES in tl.static_range(1 if d.mask is None else 2):
            # A loop from `first` would make Triton 3.8 and later load element by element.
            for step in range(0, tl.where(holes == HOLES, end - first, 0), CONST.columns):
                positions = first + step + tl.arange(0, CONST.columns)
                real = are_real(d, token, positions, positions < end) if HOLES else positions < end
                d_block = RowBlock(row_starts(d, start, positions), token + positions, real, real)
                documents = _operand(d, d_block, CONST)
                s = _products(q, queries, d, documents, CONST)
                if CONST.normalize:
                    d_scales = _document_scales(d, documents, CONST)
                    s = s * q_scales[:, None] * d_scales[None, :]
                    if notes.d_scales is not None:
                        tl.store(notes.d_scales + token + positions, d_scales, real)
                if fold.advance is not None:
                    state, shrink = fold.advance(state, s, real, shared)
                    running *= shrink[:, None]
                slopes, updated = fold.slopes(state, s, real, parameters, shared, CONST)
                if parameters_out is not None:
                    parameters = updated
                if CONST.normalize:
                    slopes *= d_scales[None, :]
                rows = _columns(d, documents, first_column, DEPTH, CONST)
                running = add_weighted_rows(slopes, rows, running, CONST)
        if fold.close is None:
            sums = running
        else:
            sums += running * fold.close(state, notes, entries, block.real)[:, None]

    deliver(q, block, first_column, sums, first_slot // size(pairing.slots_per_program), out, CONST)
    if parameters_out is not None:
        kernels = tl.arange(0, CONST.padded_width)
        mine = parameters_out + tl.program_id(0).to(tl.int64) * 2 * CONST.padded_width + kernels
        tl.store(mine, tl.sum(parameters[0], 1))
        tl.store(mine + CONST.padded_width, tl.sum(parameters[1], 1))


@triton.jit
def dense_document_kernel(
    q: SideArguments,
    d: SideArguments,
    pairing: Pairing,
    fold: Slopes,
    settings: Settings,
    saved: Saved,
    notes: Notes,
    visits: Visits,
    out: Outputs,
    CONST: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A block of one document's rows sums over its queries, for DEPTH of the columns."""
    program, blocks = tl.program_id(0), tl.cdiv(size(d.length), CONST.columns).to(tl.int32)
    document, first_column = (program // blocks).to(tl.int64), tl.program_id(1) * DEPTH
    block = block_of(d, document, program % blocks * CONST.columns, CONST.columns)
    visit_count = count_visits(q, pairing, visits, document, block)
    met = (block.real & (visit_count > 0)) != 0  # Triton 3.9's interpreter makes integers
    documents = _operand(d, RowBlock(block.starts, block.tokens, met, met), CONST)
    shared = fold.prepare(settings, False, CONST)
    if CONST.normalize:
        d_scales = tl.load(notes.d_scales + block.tokens, met, 0.0)

    chunks, together = (
        size(pairing.chunks).to(tl.int32),
        size(pairing.queries_per_tile).to(tl.int32),
    )
    sums = tl.zeros([CONST.columns, DEPTH], tl.float32)
    for tile in range(tl.cdiv(visit_count, together) * chunks):
        pair, query = visited(pairing, visits, document, tile // chunks * together, tile >= 0)
        q_block, own_entries = _query_block(q, pairing, query, tile % chunks, CONST)
        queries, entries = _operand(q, q_block, CONST), pair * size(q.length) + own_entries
        s = _products(q, queries, d, documents, CONST)
        if CONST.normalize:
            q_scales = tl.load(notes.q_scales + q_block.tokens, q_block.real, 0.0)
            s = s * q_scales[:, None] * d_scales[None, :]
        state = fold.recall(saved, notes, entries, q_block.real, shared, CONST)
        slopes = fold.slopes(state, s, block.real, (), shared, CONST)[0]
        if CONST.normalize:
            slopes *= q_scales[:, None]
        rows = _columns(q, queries, first_column, DEPTH, CONST)
        sums = add_weighted_rows(tl.trans(slopes), rows, sums, CONST)
    deliver(d, block, first_column, sums, 0, out, CONST)
