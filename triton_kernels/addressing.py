"""Where tokens lie, for every layout."""

import triton
import triton.language as tl

from lateops.triton_kernels.arguments import Pairing, SideArguments, size
from lateops.triton_kernels.codecs import Block, rounded

MASK_SCAN = tl.constexpr(256)


@triton.jit
def locate(side: SideArguments, ids: tl.tensor) -> tl.tuple:
    """For one id or many: where the rows start, the first token, the length, and validity.

    Id -1 is an empty item. One whose id or offsets are out of range is empty and not valid.
    """
    exists = (ids >= 0) & (ids < size(side.items))
    valid = exists | (ids == -1)
    ids = tl.where(exists, ids, 0)
    if side.offsets is None:
        token = ids * size(side.length)
        length = tl.where(exists, size(side.length), 0)
        if side.group_size is None:
            start = ids * size(side.item_stride)
        else:
            group = ids // size(side.group_size)
            member = ids - group * size(side.group_size)
            start = group * size(side.group_stride) + member * size(side.item_stride)
    else:
        token = tl.load(side.offsets + ids, exists, 0)
        end = tl.load(side.offsets + ids + 1, exists, 0)
        inside = (token >= 0) & (token <= end) & (end <= size(side.tokens))
        valid = valid & inside & (end - token <= size(side.length))
        length = tl.where(valid, end - token, 0)
        start = token * size(side.row_stride)
    return start, token, length.to(tl.int32), valid


@triton.jit
def document_id(pairing: Pairing, query: tl.tensor, slot: tl.tensor, live: tl.tensor) -> tl.tensor:
    pair = query * size(pairing.slot_step) + slot
    if pairing.candidates is None:
        document = tl.where(live, pair, -1)
    else:
        document = tl.load(pairing.candidates + pair, live, -1)
    return document


@triton.jit
def row_starts(side: SideArguments, start: tl.tensor, positions: tl.tensor) -> tl.tensor:
    return start + positions * size(side.row_stride)


@triton.jit
def load_rows(
    side: SideArguments,
    starts: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    DEPTH: tl.constexpr,
    CONST: tl.constexpr,
) -> tl.tensor:
    """DEPTH elements of each row, in the product's type. `first` is a multiple of DEPTH.

    Zeros stand in for rows that are not wanted, and past D. Integers come without their scale.
    """
    pointers, elements = side.rows + starts * side.alignment, tl.arange(0, DEPTH) + first
    rows = side.decode(side, Block(pointers, tokens, wanted, first, elements), CONST)
    if side.scale is not None and CONST.product != tl.int8:
        scales = rounded(tl.load(side.scale + tokens, wanted, 0.0), CONST.product)
        rows = rows.to(tl.float32) * scales.to(tl.float32)[:, None]
    return rounded(rows, CONST.product)


@triton.jit
def are_real(
    side: SideArguments, token: tl.tensor, positions: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if side.mask is not None:
        mask = tl.load(side.mask + token + positions, inside, 0)
        # Triton lays out any operand that stems from a load of bytes as if it were int8, which
        # sends the other operand through registers. It does not look past this idle reduction.
        inside = inside & (tl.sum(tl.expand_dims(mask, -1), -1) != 0)
    return inside


@triton.jit
def weighted(side: SideArguments, tokens: tl.tensor, real: tl.tensor, x: tl.tensor) -> tl.tensor:
    if side.weight is not None:
        x *= tl.load(side.weight + tokens, real, 0.0)
    return x


@triton.jit
def real_extent(d: SideArguments, token: tl.tensor, length: tl.tensor) -> tl.tuple:
    """The first real position, one past the last, and whether any between them is masked."""
    if d.mask is None:
        first, end, holes = length * 0, length, length < 0
    else:
        firsts = tl.zeros([MASK_SCAN], tl.int32) + length
        ends, counts = tl.zeros_like(firsts), tl.zeros_like(firsts)
        for at in range(0, length, MASK_SCAN):
            positions = at + tl.arange(0, MASK_SCAN)
            real = are_real(d, token, positions, positions < length)
            firsts = tl.minimum(firsts, tl.where(real, positions, length))
            ends = tl.where(real, positions + 1, ends)
            counts += real.to(tl.int32)
        first, end = tl.min(firsts, 0), tl.max(ends, 0)
        holes = tl.sum(counts, 0) < end - first
    return first, end, holes


@triton.jit
def query_tile(
    q: SideArguments,
    pairing: Pairing,
    first_query: tl.tensor,
    chunk: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tuple:
    """A tile's rows: several short queries one after another, or one chunk of a long one.

    Gives each row's query, position, start and token, whether results have an entry for it, whether
    it is a real token, and whether its query is valid.
    """
    rows, span = tl.arange(0, CONST.rows), size(pairing.span).to(tl.int32)
    queries = first_query + rows // span
    positions = chunk.to(tl.int32) * CONST.rows + rows % span
    start, token, length, valid = locate(q, queries)
    listed = (rows // span < size(pairing.queries_per_tile)) & (queries < size(q.items))
    real = are_real(q, token, positions, listed & (positions < length))
    has_entry = listed & (positions < size(q.length))
    starts = row_starts(q, start, positions)
    return queries, positions, starts, token + positions, has_entry, real, valid


@triton.jit
def program_work(pairing: Pairing) -> tl.tuple:
    """This program's first query, chunk and slots.

    Neighbouring programs take the same documents, so that those come from memory once.
    """
    program = tl.program_id(0).to(tl.int64)
    tile, first_slot = program % size(pairing.tiles), program // size(pairing.tiles)
    first_slot *= size(pairing.slots_per_program)
    end_slot = tl.minimum(first_slot + size(pairing.slots_per_program), size(pairing.slots))
    first_query = tile // size(pairing.chunks) * size(pairing.queries_per_tile)
    return first_query, tile % size(pairing.chunks), first_slot, end_slot
