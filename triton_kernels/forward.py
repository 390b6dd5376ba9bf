"""The forward kernel. A program holds one tile of query tokens and streams documents past it.

For all pairs the tile holds several queries, which share each document tile. For listed pairs it
holds one.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.addressing import (
    are_real,
    document_id,
    locate,
    program_work,
    query_tile,
    real_extent,
    row_starts,
    weighted,
)
from lateops.triton_kernels.arguments import Pairing, Settings, SideArguments, nan_unless, size
from lateops.triton_kernels.folds import Fold
from lateops.triton_kernels.products import Held, hold_queries, similarities


class Outputs(NamedTuple):
    scores: Any  # [chunks, Nq, slots, width]
    token_values: Any
    winners: Any


@triton.jit
def fold_rows(
    state: tl.tuple,
    q: SideArguments,
    held: tl.tuple,
    d: SideArguments,
    document: tl.tuple,
    fold: Fold,
    settings: Settings,
    CONST: tl.constexpr,
    HOLES: tl.constexpr,
) -> tl.tuple:
    """The main loop, over a document's rows from `first` to `end`.

    Masking costs as much as a maximum does. Where a fold allows, the first row stands in for those
    that are not real instead.
    """
    start, token, first, end = document
    # A loop from `first` would make Triton 3.8 and later load element by element.
    for step in range(0, end - first, CONST.columns):
        columns = first + step + tl.arange(0, CONST.columns)
        inside = columns < end
        if fold.ignores_repeats:
            real = are_real(d, token, columns, inside) if HOLES else inside
            columns, inside = tl.where(real, columns, first), tl.full([CONST.columns], 1, tl.int1)
        s = similarities(q, held, d, row_starts(d, start, columns), token + columns, inside, CONST)[
            0
        ]
        if d.scale is not None and CONST.product == tl.int8:
            s = s * held.scales[:, None] * tl.load(d.scale + token + columns, inside, 0.0)[None, :]
        if not fold.ignores_repeats:  # a masked row was loaded, but only reached its own column
            s = tl.where(are_real(d, token, columns, inside)[None, :], s, float("-inf"))
        # They are only loaded if the fold uses them.
        signs = weighted(d, token + columns, inside, tl.full([CONST.columns], 1, tl.float32))
        state = fold.update(state, s, first + step, signs, settings, CONST)
    return state


@triton.jit
def forward_kernel(
    q: SideArguments,
    d: SideArguments,
    pairing: Pairing,
    fold: Fold,
    settings: Settings,
    out: Outputs,
    CONST: tl.constexpr,
) -> None:
    first_query, chunk, first_slot, end_slot = program_work(pairing)
    queries, positions, starts, tokens, has_entry, real, q_valid = query_tile(
        q, pairing, first_query, chunk, CONST
    )
    held = hold_queries(q, starts, tokens, real, CONST)
    weights = weighted(q, tokens, real, tl.full([CONST.rows], 1, tl.float32))
    if q.scale is not None and CONST.product == tl.int8:
        held = Held(starts, tokens, real, held.rows, tl.load(q.scale + tokens, real, 0.0))
    members = (queries - first_query).to(tl.int32)
    first_entries = queries * size(pairing.slots) * size(q.length) + positions

    outputs = tl.arange(0, CONST.most_queries)
    is_output = (outputs < size(pairing.queries_per_tile)) & (first_query + outputs < size(q.items))
    output_valid = locate(q, first_query + outputs)[3]
    first_scores = (chunk * size(q.items) + first_query + outputs) * size(pairing.slots)

    for slot in range(first_slot, end_slot):
        start, token, length, d_valid = locate(
            d, document_id(pairing, first_query, slot, end_slot > 0)
        )
        first, end, holes = real_extent(d, token, length)
        state, rest = fold.start(CONST), first
        if d.mask is not None and fold.ignores_repeats:
            # Only one of the two loops runs. In branches, each would get shared memory of its own.
            rest = tl.where(holes, end, first)
            state = fold_rows(
                state, q, held, d, (start, token, first, rest), fold, settings, CONST, True
            )
        state = fold_rows(
            state, q, held, d, (start, token, rest, end), fold, settings, CONST, False
        )

        has_values = (first < end) | fold.scores_empty_documents
        counted = (real & has_values) != 0  # Triton 3.9's interpreter would make integers of it
        entries = first_entries + slot * size(q.length)
        sign = tl.full([CONST.rows], 1, tl.float32)
        if fold.winner is not None:
            winner = fold.winner(state, CONST)  # which may have been a stand-in
            winner = tl.where(are_real(d, token, winner, counted & (winner < end)), winner, first)
            winner = tl.where(counted, winner, -1)
            sign = weighted(d, token + winner, counted, sign)
            if out.winners is not None:
                tl.store(out.winners + entries, winner.to(tl.int16), has_entry)
        for k in range(CONST.width):
            value = tl.where(counted, fold.value(state, k, weights, settings, CONST) * sign, 0.0)
            if out.token_values is not None:
                kept = nan_unless(q_valid & d_valid, value)
                tl.store(out.token_values + entries * CONST.width + k, kept, has_entry)
            if out.scores is not None:
                terms = tl.where(real, weights * fold.term(value, settings), 0.0)
                sums = tl.sum(
                    tl.where(members[:, None] == outputs[None, :], terms[:, None], 0.0), 0
                )
                sums = tl.where(has_values, sums, tl.where(chunk == 0, settings.empty_score, 0.0))
                sums = nan_unless(output_valid & d_valid, sums)
                tl.store(out.scores + (first_scores + slot) * CONST.width + k, sums, is_output)
