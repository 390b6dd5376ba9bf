"""The folds that follow each row's best similarity."""

import triton
import triton.language as tl

from lateops.triton_kernels.arguments import LARGEST, LOG2E, Settings
from lateops.triton_kernels.forward.folds.policy import (
    Columns,
    Fold,
    by_lane,
    filled,
    larger,
    largest,
)


@triton.jit
def _max_start(CONST: tl.constexpr) -> tl.tuple:
    return (filled(float("-inf"), CONST),)


@triton.jit
def _max_update(
    state: tl.tuple,
    s: tl.tensor,
    columns: Columns,
    fixed: tl.tuple,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tuple:
    return (larger(state[0], largest(s, 2)),)


@triton.jit
def _max_finish(
    state: tl.tuple, fixed: tl.tuple, weights: tl.tensor, settings: Settings, CONST: tl.constexpr
) -> tl.tensor:
    return largest(state[0], 1)[:, None]


@triton.jit
def _winners_start(CONST: tl.constexpr) -> tl.tuple:
    return filled(float("-inf"), CONST), tl.zeros([CONST.rows, CONST.lanes], tl.int32)


@triton.jit
def _neighbours(x: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(x, [x.shape[0], x.shape[1], x.shape[2] // 2, 2]))


@triton.jit
def _winners_update(
    state: tl.tuple,
    s: tl.tensor,
    columns: Columns,
    fixed: tl.tuple,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tuple:
    """A knockout in which the earlier column wins a tie, at three instructions for each.

    Positions count from a lane's own first column, which makes them the same constants in all.
    """
    best, position = state
    own = tl.arange(0, s.shape[2])
    places = tl.broadcast_to((own // 2 * 2 * CONST.lanes + own % 2)[None, None, :], s.shape)
    for _ in tl.static_range(CONST.columns.value.bit_length() - CONST.lanes.value.bit_length()):
        earlier, later = _neighbours(s)
        earlier_places, later_places = _neighbours(places)
        s, places = larger(earlier, later), tl.where(later > earlier, later_places, earlier_places)
    s, places = tl.reshape(s, best.shape), tl.reshape(places, best.shape)
    return larger(best, s), tl.where(s > best, columns.at + places, position)


@triton.jit
def _winner(state: tl.tuple, CONST: tl.constexpr) -> tl.tensor:
    best, position = state
    position += 2 * tl.arange(0, CONST.lanes)[None, :]
    return tl.min(tl.where(best < largest(best, 1)[:, None], 1 << 30, position), 1)


@triton.jit
def _smooth_start(CONST: tl.constexpr) -> tl.tuple:
    return filled(-LARGEST, CONST), filled(0, CONST)


@triton.jit
def _smooth_update(
    state: tl.tuple,
    s: tl.tensor,
    columns: Columns,
    fixed: tl.tuple,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tuple:
    before, total = state
    best, scale = larger(before, largest(s, 2)), LOG2E / settings.temperature
    absent = by_lane(tl.where(columns.real, 0.0, float("-inf")), CONST)
    powers = tl.exp2((s - best[:, :, None]) * scale + absent)
    return best, total * tl.exp2((before - best) * scale) + tl.sum(powers, 2)


@triton.jit
def _smooth_finish(
    state: tl.tuple, fixed: tl.tuple, weights: tl.tensor, settings: Settings, CONST: tl.constexpr
) -> tl.tensor:
    bests, totals = state
    best = largest(bests, 1)[:, None]
    total = tl.sum(totals * tl.exp2((bests - best) * (LOG2E / settings.temperature)), 1)
    return best + settings.temperature * tl.log(total)[:, None]


# For search: the most that Signed MaxSim could score, if any token within 1 of the best might win.
# The state has the lowest and highest sign of such tokens.


@triton.jit
def _ceiling_start(CONST: tl.constexpr) -> tl.tuple:
    return filled(float("-inf"), CONST), filled(LARGEST, CONST), filled(-LARGEST, CONST)


@triton.jit
def _ceiling_update(
    state: tl.tuple,
    s: tl.tensor,
    columns: Columns,
    fixed: tl.tuple,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tuple:
    before, lowest, highest = state
    best, signs = larger(before, largest(s, 2)), by_lane(columns.signs, CONST)
    far, beaten = s < best[:, :, None] - 1, before < best - 1
    lowest = tl.minimum(tl.where(beaten, LARGEST, lowest), tl.min(tl.where(far, LARGEST, signs), 2))
    highest = tl.where(beaten, -LARGEST, highest)
    return best, lowest, tl.maximum(highest, tl.max(tl.where(far, -LARGEST, signs), 2))


@triton.jit
def _ceiling_finish(
    state: tl.tuple, fixed: tl.tuple, weights: tl.tensor, settings: Settings, CONST: tl.constexpr
) -> tl.tensor:
    bests, lowest, highest = state
    best = largest(bests, 1)
    far = bests < best[:, None] - 1
    lowest = tl.min(tl.where(far, LARGEST, lowest), 1)
    highest = tl.max(tl.where(far, -LARGEST, highest), 1)
    return (best * tl.where((weights < 0) != (best < 0), lowest, highest))[:, None]


MAX = Fold(_max_start, _max_update, _max_finish)
MAX_WITH_WINNERS = Fold(_winners_start, _winners_update, _max_finish, winner=_winner)
LOGSUMEXP = Fold(_smooth_start, _smooth_update, _smooth_finish)
CEILING = Fold(_ceiling_start, _ceiling_update, _ceiling_finish)
