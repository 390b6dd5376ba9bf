"""The slopes of the smooth max, which are a softmax.

The forward pass's value is not used. Its similarities may have been rounded otherwise, and dividing
that difference by a small temperature would wreck the weights. The query kernel finds each row's
maximum and total again, and notes them for the document kernel, whose tiles are the same.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.arguments import LARGEST, LOG2E, Settings
from lateops.triton_kernels.gradients.pairs import Notes, Saved

NOTES = tl.constexpr(2)  # the best similarity, and the upstream gradient over the total


class State(NamedTuple):
    best: Any
    total: Any
    factor: Any  # of the slopes
    upstream: Any


@triton.jit
def prepare(settings: Settings, LEARNS: tl.constexpr, CONST: tl.constexpr) -> tl.tensor:
    return tl.minimum(LOG2E / settings.temperature, LARGEST)


@triton.jit
def open_rows(
    saved: Saved, entries: tl.tensor, real: tl.tensor, sharpness: tl.tensor, CONST: tl.constexpr
) -> State:
    zeros = tl.zeros([CONST.rows], tl.float32)
    return State(zeros - LARGEST, zeros, zeros + 1, tl.load(saved.upstream + entries, real, 0.0))


@triton.jit
def _masked(s: tl.tensor, d_real: tl.tensor) -> tl.tensor:
    """It also keeps the compiler from fusing a similarity's last product with a subtraction."""
    return tl.where(d_real[None, :], s, float("-inf"))


@triton.jit
def _heights(s: tl.tensor, d_real: tl.tensor, best: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    below = tl.minimum(_masked(s, d_real) - best[:, None], 0.0, tl.PropagateNan.ALL)
    return tl.exp2(below * sharpness)


@triton.jit
def advance(state: State, s: tl.tensor, d_real: tl.tensor, sharpness: tl.tensor) -> tl.tuple:
    best = tl.maximum(state.best, tl.max(_masked(s, d_real), 1))
    shrink = tl.exp2((state.best - best) * sharpness)
    total = state.total * shrink + tl.sum(_heights(s, d_real, best, sharpness), 1)
    return State(best, total, state.factor, state.upstream), shrink


@triton.jit
def close(state: State, notes: Notes, entries: tl.tensor, real: tl.tensor) -> tl.tensor:
    factor = state.upstream / tl.where(state.total == 0, 1.0, state.total)
    if notes.entries is not None:
        tl.store(notes.entries + entries * NOTES, state.best, real)
        tl.store(notes.entries + entries * NOTES + 1, factor, real)
    return factor


@triton.jit
def recall(
    saved: Saved,
    notes: Notes,
    entries: tl.tensor,
    real: tl.tensor,
    sharpness: tl.tensor,
    CONST: tl.constexpr,
) -> State:
    best = tl.load(notes.entries + entries * NOTES, real, 0.0)
    factor = tl.load(notes.entries + entries * NOTES + 1, real, 0.0)
    return State(best, tl.zeros_like(best), factor, tl.zeros_like(best))


@triton.jit
def slopes(
    state: State,
    s: tl.tensor,
    d_real: tl.tensor,
    parameters: tl.tuple,
    sharpness: tl.tensor,
    CONST: tl.constexpr,
) -> tl.tuple:
    return state.factor[:, None] * _heights(s, d_real, state.best, sharpness), parameters
