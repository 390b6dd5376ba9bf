"""Exact search around the int8 scan. lateops/search/query/scan.py derives the bound.

The documents are dealt into buckets, and those with each bucket's highest ceilings are scored
exactly. The result is proven if no ceiling that was left over reaches the kth best score.
"""

import triton
import triton.language as tl

from lateops._core import limits
from lateops.triton_kernels.search.common import (
    LOWEST_KEY,
    TINY,
    kernel,
    key_of,
    place_of,
    tokens_of,
)

NORM_FLOOR = tl.constexpr(limits.NORM_FLOOR)
PER_BUCKET = tl.constexpr(4)
MEMBERS = tl.constexpr(256)  # of a bucket, at a time
RANKED, RIVALS = tl.constexpr(32), tl.constexpr(128)


@triton.jit
def _length(rows: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.sum(rows * rows, 1))


@kernel()
def code_queries_kernel(
    values: tl.tensor,  # [tokens, DIM]
    offsets: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    largest: tl.tensor,  # for signed documents: the largest of their bounds
    tokens: tl.tensor,
    length: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scan_weight: tl.tensor,
    slopes: tl.tensor,  # [Nq, 3]: a score's error for each |d - d'|, for each |d|, and at least
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROUNDING: tl.constexpr,
    UNDERFLOW: tl.constexpr,
) -> None:
    query, columns = tl.program_id(0).to(tl.int64), tl.arange(0, DEPTH)
    first, end = tokens_of(query, offsets, length, tokens)
    of_error, of_length = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for at in range(0, end - first, ROWS):
        token = first + at + tl.arange(0, ROWS)
        inside = token < end
        real = inside
        if mask is not None:
            real = inside & (tl.load(mask + token, inside, 0) != 0)
        elements, has_column = token[:, None] * DIM + columns[None, :], (columns < DIM)[None, :]
        rows = tl.load(values + elements, real[:, None] & has_column, 0).to(tl.float32)
        # Lengths are taken in units of the scale, where no square overflows or vanishes.
        scale = tl.maximum(tl.max(tl.abs(rows), 1) / 127, TINY)
        steps = tl.div_rn(rows, tl.broadcast_to(scale[:, None], rows.shape))
        code = tl.floor(steps + 0.5)
        if NORMALIZE:
            scale = tl.div_rn(scale, tl.maximum(scale * _length(steps), NORM_FLOOR))
        size, error = scale * _length(code), scale * _length(steps - code)
        error += ROUNDING * (size + error)

        own_weight = tl.full([ROWS], 1, tl.float32)
        if weight is not None:
            own_weight = tl.load(weight + token, real, 0.0)
        of_error += size * tl.abs(own_weight)
        of_length += error * tl.abs(own_weight)
        if largest is not None:  # the ceiling's fold measures similarities in this margin
            margin = tl.maximum(
                2 * (size * tl.load(largest) + error * tl.load(largest + 1)), UNDERFLOW
            )
            scale, own_weight = tl.div_rn(scale, margin), own_weight * margin
        tl.store(codes + elements, code.to(tl.int8), inside[:, None] & has_column)
        tl.store(scales + token, scale, inside)
        if weight is not None:
            tl.store(scan_weight + token, own_weight, inside)
    tl.store(slopes + 3 * query, tl.sum(of_error, 0))
    tl.store(slopes + 3 * query + 1, tl.sum(of_length, 0))
    tl.store(slopes + 3 * query + 2, UNDERFLOW * length.to(tl.float32))


@triton.jit
def _positions(
    columns: tl.tensor, first: tl.tensor, places: tl.tensor, live: tl.tensor
) -> tl.tensor:
    if columns is not None:
        places = tl.load(columns + places, live, 0)
    return first + places


@triton.jit
def _inserted(best: tl.tuple, key: tl.tensor) -> tl.tuple:
    """Each lane's highest keys, in falling order, with one more among them."""
    kept: tl.tuple = ()
    for n in tl.static_range(PER_BUCKET + 1):
        kept, key = kept + (tl.maximum(best[n], key),), tl.minimum(best[n], key)  # noqa: RUF005
    return kept


@kernel()
def survivors_kernel(
    estimates: tl.tensor,  # [Nq, count]
    slopes: tl.tensor,
    bounds: tl.tensor,  # [N, 3]: each document's largest |d - d'|, |d| and |sign|
    columns: tl.tensor,  # the documents' positions, or None for those from `first` on
    first: tl.tensor,
    count: tl.tensor,  # more than PER_BUCKET for each bucket
    buckets: tl.tensor,
    survivors: tl.tensor,  # [Nq, buckets, PER_BUCKET]
    left_over: tl.tensor,  # [Nq, buckets]: the key of the highest ceiling that did not survive
) -> None:
    program = tl.program_id(0).to(tl.int64)
    query, bucket = program // buckets, program % buckets
    of_error, of_length = tl.load(slopes + 3 * query), tl.load(slopes + 3 * query + 1)
    least_error = tl.load(slopes + 3 * query + 2)
    none = tl.full([MEMBERS], LOWEST_KEY, tl.int64)
    best: tl.tuple = ()
    for _ in tl.static_range(PER_BUCKET + 1):
        best = best + (none,)  # noqa: RUF005
    # Neighbours go to different buckets, since similar documents are often stored together.
    for at in range(0, tl.cdiv(count, buckets), MEMBERS):
        places = (at + tl.arange(0, MEMBERS)).to(tl.int64) * buckets + bucket
        live = places < count
        own = bounds + 3 * _positions(columns, first, places, live)
        error = of_error * tl.load(own, live, 0.0) + of_length * tl.load(own + 1, live, 0.0)
        error = error * tl.load(own + 2, live, 0.0) + least_error
        ceiling = tl.load(estimates + query * count + places, live, 0.0) + error
        best = _inserted(best, tl.where(live, key_of(ceiling, places), none))

    taken = tl.max(best[0], 0)
    for n in tl.static_range(PER_BUCKET):
        position = _positions(columns, first, place_of(taken), count > 0)
        tl.store(survivors + program * PER_BUCKET + n, position)
        following = none
        for m in tl.static_range(PER_BUCKET + 1):
            following = tl.maximum(following, tl.where(best[m] < taken, best[m], none))
        taken = tl.max(following, 0)
    tl.store(left_over + program, taken)


@kernel()
def rank_kernel(
    scores: tl.tensor,  # [Nq, buckets * PER_BUCKET], as are the survivors
    survivors: tl.tensor,
    left_over: tl.tensor,
    earlier: tl.tensor,  # [Nq, k]: the best scores of other documents, or None
    buckets: tl.tensor,  # a multiple of RIVALS / PER_BUCKET
    k: tl.tensor,
    values: tl.tensor,  # [Nq, k], as are the ids
    ids: tl.tensor,
    unproven: tl.tensor,  # [Nq]
) -> None:
    """A survivor's rank is the number of those that beat it, so nothing is sorted."""
    width, program = buckets * PER_BUCKET, tl.program_id(0).to(tl.int64)
    query, own = program // (width // RANKED), program * RANKED + tl.arange(0, RANKED)
    score, position = tl.load(scores + own), tl.load(survivors + own)
    key = key_of(score, position)
    beaten = tl.zeros([RANKED, RIVALS], tl.int32)
    highest_left = tl.full([RIVALS], LOWEST_KEY, tl.int64)
    for at in range(0, width, RIVALS):
        rivals = query * width + at + tl.arange(0, RIVALS)
        keys = key_of(tl.load(scores + rivals), tl.load(survivors + rivals))
        beaten += (keys[None, :] > key[:, None]).to(tl.int32)
        highest_left = tl.maximum(highest_left, tl.load(left_over + rivals // PER_BUCKET))
    rank = tl.sum(beaten, 1)
    tl.store(values + query * k + rank, score, rank < k)
    tl.store(ids + query * k + rank, position, rank < k)

    floor = key
    if earlier is not None:
        floor = tl.maximum(floor, key_of(tl.load(earlier + query * k + k - 1), query))
    reaches = tl.max(highest_left, 0) >> 32 >= floor >> 32
    tl.store(unproven + query + 0 * rank, reaches.to(tl.int8), rank == k - 1)
