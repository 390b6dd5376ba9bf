"""The backward kernels. Every gradient row has one owner and a fixed order, so no atomics."""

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
    weighted,
)
from lateops.triton_kernels.arguments import Pairing, Settings, SideArguments, size
from lateops.triton_kernels.finish import Outputs, finish_rows
from lateops.triton_kernels.folds import Fold
from lateops.triton_kernels.products import (
    add_weighted_rows,
    hold_queries,
    inverse_norms,
    row_scales,
    similarities,
    squared_norms,
)


class Saved(NamedTuple):
    upstream: Any  # the max: per pair. The dense folds: per token value.
    token_values: Any
    winners: Any


@triton.jit
def _load_winners(saved: Saved, entries: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(saved.winners + entries, wanted, -1).to(tl.int32) & 0xFFFF


@triton.jit
def _store_sums(
    sums_out: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    columns: tl.tensor,
    sums: tl.tensor,
    CONST: tl.constexpr,
) -> None:
    pointers = sums_out + rows[:, None] * CONST.dim + columns[None, :]
    tl.store(pointers, sums, real[:, None] & (columns < CONST.dim)[None, :])


@triton.jit
def sparse_query_kernel(
    q: SideArguments,
    d: SideArguments,
    pairing: Pairing,
    saved: Saved,
    out: Outputs,
    CONST: tl.constexpr,
    SLOTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One query token gathers the rows that it matched."""
    program = tl.program_id(0).to(tl.int64)
    query, position = program // size(q.length), program % size(q.length)
    sums = tl.zeros([SLOTS, DEPTH], tl.float32)
    for first_slot in range(0, size(pairing.slots), SLOTS):
        slots = first_slot + tl.arange(0, SLOTS)
        live, pairs = slots < size(pairing.slots), query * size(pairing.slots) + slots
        d_start, d_token, d_length, _ = locate(d, document_id(pairing, query, slots, live))
        winners = _load_winners(saved, pairs * size(q.length) + position, live)
        matched = winners < d_length
        rows = load_rows(
            d,
            row_starts(d, d_start, winners),
            d_token + winners,
            matched,
            0,
            DEPTH,
            CONST,
        )
        factors = weighted(
            d, d_token + winners, matched, tl.load(saved.upstream + pairs, matched, 0.0)
        )
        if CONST.normalize:
            factors *= inverse_norms(squared_norms(rows))
        sums += factors[:, None] * rows.to(tl.float32)

    start, token, length, _ = locate(q, query)
    positions = position + tl.arange(0, 1)
    starts, total = row_starts(q, start, positions), tl.sum(sums, 0)[None, :]
    finish_rows(q, starts, token + positions, positions < length, total, out, CONST)


@triton.jit
def dense_query_kernel(
    q: SideArguments,
    d: SideArguments,
    pairing: Pairing,
    fold: Fold,
    settings: Settings,
    saved: Saved,
    sums_out: tl.tensor,  # [slices of the slots, tokens, D]
    parameters_out: tl.tensor,  # [programs, 2, padded_width]
    CONST: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A query tile sums over a slice of its documents, for DEPTH of the columns."""
    first_query, chunk, first_slot, end_slot = program_work(pairing)
    queries, positions, starts, tokens, _, real, _ = query_tile(
        q, pairing, first_query, chunk, CONST
    )
    held = hold_queries(q, starts, tokens, real, CONST)
    columns = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    sums = tl.zeros([CONST.rows, DEPTH], tl.float32)
    nothing = tl.zeros([CONST.rows, CONST.padded_width], tl.float32)
    parameters = (nothing, nothing)

    for slot in range(first_slot, end_slot):
        start, token, length, _valid = locate(
            d, document_id(pairing, first_query, slot, end_slot > 0)
        )
        first, end, _holes = real_extent(d, token, length)
        entries = (queries * size(pairing.slots) + slot) * size(q.length) + positions
        for step in range(0, end - first, CONST.columns):
            d_positions = first + step + tl.arange(0, CONST.columns)
            d_starts, d_tokens = row_starts(d, start, d_positions), token + d_positions
            d_real = are_real(d, token, d_positions, d_positions < end)
            s, d_scales = similarities(q, held, d, d_starts, d_tokens, d_real, CONST)
            s = tl.where(real[:, None] & d_real[None, :], s, float("-inf"))
            slopes, updated = fold.slopes(
                s, saved.upstream, saved.token_values, entries, real, parameters, settings, CONST
            )
            if parameters_out is not None:
                parameters = updated
            if sums_out is not None:
                rows = load_rows(
                    d, d_starts, d_tokens, d_real, tl.program_id(1) * DEPTH, DEPTH, CONST
                )
                sums = add_weighted_rows(slopes * d_scales[None, :], rows, sums, CONST)

    if sums_out is not None:
        part = first_slot // size(pairing.slots_per_program)
        _store_sums(sums_out, part * size(q.tokens) + tokens, real, columns, sums, CONST)
    if parameters_out is not None and tl.program_id(1) == 0:
        kernels = tl.arange(0, CONST.padded_width)
        mine = parameters_out + tl.program_id(0).to(tl.int64) * 2 * CONST.padded_width + kernels
        tl.store(mine, tl.sum(parameters[0], 0))
        tl.store(mine + CONST.padded_width, tl.sum(parameters[1], 0))


@triton.jit
def document_kernel(
    q: SideArguments,
    d: SideArguments,
    pairing: Pairing,
    fold: Fold,
    settings: Settings,
    saved: Saved,
    pair_order: tl.tensor,
    pair_starts: tl.tensor,
    sums_out: tl.tensor,  # [tokens, D]; None when DEPTH covers D, and rows are finished here
    out: Outputs,
    CONST: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A block of one document's rows sums over its queries, for DEPTH of the columns.

    For the max, the weights of that sum are one-hot, and tensor cores do the scatter.
    """
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(size(d.length), CONST.columns)
    document = program // blocks
    start, token, length, _ = locate(d, document)
    first_position = (program % blocks).to(tl.int32) * CONST.columns
    d_positions = first_position + tl.arange(0, CONST.columns)
    d_starts, d_tokens = row_starts(d, start, d_positions), token + d_positions
    d_real = are_real(d, token, d_positions, d_positions < length)
    columns = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)

    # Without candidates a document is in one column of the pairs: all of it, or its one entry.
    chunks, slots = size(pairing.chunks).to(tl.int32), size(pairing.slots)
    if pair_order is None:
        visits = tl.where(size(pairing.slot_step) == 0, size(pairing.tiles), chunks)
        own_query = tl.where(size(pairing.slot_step) == 0, 0, document // slots)
    else:
        first_visit = tl.load(pair_starts + document)
        visits = (tl.load(pair_starts + document + 1) - first_visit) * chunks
    visits = tl.where(tl.max(d_real.to(tl.int32), 0) > 0, visits, 0).to(tl.int32)

    sums = tl.zeros([CONST.columns, DEPTH], tl.float32)
    for visit in range(visits):
        group, chunk = visit // chunks, visit % chunks
        if pair_order is None:
            later = group * size(pairing.queries_per_tile)
            first_query, pair = own_query + later, document + later * slots
        else:
            pair = tl.load(pair_order + first_visit + group)
            first_query = pair // slots
        queries, positions, starts, tokens, _entry, real, _valid = query_tile(
            q, pairing, first_query, chunk, CONST
        )
        pairs = pair + (queries - first_query) * slots
        entries = pairs * size(q.length) + positions
        if fold.slopes is None:
            # Most query tokens won in another block, and their rows need not be loaded.
            winners = _load_winners(saved, entries, real) - first_position
            real = (winners >= 0) & (winners < tl.minimum(length - first_position, CONST.columns))
            factors = weighted(q, tokens, real, tl.load(saved.upstream + pairs, real, 0.0))
            factors *= row_scales(q, starts, tokens, real, CONST)
            won = tl.arange(0, CONST.columns)[:, None] == winners[None, :]
            weights = tl.where(won, factors[None, :], 0.0)
        else:
            held = hold_queries(q, starts, tokens, real, CONST)
            s = similarities(q, held, d, d_starts, d_tokens, d_real, CONST)[0]
            s = tl.where(real[:, None] & d_real[None, :], s, float("-inf"))
            nothing = tl.zeros([CONST.rows, CONST.padded_width], tl.float32)
            slopes = fold.slopes(
                s,
                saved.upstream,
                saved.token_values,
                entries,
                real,
                (nothing, nothing),
                settings,
                CONST,
            )[0]
            weights = tl.trans(slopes * held.scales[:, None])
        sums = add_weighted_rows(
            weights,
            load_rows(q, starts, tokens, real, tl.program_id(1) * DEPTH, DEPTH, CONST),
            sums,
            CONST,
        )

    if sums_out is None:
        finish_rows(d, d_starts, d_tokens, d_positions < length, sums, out, CONST)
    else:
        _store_sums(sums_out, d_tokens, d_real, columns, sums, CONST)
