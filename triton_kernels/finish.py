"""From sums of matched rows to a side's gradients, the same for queries and documents."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.addressing import are_real, load_rows, locate, row_starts, weighted
from lateops.triton_kernels.arguments import SideArguments, size
from lateops.triton_kernels.products import NORM_FLOOR, inverse_norms, squared_norms


class Outputs(NamedTuple):
    """One side's gradients, each None when it is not wanted."""

    rows: Any
    weight: Any


@triton.jit
def finish_rows(
    side: SideArguments,
    starts: tl.tensor,
    tokens: tl.tensor,
    inside: tl.tensor,
    sums: tl.tensor,
    out: Outputs,
    CONST: tl.constexpr,
) -> None:
    """`sums` is the gradient of whole rows as they were multiplied: normalised, and unweighted."""
    columns = tl.arange(0, sums.shape[1])
    real = are_real(side, 0, tokens, inside)
    scales = tl.full(tokens.shape, 1, tl.float32)
    if CONST.normalize or out.weight is not None:
        rows = load_rows(side, starts, tokens, real, 0, sums.shape[1], CONST).to(tl.float32)
        if CONST.normalize:
            scales = inverse_norms(squared_norms(rows))
            rows *= scales[:, None]
        along = tl.sum(rows * sums, 1)
        if out.weight is not None:
            tl.store(out.weight + tokens, tl.where(real, along, 0.0), inside)
        if CONST.normalize:  # below the floor a row was only scaled, so nothing is projected out
            sums -= rows * tl.where(scales < 1 / NORM_FLOOR, along, 0.0)[:, None]
    if out.rows is not None:
        gradient = tl.where(
            real[:, None], sums * weighted(side, tokens, real, scales)[:, None], 0.0
        )
        pointers = out.rows + tokens[:, None] * CONST.dim + columns[None, :]
        tl.store(pointers, gradient, inside[:, None] & (columns < CONST.dim)[None, :])


@triton.jit(do_not_specialize=["parts"])
def finish_kernel(
    side: SideArguments,
    partial_sums: tl.tensor,  # [parts, tokens, D]
    parts: tl.tensor,
    out: Outputs,
    CONST: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(size(side.length), ROWS)
    start, token, length, _ = locate(side, program // blocks)
    positions, columns = program % blocks * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)
    tokens, inside = token + positions, positions < length
    wanted = are_real(side, token, positions, inside)[:, None] & (columns < CONST.dim)[None, :]
    sums = tl.zeros([ROWS, DEPTH], tl.float32)
    for part in range(parts):
        rows = part * size(side.tokens) + tokens
        sums += tl.load(partial_sums + rows[:, None] * CONST.dim + columns[None, :], wanted, 0.0)
    finish_rows(side, row_starts(side, start, positions), tokens, inside, sums, out, CONST)
