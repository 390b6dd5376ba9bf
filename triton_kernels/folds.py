"""How tiles of similarities are reduced. Columns that are not real arrive as -inf, or as repeats.

A fold is these functions:
    start(CONST)                                  the state of a tile's rows, as a tuple
    update(state, s, at, signs, settings, CONST)  the state after the columns from position `at` on
    value(state, k, weights, settings, CONST)     each row's kth result
    term(value, settings)                        what a result adds to the score, before its weight
and, if it has gradients, either `winner(state, CONST)` for the sparse backward, or for the dense
    slopes(s, upstream, values, entries, real, parameters, settings, CONST)
which gives the similarities' gradient, and `parameters` with that of the fold's own added.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.arguments import INTERPRETED, Settings, nan_unless

LOG2E = tl.constexpr(1.4426950408889634)
LARGEST = tl.constexpr(3.4e38)


class Fold(NamedTuple):
    start: Any
    update: Any
    value: Any
    term: Any
    winner: Any = None
    slopes: Any = None
    ignores_repeats: tl.constexpr = tl.constexpr(False)  # a row that comes twice changes nothing
    scores_empty_documents: tl.constexpr = tl.constexpr(False)  # otherwise they get empty_score


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _row_max(s: tl.tensor) -> tl.tensor:
    """Unlike tl.max, it keeps NaN."""
    if INTERPRETED:  # where a custom reduction would run element by element
        best = nan_unless(tl.max((s != s).to(tl.int32), 1) == 0, tl.max(s, 1))
    else:
        best = tl.reduce(s, 1, _larger)
    return best


@triton.jit
def _unchanged(value: tl.tensor, settings: Settings) -> tl.tensor:
    return value


@triton.jit
def _max_start(CONST: tl.constexpr) -> tl.tuple:
    return (tl.full([CONST.rows], float("-inf"), tl.float32),)


@triton.jit
def _max_update(
    state: tl.tuple,
    s: tl.tensor,
    at: tl.tensor,
    signs: tl.tensor,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tuple:
    return (_larger(state[0], _row_max(s)),)


@triton.jit
def _max_value(
    state: tl.tuple, k: tl.tensor, weights: tl.tensor, settings: Settings, CONST: tl.constexpr
) -> tl.tensor:
    return state[0]


# Finding an index costs three times what the maximum does. So each row keeps the tile that holds
# its best, and looks for the index once per document.


@triton.jit
def _argmax_start(CONST: tl.constexpr) -> tl.tuple:
    best_tile = tl.zeros([CONST.rows, CONST.columns], tl.float32)
    return _max_start(CONST)[0], best_tile, tl.full([CONST.rows], -1, tl.int32)


@triton.jit
def _argmax_update(
    state: tl.tuple,
    s: tl.tensor,
    at: tl.tensor,
    signs: tl.tensor,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tuple:
    best, best_tile, best_at = state
    here = _row_max(s)
    wins = (here > best) | (best_at < 0)
    return _larger(best, here), tl.where(wins[:, None], s, best_tile), tl.where(wins, at, best_at)


@triton.jit
def _argmax_winner(state: tl.tuple, CONST: tl.constexpr) -> tl.tensor:
    best, best_tile, best_at = state
    # Nothing loses against NaN, so the position is inside the document even then.
    losing = best_tile < best[:, None]
    return best_at + tl.min(
        tl.where(losing, CONST.columns, tl.arange(0, CONST.columns)[None, :]), 1
    )


# For search: the most that Signed MaxSim could score, if any token within 1 of the best might win.


@triton.jit
def _ceiling_start(CONST: tl.constexpr) -> tl.tuple:
    least = _max_start(CONST)[0]
    return least, -least, least


@triton.jit
def _ceiling_update(
    state: tl.tuple,
    s: tl.tensor,
    at: tl.tensor,
    signs: tl.tensor,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tuple:
    before, lowest, highest = state
    best = _larger(before, _row_max(s))
    far, beaten = s < best[:, None] - 1, before < best - 1
    lowest = tl.minimum(
        tl.where(beaten, LARGEST, lowest), tl.min(tl.where(far, LARGEST, signs[None, :]), 1)
    )
    highest = tl.maximum(
        tl.where(beaten, -LARGEST, highest), tl.max(tl.where(far, -LARGEST, signs[None, :]), 1)
    )
    return best, lowest, highest


@triton.jit
def _ceiling_value(
    state: tl.tuple, k: tl.tensor, weights: tl.tensor, settings: Settings, CONST: tl.constexpr
) -> tl.tensor:
    best, lowest, highest = state
    return best * tl.where((weights < 0) != (best < 0), lowest, highest)


@triton.jit
def _smooth_start(CONST: tl.constexpr) -> tl.tuple:
    return tl.full([CONST.rows], -LARGEST, tl.float32), tl.zeros([CONST.rows], tl.float32)


@triton.jit
def _smooth_update(
    state: tl.tuple,
    s: tl.tensor,
    at: tl.tensor,
    signs: tl.tensor,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tuple:
    before, total = state
    best, scale = _larger(before, _row_max(s)), LOG2E / settings.temperature
    total = total * tl.exp2((before - best) * scale) + tl.sum(
        tl.exp2((s - best[:, None]) * scale), 1
    )
    return best, total


@triton.jit
def _smooth_value(
    state: tl.tuple, k: tl.tensor, weights: tl.tensor, settings: Settings, CONST: tl.constexpr
) -> tl.tensor:
    return state[0] + settings.temperature * tl.log(state[1])


@triton.jit
def _smooth_slopes(
    s: tl.tensor,
    upstream: tl.tensor,
    values: tl.tensor,
    entries: tl.tensor,
    real: tl.tensor,
    parameters: tl.tuple,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tuple:
    shifted = s - tl.load(values + entries, real, 0.0)[:, None]
    softmax = tl.exp2(
        tl.minimum(shifted, 0.0, tl.PropagateNan.ALL) * (LOG2E / settings.temperature)
    )
    return tl.load(upstream + entries, real, 0.0)[:, None] * softmax, parameters


@triton.jit
def _kernel(s: tl.tensor, k: tl.tensor, settings: Settings) -> tl.tuple:
    """Kernel k's heights, the distances to its centre, and its inverse width."""
    distance, inverse = s - tl.load(settings.mu + k), 1.0 / tl.load(settings.sigma + k)
    steepness = tl.minimum(tl.maximum(inverse * inverse * (0.5 * LOG2E), 1e-30), LARGEST)
    return tl.exp2(distance * distance * -steepness), distance, inverse


@triton.jit
def _add_at(table: tl.tensor, k: tl.tensor, x: tl.tensor, CONST: tl.constexpr) -> tl.tensor:
    return tl.where(tl.arange(0, CONST.padded_width)[None, :] == k, table + x[:, None], table)


@triton.jit
def _counts_start(CONST: tl.constexpr) -> tl.tuple:
    return (tl.zeros([CONST.rows, CONST.padded_width], tl.float32),)


@triton.jit
def _counts_update(
    state: tl.tuple,
    s: tl.tensor,
    at: tl.tensor,
    signs: tl.tensor,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tuple:
    counts = state[0]
    for k in range(CONST.width):
        counts = _add_at(counts, k, tl.sum(_kernel(s, k, settings)[0], 1), CONST)
    return (counts,)


@triton.jit
def _counts_value(
    state: tl.tuple, k: tl.tensor, weights: tl.tensor, settings: Settings, CONST: tl.constexpr
) -> tl.tensor:
    count = tl.sum(tl.where(tl.arange(0, CONST.padded_width)[None, :] == k, state[0], 0.0), 1)
    return nan_unless(tl.load(settings.sigma + k) > 0, count)


@triton.jit
def _counts_term(count: tl.tensor, settings: Settings) -> tl.tensor:
    return tl.log(_larger(count + settings.shift, settings.floor))


@triton.jit
def _counts_slopes(
    s: tl.tensor,
    upstream: tl.tensor,
    values: tl.tensor,
    entries: tl.tensor,
    real: tl.tensor,
    parameters: tl.tuple,
    settings: Settings,
    CONST: tl.constexpr,
) -> tl.tuple:
    by_mu, by_sigma = parameters
    # Not -inf, whose product with its height of zero would be NaN.
    s = _larger(s, -1e18)
    slopes = tl.zeros_like(s)
    for k in range(CONST.width):
        height, distance, inverse = _kernel(s, k, settings)
        pull = height * tl.load(upstream + entries * CONST.width + k, real, 0.0)[:, None] * distance
        pull *= inverse * inverse
        slopes -= pull
        by_mu = _add_at(by_mu, k, tl.sum(pull, 1), CONST)
        by_sigma = _add_at(by_sigma, k, tl.sum(pull * distance, 1) * inverse, CONST)
    return slopes, (by_mu, by_sigma)


_YES = tl.constexpr(True)
FOLDS = {
    "max": Fold(_max_start, _max_update, _max_value, _unchanged, ignores_repeats=_YES),
    "ceiling": Fold(
        _ceiling_start, _ceiling_update, _ceiling_value, _unchanged, ignores_repeats=_YES
    ),
    "logsumexp": Fold(
        _smooth_start, _smooth_update, _smooth_value, _unchanged, slopes=_smooth_slopes
    ),
    "counts": Fold(
        _counts_start,
        _counts_update,
        _counts_value,
        _counts_term,
        slopes=_counts_slopes,
        scores_empty_documents=_YES,
    ),
}
ARGMAX = FOLDS["max"]._replace(start=_argmax_start, update=_argmax_update, winner=_argmax_winner)
