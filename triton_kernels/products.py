"""Matrix products at float32 accuracy, on tensor cores, and the norms of rows."""

import triton
import triton.language as tl

from lateops._core import limits
from lateops.triton_kernels.addressing import load_rows
from lateops.triton_kernels.arguments import INTERPRETED, SideArguments

NORM_FLOOR = tl.constexpr(limits.NORM_FLOOR)
# Tensor cores truncate their running sum, which past this depth could reach the error bound.
LONGEST_RUNNING_SUM = tl.constexpr(512)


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
