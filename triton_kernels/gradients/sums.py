"""Weighted sums of rows on tensor cores, without rounding the float32 weights to 16 bits."""

import triton
import triton.language as tl

from lateops.triton_kernels.products import dot


@triton.jit
def _split(x: tl.tensor) -> tl.tuple:
    """Two bfloat16 numbers whose sum holds 16 bits of x, and all its range."""
    high = (x.to(tl.uint32, bitcast=True) & 0xFFFF0000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (x - high).to(tl.bfloat16)


@triton.jit
def _add_split(
    high: tl.tensor, low: tl.tensor, rows: tl.tensor, sums: tl.tensor, CONST: tl.constexpr
) -> tl.tensor:
    if rows.dtype == tl.float16:
        rows, rest = _split(rows.to(tl.float32))
        sums = dot(high, rest, sums, CONST)
    return dot(high, rows, dot(low, rows, sums, CONST), CONST)


@triton.jit
def add_weighted_rows(
    weights: tl.tensor, rows: tl.tensor, sums: tl.tensor, CONST: tl.constexpr
) -> tl.tensor:
    """sums + weights @ rows."""
    if rows.dtype == tl.float32:
        sums = dot(weights, rows, sums, CONST)
    else:
        high, low = _split(weights)
        sums = _add_split(high, low, rows, sums, CONST)
    return sums


@triton.jit
def packed(weights: tl.tensor, CONST: tl.constexpr) -> tl.tensor:
    """Each weight as 32 bits that are ready for `add_packed_rows`. Zero stays zero."""
    if CONST.product == tl.float32:
        bits = weights.to(tl.uint32, bitcast=True)
    else:
        high, low = _split(weights)
        bits = high.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        bits |= low.to(tl.uint16, bitcast=True).to(tl.uint32)
    return bits


@triton.jit
def add_packed_rows(
    bits: tl.tensor, rows: tl.tensor, sums: tl.tensor, CONST: tl.constexpr
) -> tl.tensor:
    if rows.dtype == tl.float32:
        sums = dot(bits.to(tl.float32, bitcast=True), rows, sums, CONST)
    else:
        high = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
        sums = _add_split(high, bits.to(tl.uint16).to(tl.bfloat16, bitcast=True), rows, sums, CONST)
    return sums
