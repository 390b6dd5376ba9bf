"""The forward kernel. A program holds one tile of query tokens and streams documents past it.

For all pairs the tile holds several queries, which share each document tile. For listed pairs it
holds one. There is one flat loop over every tile of every document, so its pipeline never drains.
"""

import triton
import triton.language as tl

from lateops.triton_kernels.addressing import program_work, query_tile, row_starts, weighted
from lateops.triton_kernels.arguments import Pairing, Settings, SideArguments, size
from lateops.triton_kernels.forward.folds.policy import Columns, Fold, by_lane
from lateops.triton_kernels.forward.results import (
    Outputs,
    QueryTokens,
    finish_document,
    no_sums,
    store_scores,
)
from lateops.triton_kernels.forward.schedule import make_schedule, step_of
from lateops.triton_kernels.forward.similarities import (
    Rows,
    query_factors,
    resident_queries,
    similarities,
)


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
    queries, q_positions, q_starts, q_tokens, has_entry, q_real, q_valid = query_tile(
        q, pairing, first_query, chunk, CONST
    )
    q_rows = Rows(q_starts, q_tokens, q_real)
    q_slices, q_factors = resident_queries(q, q_rows, CONST), query_factors(q, q_rows, CONST)
    tokens = QueryTokens(
        entries=(queries * size(pairing.slots) + first_slot) * size(q.length) + q_positions,
        has_entry=has_entry,
        real=q_real,
        valid=q_valid,
        weights=weighted(q, q_tokens, q_real, tl.full([CONST.rows], 1, tl.float32)),
    )
    schedule = make_schedule(d, pairing, first_query, first_slot, end_slot, CONST)
    fixed = fold.prepare(q_tokens, q_real, settings, CONST)
    state, sums = fold.start(CONST), no_sums(CONST)

    upcoming = step_of(d, schedule, 0, CONST)
    for number in range(tl.max(schedule.end_step, 0)):
        # The mask is asked for a step early, so that it is there when the rows' addresses need it.
        step, upcoming = upcoming, step_of(d, schedule, number + 1, CONST)
        positions = step.at + tl.arange(0, CONST.columns)
        real = (positions < step.end) & (step.mask != 0)
        # The first real row stands in for those that are not: a maximum then needs no masking.
        positions = tl.where(real, positions, step.first)
        has_rows = tl.zeros_like(positions) < step.end - step.first
        d_rows = Rows(row_starts(d, step.start, positions), step.token + positions, has_rows)
        s = similarities(q, q_rows, q_slices, q_factors, d, d_rows, CONST)

        # The signs are only loaded if the fold uses them.
        signs = weighted(d, d_rows.tokens, has_rows, tl.full([CONST.columns], 1, tl.float32))
        columns = Columns(step.at, real[None, :], signs[None, :])
        state = fold.update(state, by_lane(s, CONST), columns, fixed, settings, CONST)
        if step.at + CONST.columns >= step.end:
            sums = finish_document(
                sums, state, fixed, step, tokens, q, d, fold, settings, out, CONST
            )
            state = fold.start(CONST)

    if out.scores is not None:
        store_scores(
            sums, schedule, first_query, chunk, first_slot, q, pairing, fold, settings, out, CONST
        )
