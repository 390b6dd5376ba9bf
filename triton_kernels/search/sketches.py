"""The centroid scan: a running maximum over the table rows of each document's centroids.

lateops/search/coding/sketches.py has the same estimate in plain torch.
"""

import triton
import triton.language as tl

from lateops.triton_kernels.search.common import LOWEST_KEY, TINY, kernel, key_of, tokens_of

DOCUMENTS, LANES = tl.constexpr(64), tl.constexpr(32)  # a row of the table is one 32-byte sector
AT_ONCE = tl.constexpr(4)  # entries, whose loads overlap
CENTROIDS, DEPTH = tl.constexpr(128), tl.constexpr(64)  # of one product for the table


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    """The nearest integer, and of two the even one. A float this large has no fraction."""
    return (x + 1.5 * 2**23) - 1.5 * 2**23


@triton.jit
def _slice(
    rows: tl.tensor, numbers: tl.tensor, wanted: tl.tensor, at: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    columns = at + tl.arange(0, DEPTH)[None, :]
    return tl.load(rows + numbers[:, None] * DIM + columns, wanted[:, None] & (columns < DIM), 0)


@kernel("values", "codes", "table")
def table_kernel(
    values: tl.tensor,  # float32 [tokens, DIM]
    offsets: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    codes: tl.tensor,  # int8 [centroids, DIM]
    scales: tl.tensor,
    chunks: tl.tensor,
    centroids: tl.tensor,
    table: tl.tensor,  # this and the next are as `estimates_kernel` takes them
    weights: tl.tensor,
    DIM: tl.constexpr,
    TOP_LEVEL: tl.constexpr,
) -> None:
    """A program codes LANES tokens of a query as int8, and multiplies them by some centroids."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(centroids, CENTROIDS)
    panel, own = program // blocks, program % blocks * CENTROIDS + tl.arange(0, CENTROIDS)
    first, end = tokens_of(panel // chunks, offsets, length, tokens)
    lanes = tl.arange(0, LANES)
    token = first + panel % chunks * LANES + lanes
    counts = token < end
    if mask is not None:
        counts = counts & (tl.load(mask + token, counts, 0) != 0)
    largest = tl.zeros([LANES], tl.float32)
    for at in range(0, DIM, DEPTH):
        rows = _slice(values, token, counts, at, DIM)
        largest = tl.maximum(largest, tl.max(tl.where(rows == rows, tl.abs(rows), float("inf")), 1))
    counts = counts & (largest < float("inf"))  # any other token ranks all documents alike
    scale = tl.maximum(tl.div_rn(tl.where(counts, largest, 0.0), 127.0), TINY)

    squares, products = tl.zeros([LANES], tl.int32), tl.zeros([CENTROIDS, LANES], tl.int32)
    for at in range(0, DIM, DEPTH):
        rows = _slice(values, token, counts, at, DIM)
        code = _nearest(tl.div_rn(rows, tl.broadcast_to(scale[:, None], rows.shape))).to(tl.int32)
        squares += tl.sum(code * code, 1)
        near = _slice(codes, own, own < centroids, at, DIM)
        products = tl.dot(near, tl.trans(code.to(tl.int8)), products, out_dtype=tl.int32)
    lengths = tl.sqrt_rn(squares.to(tl.float32))
    levels = products.to(tl.float32) * (tl.div_rn(1.0, tl.maximum(lengths, 1.0)) * TOP_LEVEL)
    levels = _nearest(levels * tl.load(scales + own, own < centroids, 0.0)[:, None])
    entries = (panel * centroids + own)[:, None] * LANES + lanes[None, :]
    tl.store(table + entries, levels.to(tl.int8), (own < centroids)[:, None])

    factors = lengths * scale / TOP_LEVEL
    if weight is not None:
        factors *= tl.load(weight + token, counts, 0.0)
    if program % blocks == 0:
        tl.store(weights + panel * LANES + lanes, factors)


@triton.jit
def _levels(
    rows: tl.tensor,
    ids: tl.tensor,
    gains: tl.tensor,
    signs: tl.tensor,
    entry: tl.tensor,
    live: tl.tensor,
    flips: tl.tensor,
) -> tl.tensor:
    """`[DOCUMENTS, LANES]`. With signs, the low byte carries the winner's through the maximum."""
    centroid = tl.load(ids + entry, live, 0).to(tl.int32) & 0xFFFF
    levels = tl.load(rows + centroid[:, None] * LANES + tl.arange(0, LANES)[None, :]).to(tl.int32)
    if gains is not None:
        levels *= tl.load(gains + entry, live, 0).to(tl.int32)[:, None]
    if signs is not None:
        sign = tl.load(signs + entry, live, 0).to(tl.int32) & 0xFF
        levels = levels & -256 | sign[:, None] ^ flips[None, :]
    return levels


@kernel("table")
def estimates_kernel(
    table: tl.tensor,  # int8 [Nq, chunks, centroids, LANES]
    weights: tl.tensor,  # [Nq, chunks, LANES], and zero where there is no query token
    offsets: tl.tensor,
    ids: tl.tensor,
    gains: tl.tensor,
    signs: tl.tensor,
    scales: tl.tensor,
    allowed: tl.tensor,  # [total], or None
    queries: tl.tensor,
    chunks: tl.tensor,
    centroids: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,  # the position of these sketches' first document
    total: tl.tensor,
    keys: tl.tensor,  # [Nq, total]
    TOP_GAIN: tl.constexpr,
    TOP_SIGN: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    query, document = program % queries, program // queries * DOCUMENTS + tl.arange(0, DOCUMENTS)
    inside = document < count
    counted = inside
    if allowed is not None:
        counted = inside & (tl.load(allowed + first + document, inside, 0) != 0)
    start = tl.load(offsets + document, counted, 0)
    length = (tl.load(offsets + document + 1, counted, 0) - start).to(tl.int32)
    live, longest = length > 0, tl.max(length, 0)

    estimate = tl.zeros([DOCUMENTS], tl.float32)
    for chunk in range(chunks):
        panel = query * chunks + chunk
        weight = tl.load(weights + panel * LANES + tl.arange(0, LANES))
        flips = tl.where(weight < 0, 0x7F, 0x80)  # the most favourable sign is the highest
        rows = table + panel * centroids * LANES
        best = tl.full([DOCUMENTS, LANES], -(1 << 15), tl.int32)
        for at in range(0, longest, AT_ONCE):
            for step in tl.static_range(AT_ONCE):
                entry = start + tl.minimum(at + step, length - 1)  # a repeat changes no maximum
                best = tl.maximum(best, _levels(rows, ids, gains, signs, entry, live, flips))
        terms = best.to(tl.float32)
        if signs is not None:
            sign = ((best ^ flips[None, :]) << 24 >> 24).to(tl.float32)
            terms = (best & -256 | 0x80).to(tl.float32) * sign / TOP_SIGN
        estimate += tl.sum(terms * weight[None, :], 1)
    if gains is not None:
        estimate /= TOP_GAIN
    estimate = tl.where(live, estimate * tl.load(scales + document, live, 0.0), float("-inf"))
    key = tl.where(counted, key_of(estimate, first + document), LOWEST_KEY)
    tl.store(keys + query * total + first + document, key, inside)
