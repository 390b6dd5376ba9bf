"""How stored bytes become numbers, with one function for each codec of `_core/codecs.py`.

    decode(side, rows, tokens, wanted, columns, CONST)

`rows` points to the first stored column of each row, and `tokens` numbers the rows in their side.
The result is `[rows, columns]`, in any type that holds it, and zero for a row that is not wanted
and past D.
"""

import triton
import triton.language as tl

from lateops.triton_kernels.arguments import SideArguments


@triton.jit
def _inside(wanted: tl.tensor, columns: tl.tensor, CONST: tl.constexpr) -> tl.tensor:
    return wanted[:, None] & (columns < CONST.dim)[None, :]


@triton.jit
def _as_stored(
    side: SideArguments,
    rows: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    columns: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tensor:
    return tl.load(rows[:, None] + columns[None, :], _inside(wanted, columns, CONST), 0)


@triton.jit
def _low_first_bits(
    side: SideArguments,
    rows: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    columns: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tensor:
    inside = _inside(wanted, columns, CONST)
    stored = tl.load(rows[:, None] + columns[None, :] // 8, inside, 0).to(tl.int32)
    return tl.where(inside, (stored >> columns[None, :] % 8 & 1) * 2 - 1, 0).to(tl.int8)


DECODERS = {
    "float32": _as_stored,
    "float16": _as_stored,
    "bfloat16": _as_stored,
    "int8": _as_stored,
    "low_first_bits": _low_first_bits,
}
