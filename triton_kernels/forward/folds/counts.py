"""The folds that count: under K-NRM's kernels, and above thresholds. Both are unrolled over k."""

# Triton has no lists, so tuples grow.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from lateops.triton_kernels.arguments import Settings, nan_unless
from lateops.triton_kernels.forward.folds.policy import (
    Columns,
    Fold,
    by_lane,
    filled,
    larger,
)
from lateops.triton_kernels.ladder import Ladder, find_ladder, may_climb, steepness_of


@triton.jit
def _start(CONST: tl.constexpr) -> tl.tuple:
    counts = ()
    for _ in tl.static_range(CONST.width):
        counts += (filled(0, CONST),)
    return counts


@triton.jit
def _totals(counts: tl.tuple, CONST: tl.constexpr) -> tl.tensor:
    """`[rows, padded_width]`, in one reduction across the lanes."""
    for _ in tl.static_range(CONST.width, CONST.padded_width):
        counts += (filled(0, CONST),)
    for _ in tl.static_range(CONST.padded_width.value.bit_length() - 1):
        joined = ()
        for k in tl.static_range(len(counts) // 2):
            joined += (tl.join(counts[k], counts[k + len(counts) // 2]),)
        counts = joined
    return tl.sum(tl.reshape(counts[0], [CONST.rows, CONST.lanes, CONST.padded_width]), 1)


@triton.jit
def _count(s: tl.tensor, absent: tl.tensor, k: tl.constexpr, settings: Settings) -> tl.tensor:
    distance, steepness = s - tl.load(settings.mu + k), steepness_of(tl.load(settings.sigma + k))
    return tl.sum(tl.exp2(absent - distance * distance * steepness), 2)


@triton.jit
def _prepare(
    q_tokens: tl.tensor, q_real: tl.tensor, settings: Settings, CONST: tl.constexpr
) -> Ladder:
    return find_ladder(settings, CONST)


@triton.jit
def _climb(s: tl.tensor, absent: tl.tensor, ladder: Ladder, CONST: tl.constexpr) -> tl.tuple:
    """The counts of the kernels after the first, without their last factors."""
    x = s - ladder.centre
    middle = tl.exp2(absent - x * x * ladder.steepness)
    rise = x * (2 * ladder.step * ladder.steepness)
    up, down, above, below = tl.exp2(rise), tl.exp2(-rise), middle, middle
    counts = (tl.sum(middle, 2),)
    for _ in tl.static_range(1, CONST.width // 2):
        below *= down
        counts = (tl.sum(below, 2),) + counts  # noqa: RUF005, since Triton takes no starred item
    for _ in tl.static_range(CONST.width // 2 + 1, CONST.width):
        above *= up
        counts += (tl.sum(above, 2),)
    return counts


@triton.jit
def _each_alone(
    s: tl.tensor, absent: tl.tensor, settings: Settings, CONST: tl.constexpr
) -> tl.tuple:
    counts = ()
    for k in tl.static_range(1, CONST.width):
        counts += (_count(s, absent, k, settings),)
    return counts


@triton.jit
def _counts_update(
    state: tl.tuple,
    s: tl.tensor,
    columns: Columns,
    ladder: Ladder,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tuple:
    absent = by_lane(tl.where(columns.real, 0.0, float("-inf")), CONST)
    counts = (state[0] + _count(s, absent, 0, settings),)
    if may_climb(CONST) and ladder.step != 0:
        others = _climb(s, absent, ladder, CONST)
    else:
        others = _each_alone(s, absent, settings, CONST)
    for k in tl.static_range(1, CONST.width):
        counts += (state[k] + others[k - 1],)
    return counts


@triton.jit
def _counts_finish(
    state: tl.tuple, ladder: Ladder, weights: tl.tensor, settings: Settings, CONST: tl.constexpr
) -> tl.tensor:
    ks = tl.arange(0, CONST.padded_width)
    offsets = tl.where(ks > 0, (ks - CONST.width // 2) * ladder.step, 0.0)
    is_positive = tl.load(settings.sigma + ks, ks < CONST.width, 1.0) > 0
    factors = nan_unless(is_positive, tl.exp2(offsets * offsets * -ladder.steepness))
    return _totals(state, CONST) * factors[None, :]


@triton.jit
def _counts_term(counts: tl.tensor, settings: Settings) -> tl.tensor:
    return tl.log(larger(counts + settings.shift, settings.floor))


@triton.jit
def _load_thresholds(
    q_tokens: tl.tensor, q_real: tl.tensor, settings: Settings, CONST: tl.constexpr
) -> tl.tuple:
    thresholds = ()
    for k in tl.static_range(CONST.width):
        thresholds += (tl.load(settings.thresholds + q_tokens * CONST.width + k, q_real, 0.0),)
    return thresholds


@triton.jit
def _above_update(
    state: tl.tuple,
    s: tl.tensor,
    columns: Columns,
    thresholds: tl.tuple,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tuple:
    s, counts = tl.where(by_lane(columns.real, CONST), s, float("-inf")), ()
    for k in tl.static_range(CONST.width):
        counts += (state[k] + tl.sum(tl.where(s > thresholds[k][:, None, None], 1.0, 0.0), 2),)
    return counts


@triton.jit
def _above_finish(
    state: tl.tuple,
    thresholds: tl.tuple,
    weights: tl.tensor,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tensor:
    return _totals(state, CONST)


COUNTS = Fold(
    _start,
    _counts_update,
    _counts_finish,
    prepare=_prepare,
    term=_counts_term,
    scores_empty_documents=tl.constexpr(True),
)
ABOVE = Fold(_start, _above_update, _above_finish, prepare=_load_thresholds)
