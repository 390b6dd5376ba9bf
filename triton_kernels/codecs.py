"""How stored bytes become numbers, with one function for each codec of `_core/codecs.py`.

    decode(side, block, CONST)

gives the block's elements in any type that holds them, with zeros for a row that is not wanted, and
past D. Rows of one-byte columns come as int8. Every load is as wide as the rows' alignment allows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.arguments import INTERPRETED, SideArguments, nan_unless


class Block(NamedTuple):
    """Consecutive elements of some rows."""

    rows: Any  # pointers to their first stored columns
    tokens: Any  # their numbers within the side
    wanted: Any
    first: Any  # a multiple of the number of elements
    elements: Any  # first, first + 1, ...


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x.to(dtype)`, which the interpreter gets wrong for bfloat16."""
    if INTERPRETED and dtype == tl.bfloat16 and x.dtype != tl.bfloat16:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        nearest = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        x = nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def _inside(block: Block, CONST: tl.constexpr) -> tl.tensor:
    return block.wanted[:, None] & (block.elements < CONST.dim)[None, :]


@triton.jit
def _as_stored(side: SideArguments, block: Block, CONST: tl.constexpr) -> tl.tensor:
    return tl.load(block.rows[:, None] + block.elements[None, :], _inside(block, CONST), 0)


@triton.jit
def _float8(side: SideArguments, block: Block, CONST: tl.constexpr) -> tl.tensor:
    """By its bits, since chips before sm_89 lack the type. As float16's, they mean a 256th."""
    stored = _as_stored(side, block, CONST).to(tl.int32)
    small = (stored << 7 & 0xBF80).to(tl.uint16).to(tl.float16, bitcast=True)
    return nan_unless(stored & 0x7F != 0x7F, small.to(tl.float32) * 256)


@triton.jit
def _signs(
    side: SideArguments,
    block: Block,
    CONST: tl.constexpr,
    LOW_FIRST: tl.constexpr,
    FLIPPED: tl.constexpr,
) -> tl.tensor:
    """Two multiplications make four bytes of +1 or -1 from four bits."""
    shape: tl.constexpr = (block.rows.shape[0], block.elements.shape[0])
    columns = tl.arange(0, shape[1] // 8) + block.first // 8
    inside = block.wanted[:, None] & (columns < side.columns)[None, :]
    stored = tl.load(block.rows[:, None] + columns[None, :], inside, 0).to(tl.int32) ^ FLIPPED
    halves = tl.join(stored, stored >> 4) if LOW_FIRST else tl.join(stored >> 4, stored)
    words = ((halves & 15) * 0x204081 & 0x1010101) * -254 - 1
    words = tl.where(inside[:, :, None], words, 0)
    if LOW_FIRST:
        signs = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24))
    else:
        signs = tl.join(tl.join(words >> 24, words >> 8), tl.join(words >> 16, words))
    signs = tl.reshape(signs.to(tl.int8), shape)
    if CONST.dim % 8 != 0:
        signs = tl.where((block.elements < CONST.dim)[None, :], signs, 0)
    return signs


@triton.jit
def _bits(side: SideArguments, block: Block, CONST: tl.constexpr) -> tl.tensor:
    return _signs(side, block, CONST, False, 0)


@triton.jit
def _offset_bits(side: SideArguments, block: Block, CONST: tl.constexpr) -> tl.tensor:
    return _signs(side, block, CONST, False, 0x80)


@triton.jit
def _low_first_bits(side: SideArguments, block: Block, CONST: tl.constexpr) -> tl.tensor:
    return _signs(side, block, CONST, True, 0)


@triton.jit
def _residuals(
    side: SideArguments, block: Block, CONST: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    inside, elements = _inside(block, CONST), block.elements[None, :]
    stored = tl.load(block.rows[:, None] + elements % side.columns, inside, 0).to(tl.int32)
    codes = stored >> elements // side.columns * BITS % 8 & (1 << BITS) - 1
    levels = tl.load(side.levels + tl.arange(0, 1 << BITS))
    residuals = tl.reshape(tl.gather(levels, tl.reshape(codes, [codes.numel]), 0), codes.shape)

    ids = tl.load(side.centroid_ids + block.tokens, block.wanted, 0).to(tl.int32) & 0xFFFF
    centroids = tl.load(side.centroids + ids[:, None] * CONST.dim + elements, inside, 0)
    of_centroid = tl.load(side.factors + 2 * block.tokens, block.wanted, 0).to(tl.float32)
    of_residual = tl.load(side.factors + 2 * block.tokens + 1, block.wanted, 0).to(tl.float32)
    rows = of_centroid[:, None] * centroids.to(tl.float32) + of_residual[:, None] * residuals
    return tl.where(elements < CONST.dim, rows, 0.0)


@triton.jit
def _residual4(side: SideArguments, block: Block, CONST: tl.constexpr) -> tl.tensor:
    return _residuals(side, block, CONST, 4)


@triton.jit
def _residual2(side: SideArguments, block: Block, CONST: tl.constexpr) -> tl.tensor:
    return _residuals(side, block, CONST, 2)


DECODERS = {
    "float64": _as_stored,
    "float32": _as_stored,
    "float16": _as_stored,
    "bfloat16": _as_stored,
    "float8": _float8,
    "int8": _as_stored,
    "bits": _bits,
    "offset_bits": _offset_bits,
    "low_first_bits": _low_first_bits,
    "residual4": _residual4,
    "residual2": _residual2,
}
