"""From sums of matched rows to a side's gradients, the same for queries and documents."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.addressing import load_rows, weighted
from lateops.triton_kernels.arguments import SideArguments, size
from lateops.triton_kernels.gradients.pairs import RowBlock, block_of
from lateops.triton_kernels.products import NORM_FLOOR, inverse_norms, squared_norms


class Outputs(NamedTuple):
    """One side's gradients, each None when it is not wanted."""

    rows: Any
    weight: Any
    # [parts, tokens, D]. If it is given, sums go here, and `finish_kernel` does the rest.
    partial_sums: Any


@triton.jit
def _store_rows(
    table: tl.tensor,
    numbers: tl.tensor,
    wanted: tl.tensor,
    first_column: tl.tensor,
    rows: tl.tensor,
    CONST: tl.constexpr,
) -> None:
    columns = first_column + tl.arange(0, rows.shape[1])
    pointers = table + numbers[:, None] * CONST.dim + columns[None, :]
    tl.store(pointers, rows, wanted[:, None] & (columns < CONST.dim)[None, :])


@triton.jit
def _finish_rows(
    side: SideArguments,
    block: RowBlock,
    first_column: tl.tensor,
    sums: tl.tensor,
    out: Outputs,
    CONST: tl.constexpr,
) -> None:
    factors = tl.where(block.real, 1.0, 0.0)
    if (CONST.normalize and out.rows is not None) or out.weight is not None:
        tl.static_assert(sums.shape[1] >= CONST.dim, "these gradients need whole rows")
        rows = load_rows(side, block.starts, block.tokens, block.real, 0, sums.shape[1], CONST)
        rows = rows.to(tl.float32)
        along = tl.sum(rows * sums, 1)
        if CONST.normalize:
            squares = squared_norms(rows)
            scales = inverse_norms(squares)
            along *= scales
            sums -= rows * (along * scales)[:, None]
            factors = tl.where(squares < NORM_FLOOR * NORM_FLOOR, 0.0, scales)
        if out.weight is not None:
            tl.store(out.weight + block.tokens, tl.where(block.real, along, 0.0), block.inside)
    if out.rows is not None:
        factors = weighted(side, block.tokens, block.real, factors)[:, None]
        gradient = tl.where(factors == 0, 0.0, sums * factors)  # the sums there may be NaN
        _store_rows(out.rows, block.tokens, block.inside, first_column, gradient, CONST)


@triton.jit
def deliver(
    side: SideArguments,
    block: RowBlock,
    first_column: tl.tensor,
    sums: tl.tensor,
    part: tl.tensor,
    out: Outputs,
    CONST: tl.constexpr,
) -> None:
    """`sums` is the gradient of the rows as they were multiplied: normalised, and unweighted."""
    if out.partial_sums is None:
        _finish_rows(side, block, first_column, sums, out, CONST)
    else:
        numbers = part * size(side.tokens) + block.tokens
        _store_rows(out.partial_sums, numbers, block.real, first_column, sums, CONST)


@triton.jit(do_not_specialize=["parts"])
def finish_kernel(
    side: SideArguments,
    parts: tl.tensor,
    out: Outputs,
    CONST: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(size(side.length), ROWS)
    block = block_of(side, program // blocks, (program % blocks).to(tl.int32) * ROWS, ROWS)
    columns = tl.arange(0, DEPTH)
    wanted = block.real[:, None] & (columns < CONST.dim)[None, :]
    sums = tl.zeros([ROWS, DEPTH], tl.float32)
    for part in range(parts):
        rows = part * size(side.tokens) + block.tokens
        pointers = out.partial_sums + rows[:, None] * CONST.dim + columns[None, :]
        sums += tl.load(pointers, wanted, 0.0)
    _finish_rows(side, block, 0, sums, out, CONST)
