"""Matrix products at float32 accuracy, on tensor cores."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops._core import limits
from lateops.triton_kernels.addressing import load_rows
from lateops.triton_kernels.arguments import INTERPRETED, SideArguments

NORM_FLOOR = tl.constexpr(limits.NORM_FLOOR)
# Tensor cores truncate their running sum, which past this depth could reach the error bound.
LONGEST_RUNNING_SUM = tl.constexpr(512)


class Held(NamedTuple):
    """A tile of query tokens."""

    starts: Any
    tokens: Any
    real: Any
    rows: Any
    scales: Any


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, CONST: tl.constexpr) -> tl.tensor:
    if INTERPRETED and a.dtype == tl.bfloat16:  # the interpreter would multiply the raw bits
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:
        sums = tl.dot(a, b, sums, input_precision=CONST.precision)
    else:
        sums = tl.dot(a, b, sums, out_dtype=sums.dtype)
    return sums


@triton.jit
def squared_norms(rows: tl.tensor) -> tl.tensor:
    rows = rows.to(tl.float32)
    return tl.sum(rows * rows, 1)


@triton.jit
def inverse_norms(squares: tl.tensor) -> tl.tensor:
    return tl.where(squares < NORM_FLOOR * NORM_FLOOR, 1 / NORM_FLOOR, tl.rsqrt(squares))


@triton.jit
def row_scales(
    side: SideArguments,
    starts: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tensor:
    """What each row is multiplied by: its inverse norm, or 1."""
    scales = tl.full(starts.shape, 1, tl.float32)
    if CONST.normalize:
        squares = tl.zeros_like(scales)
        for at in range(0, CONST.dim, CONST.depth):
            squares += squared_norms(
                load_rows(side, starts, tokens, wanted, at, CONST.depth, CONST)
            )
        scales = inverse_norms(squares)
    return scales


@triton.jit
def hold_queries(
    q: SideArguments, starts: tl.tensor, tokens: tl.tensor, real: tl.tensor, CONST: tl.constexpr
) -> Held:
    """What `similarities` needs of the queries. The rows are only used if they cover D."""
    rows = load_rows(q, starts, tokens, real, 0, CONST.depth, CONST)
    return Held(starts, tokens, real, rows, row_scales(q, starts, tokens, real, CONST))


@triton.jit
def similarities(
    q: SideArguments,
    held: Held,
    d: SideArguments,
    d_starts: tl.tensor,
    d_tokens: tl.tensor,
    d_wanted: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tuple:
    """A `[rows, columns]` tile of similarities, and the document rows' inverse norms.

    Products of codes come without their scales.
    """
    q_starts, q_tokens, q_real, q_rows, q_scales = held
    s = tl.zeros([CONST.rows, CONST.columns], tl.int32 if q_rows.dtype == tl.int8 else tl.float32)
    squares = tl.zeros([CONST.columns], tl.float32)
    for at in range(0, CONST.dim, CONST.depth):
        a = (
            q_rows
            if CONST.dim <= CONST.depth
            else load_rows(q, q_starts, q_tokens, q_real, at, CONST.depth, CONST)
        )
        b = load_rows(d, d_starts, d_tokens, d_wanted, at, CONST.depth, CONST)
        if CONST.dim <= LONGEST_RUNNING_SUM or q_rows.dtype == tl.int8:
            s = dot(a, tl.trans(b), s, CONST)
        else:  # an fma, since the compiler would fold a plain sum back into the product
            s = tl.fma(
                dot(a, tl.trans(b), tl.zeros_like(s), CONST), tl.full(s.shape, 1, tl.float32), s
            )
        if CONST.normalize:
            squares += squared_norms(b)
    d_scales = tl.full([CONST.columns], 1, tl.float32)
    if CONST.normalize:
        d_scales = inverse_norms(squares)
        s = s * q_scales[:, None] * d_scales[None, :]
    return s.to(tl.float32), d_scales


@triton.jit
def _split(x: tl.tensor) -> tl.tuple:
    """Two bfloat16 numbers whose sum holds 16 bits of x, and all its range."""
    high = (x.to(tl.uint32, bitcast=True) & 0xFFFF0000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (x - high).to(tl.bfloat16)


@triton.jit
def add_weighted_rows(
    weights: tl.tensor, rows: tl.tensor, sums: tl.tensor, CONST: tl.constexpr
) -> tl.tensor:
    """sums + weights @ rows, without rounding the float32 weights to the rows' 16 bits."""
    if rows.dtype == tl.float32:
        sums = dot(weights, rows, sums, CONST)
    else:
        high, low = _split(weights)
        if rows.dtype == tl.float16:
            rows, rest = _split(rows.to(tl.float32))
            sums = dot(high, rest, sums, CONST)
        sums = dot(high, rows, dot(low, rows, sums, CONST), CONST)
    return sums
