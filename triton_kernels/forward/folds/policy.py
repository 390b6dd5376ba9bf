"""What a fold is, and what folds share.

    prepare(q_tokens, q_real, settings, CONST)         what is fixed for the whole program
    start(CONST)                                       the state before a document
    update(state, s, columns, fixed, settings, CONST)  the state after one more tile
    finish(state, fixed, weights, settings, CONST)     each row's results, `[rows, padded_width]`
    term(values, settings)                             what they add to a score, before the weight
    winner(state, CONST)                               each row's best position, if it tracks one

A row's similarities are spread over `CONST.lanes` threads. `s` is `[rows, lanes, own columns]` and
a state is `[rows, lanes]`, so that an update needs nothing from another thread. Lanes meet once for
each document, in `finish`. A column that is not real repeats the document's first real one.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.arguments import INTERPRETED, Settings, nan_unless


class Columns(NamedTuple):
    at: Any  # the position of the first
    real: Any  # [1, columns]
    signs: Any  # [1, columns]


@triton.jit
def _nothing(
    q_tokens: tl.tensor, q_real: tl.tensor, settings: Settings, CONST: tl.constexpr
) -> tl.tuple:
    return (0,)


@triton.jit
def _unchanged(values: tl.tensor, settings: Settings) -> tl.tensor:
    return values


class Fold(NamedTuple):
    start: Any
    update: Any
    finish: Any
    prepare: Any = _nothing
    term: Any = _unchanged
    winner: Any = None
    scores_empty_documents: tl.constexpr = tl.constexpr(False)  # otherwise they get empty_score


@triton.jit
def by_lane(x: tl.tensor, CONST: tl.constexpr) -> tl.tensor:
    """`[rows, columns]` as the tensor cores leave it: each lane in turn holds two columns."""
    x = tl.broadcast_to(x, [CONST.rows, CONST.columns])
    pairs = tl.reshape(x, [CONST.rows, CONST.columns // CONST.lanes // 2, CONST.lanes, 2])
    shape: tl.constexpr = (CONST.rows, CONST.lanes, CONST.columns // CONST.lanes)
    return tl.reshape(tl.permute(pairs, 0, 2, 1, 3), shape)


@triton.jit
def filled(value: tl.constexpr, CONST: tl.constexpr) -> tl.tensor:
    return tl.full([CONST.rows, CONST.lanes], value, tl.float32)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Unlike tl.max, it keeps NaN."""
    if INTERPRETED:  # where a custom reduction would run element by element
        best = nan_unless(tl.max((x != x).to(tl.int32), AXIS) == 0, tl.max(x, AXIS))
    else:
        best = tl.reduce(x, AXIS, larger)
    return best
