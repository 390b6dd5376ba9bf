"""A tile of similarities, between a program's queries and some rows of one document."""

# Triton has no lists, so tuples grow.
# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.addressing import load_rows
from lateops.triton_kernels.arguments import SideArguments
from lateops.triton_kernels.products import LONGEST_RUNNING_SUM, dot, inverse_norms, squared_norms


class Rows(NamedTuple):
    """Some rows of a side."""

    starts: Any
    tokens: Any
    wanted: Any


@triton.jit
def _load(side: SideArguments, rows: Rows, first: tl.tensor, CONST: tl.constexpr) -> tl.tensor:
    return load_rows(side, rows.starts, rows.tokens, rows.wanted, first, CONST.depth, CONST)


@triton.jit
def _factors(side: SideArguments, rows: Rows, squares: tl.tensor, CONST: tl.constexpr) -> tl.tensor:
    """What each row's products are multiplied by: the scale of integers, and the inverse norm."""
    factors = tl.full(squares.shape, 1, tl.float32)
    if side.scale is not None and CONST.product == tl.int8:
        factors = tl.load(side.scale + rows.tokens, rows.wanted, 0.0)
    if CONST.normalize:
        factors *= inverse_norms(squares * factors * factors)
    return factors


@triton.jit
def query_factors(q: SideArguments, rows: Rows, CONST: tl.constexpr) -> tl.tensor:
    squares = tl.zeros([CONST.rows], tl.float32)
    if CONST.normalize:
        for first in tl.range(0, CONST.dim, CONST.depth, num_stages=1):
            squares += squared_norms(_load(q, rows, first, CONST))
    return _factors(q, rows, squares, CONST)


@triton.jit
def resident_queries(q: SideArguments, rows: Rows, CONST: tl.constexpr) -> tl.tuple:
    """A slice of the queries for each product along D, or none if the chip has no room."""
    slices = ()
    if CONST.resident:
        for first in tl.static_range(0, CONST.dim, CONST.depth):
            slices += (_load(q, rows, first, CONST),)
    return slices


@triton.constexpr_function
def _sums_in_tensor_cores(CONST: Any) -> bool:
    """Otherwise each slice of D is multiplied alone, and waited for.

    Float32 needs that wait. Its rows pass through registers, and Triton would copy the next ones
    over a slice that a product left running still reads.
    """
    is_short = CONST.product != tl.float32 and CONST.dim <= LONGEST_RUNNING_SUM
    return bool(is_short or CONST.dim <= CONST.depth)


@triton.jit
def _no_products(ROWS: tl.constexpr, CONST: tl.constexpr) -> tl.tensor:
    is_integer: tl.constexpr = CONST.product == tl.int8 and _sums_in_tensor_cores(CONST)
    return tl.zeros([ROWS, CONST.columns], tl.int32 if is_integer else tl.float32)


@triton.jit
def _add_products(a: tl.tensor, b: tl.tensor, sums: tl.tensor, CONST: tl.constexpr) -> tl.tensor:
    """The order of the sum depends on no choice of tile but the depth."""
    if _sums_in_tensor_cores(CONST):
        sums = dot(a, tl.trans(b), sums, CONST)
    else:  # an fma, since the compiler would fold a plain sum back into the product
        zeros = tl.zeros(sums.shape, tl.int32 if CONST.product == tl.int8 else tl.float32)
        part = dot(a, tl.trans(b), zeros, CONST).to(tl.float32)
        sums = tl.fma(part, tl.full(part.shape, 1, tl.float32), sums)
    return sums


@triton.jit
def _add_squares(b: tl.tensor, squares: tl.tensor, CONST: tl.constexpr) -> tl.tensor:
    """Squared norms are the diagonal of the rows' products with one another.

    That takes fewer instructions than squaring does, and Triton only lays rows out free of bank
    conflicts if nothing but products reads them. Float32's products would cost three times as much.
    """
    if CONST.product == tl.float32:
        squares += squared_norms(b)[:, None]
    else:
        squares = _add_products(b, b, squares, CONST)
    return squares


@triton.jit
def _diagonal(squares: tl.tensor) -> tl.tensor:
    rows = tl.arange(0, squares.shape[0])[:, None]
    is_diagonal = rows % squares.shape[1] == tl.arange(0, squares.shape[1])[None, :]
    return tl.sum(tl.where(is_diagonal, squares, 0), 1).to(tl.float32)


@triton.jit
def similarities(
    q: SideArguments,
    q_rows: Rows,
    q_slices: tl.tuple,
    q_factors: tl.tensor,
    d: SideArguments,
    d_rows: Rows,
    CONST: tl.constexpr,
) -> tl.tensor:
    s = _no_products(CONST.rows, CONST)
    if CONST.product == tl.float32:
        squares = tl.zeros([CONST.columns, 1], tl.float32)
    else:
        squares = _no_products(CONST.columns, CONST)
    if CONST.resident:  # unrolled, since Triton pipelines only a loop with no other inside it
        for n in tl.static_range(len(q_slices)):
            b = _load(d, d_rows, n * CONST.depth, CONST)
            s = _add_products(q_slices[n], b, s, CONST)
            if CONST.normalize:
                squares = _add_squares(b, squares, CONST)
    else:
        for first in range(0, CONST.dim, CONST.depth):
            b = _load(d, d_rows, first, CONST)
            s = _add_products(_load(q, q_rows, first, CONST), b, s, CONST)
            if CONST.normalize:
                squares = _add_squares(b, squares, CONST)
    d_factors = _factors(d, d_rows, _diagonal(squares), CONST)
    return s.to(tl.float32) * q_factors[:, None] * d_factors[None, :]
