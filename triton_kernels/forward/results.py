"""From a document's values to what the kernel stores.

At a document's end, its terms are only summed over granules of eight rows, which a warp does on its
own, and kept. A query's rows are whole granules, and one pass after the loop adds those up for all
documents. Both sums have a fixed order, whichever layout the compiler picks.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.addressing import locate, weighted
from lateops.triton_kernels.arguments import Pairing, Settings, SideArguments, nan_unless, size
from lateops.triton_kernels.forward.folds.policy import Fold
from lateops.triton_kernels.forward.schedule import DOCUMENTS, Schedule, Step, spread

HALVINGS = tl.constexpr(3)
GRANULE = tl.constexpr(8)


class Outputs(NamedTuple):
    scores: Any  # [chunks, Nq, slots, width]
    token_values: Any
    winners: Any


class QueryTokens(NamedTuple):
    """An entry for each of a tile's rows."""

    entries: Any  # its place in the results of the program's first document
    has_entry: Any
    real: Any
    valid: Any
    weights: Any


@triton.jit
def no_sums(CONST: tl.constexpr) -> tl.tensor:
    return tl.zeros([CONST.rows // GRANULE * CONST.padded_width, DOCUMENTS], tl.float32)


@triton.jit
def finish_document(
    sums: tl.tensor,
    state: tl.tuple,
    fixed: tl.tuple,
    step: Step,
    tokens: QueryTokens,
    q: SideArguments,
    d: SideArguments,
    fold: Fold,
    settings: Settings,
    out: Outputs,
    CONST: tl.constexpr,
) -> tl.tensor:
    """Stores its tokens' values and winners, and returns the sums with its own among them."""
    has_values = step.first < step.end
    if fold.scores_empty_documents:
        if not has_values:  # its step's similarities may be a query's NaN
            state = fold.start(CONST)
        has_values = True
    counted = (tokens.real & has_values) != 0  # Triton 3.9's interpreter would make integers of it
    entries = tokens.entries + step.document * size(q.length)
    values = fold.finish(state, fixed, tokens.weights, settings, CONST)
    if fold.winner is not None:
        winner = fold.winner(state, CONST)
        # A stand-in for a masked row can only win among NaNs or by rounding.
        winner = tl.where((winner >= step.first) & (winner < step.end), winner, step.first)
        if d.mask is not None:
            mask = tl.load(d.mask + step.token + winner, winner < step.holes_end, 1)
            winner = tl.where(mask != 0, winner, step.first)
        signs = weighted(d, step.token + winner, counted, tl.full([CONST.rows], 1, tl.float32))
        values *= signs[:, None]
        if out.winners is not None:
            stored = tl.where(counted, winner, -1).to(tl.int16)
            tl.store(out.winners + entries, stored, tokens.has_entry)

    if out.token_values is not None:
        ks = tl.arange(0, CONST.padded_width)[None, :]
        kept = nan_unless(
            (tokens.valid & step.valid)[:, None], tl.where(counted[:, None], values, 0.0)
        )
        wanted = tokens.has_entry[:, None] & (ks < CONST.width)
        tl.store(out.token_values + entries[:, None] * CONST.width + ks, kept, wanted)
    if out.scores is not None:
        terms = tokens.weights[:, None] * fold.term(values, settings)
        terms = tl.where(tokens.real[:, None], terms, 0.0)
        for _ in tl.static_range(HALVINGS):
            terms = tl.sum(tl.reshape(terms, [terms.shape[0] // 2, 2, CONST.padded_width]), 1)
        is_own = tl.arange(0, DOCUMENTS)[None, :] == step.document
        sums = tl.where(is_own, spread(tl.reshape(terms, [terms.numel]))[:, None], sums)
    return sums


@triton.jit
def store_scores(
    sums: tl.tensor,
    schedule: Schedule,
    first_query: tl.tensor,
    chunk: tl.tensor,
    first_slot: tl.tensor,
    q: SideArguments,
    pairing: Pairing,
    fold: Fold,
    settings: Settings,
    out: Outputs,
    CONST: tl.constexpr,
) -> None:
    results = tl.arange(0, CONST.most_queries * CONST.padded_width)
    members, ks = results // CONST.padded_width, results % CONST.padded_width
    queries, granules = first_query + members, size(pairing.span).to(tl.int32) // GRANULE
    is_member = (members < size(pairing.queries_per_tile)) & (queries < size(q.items))
    scores = tl.zeros([results.shape[0], DOCUMENTS], tl.float32)
    for granule in range(granules):
        if CONST.most_queries == 1:  # a gather would take registers for its addresses
            by_granule = tl.reshape(sums, [CONST.rows // GRANULE, CONST.padded_width, DOCUMENTS])
            is_own = tl.arange(0, CONST.rows // GRANULE)[:, None, None] == granule
            scores += tl.sum(tl.where(is_own, by_granule, 0.0), 0)
        else:
            own = tl.where(is_member, members * granules + granule, 0) * CONST.padded_width + ks
            scores += tl.gather(sums, tl.broadcast_to(own[:, None], scores.shape), 0)

    if not fold.scores_empty_documents:
        empty_score = tl.where(chunk == 0, settings.empty_score, 0.0)
        scores = tl.where((schedule.first < schedule.end)[None, :], scores, empty_score)
    _, _, _, q_valid = locate(q, queries)
    scores = nan_unless(q_valid[:, None] & schedule.valid[None, :], scores)
    first_pairs = (chunk * size(q.items) + queries) * size(pairing.slots) + first_slot
    pairs = first_pairs[:, None] + tl.arange(0, DOCUMENTS)[None, :]
    is_listed = schedule.first_step < schedule.end_step
    wanted = (is_member & (ks < CONST.width))[:, None] & is_listed[None, :]
    tl.store(out.scores + pairs * CONST.width + ks[:, None], scores, wanted)
