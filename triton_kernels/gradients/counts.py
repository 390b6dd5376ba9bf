"""The slopes of K-NRM's soft counts, unrolled over the kernels.

With z = (s - mu) / sigma, a kernel's slope is -exp(-z^2 / 2) z / sigma. Those that form a ladder
share their exponentials, unless mu or sigma is learned.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.arguments import LOG2E, Settings
from lateops.triton_kernels.gradients.pairs import Notes, Saved
from lateops.triton_kernels.ladder import Ladder, find_ladder, may_climb

Z_UNIT = tl.constexpr((LOG2E.value / 2) ** 0.5)  # in which a height is 2^(-z^2)
SHARPEST = tl.constexpr(1e18)  # 1 / sigma at most, so that z^2 is finite


class Kernels(NamedTuple):
    mu: Any
    sigma: Any
    ladder: Any  # None if there can be none


@triton.jit
def prepare(settings: Settings, LEARNS: tl.constexpr, CONST: tl.constexpr) -> Kernels:
    if may_climb(CONST) and not LEARNS:
        kernels = Kernels(settings.mu, settings.sigma, find_ladder(settings, CONST))
    else:
        kernels = Kernels(settings.mu, settings.sigma, None)
    return kernels


@triton.jit
def open_rows(
    saved: Saved, entries: tl.tensor, real: tl.tensor, kernels: Kernels, CONST: tl.constexpr
) -> tl.tuple:
    """The rows' upstream gradient for each kernel. A rung's includes its height's last factor."""
    own, upstream = saved.upstream + entries * CONST.width, ()
    for k in tl.static_range(CONST.width):
        gradient = tl.load(own + k, real, 0.0)
        if kernels.ladder is not None and k > 0:
            offset = kernels.ladder.step * (k - CONST.width // 2)
            gradient *= tl.exp2(offset * offset * -kernels.ladder.steepness)
        upstream += (gradient,)
    return upstream


@triton.jit
def recall(
    saved: Saved,
    notes: Notes,
    entries: tl.tensor,
    real: tl.tensor,
    kernels: Kernels,
    CONST: tl.constexpr,
) -> tl.tuple:
    return open_rows(saved, entries, real, kernels, CONST)


@triton.jit
def _pull(upstream: tl.tensor, s: tl.tensor, kernels: Kernels, k: tl.tensor) -> tl.tuple:
    """Kernel k's gradient of mu, which is minus its slope, and z."""
    inverse = tl.minimum(1 / tl.load(kernels.sigma + k), SHARPEST)
    z = (s - tl.load(kernels.mu + k)) * (inverse * Z_UNIT)
    factor = upstream * (inverse * (1 / Z_UNIT))
    return tl.exp2(-(z * z)) * z * factor[:, None], z * (1 / Z_UNIT)


@triton.jit
def _climb(
    upstream: tl.tuple,
    height: tl.tensor,
    ratio: tl.tensor,
    FROM: tl.constexpr,
    DIRECTION: tl.constexpr,
    RUNGS: tl.constexpr,
) -> tl.tuple:
    """Over one side's rungs n = 1, 2, ..., the sums of gradient * height and of n times that."""
    total, totals = tl.zeros_like(height), tl.zeros_like(height)
    for n in tl.static_range(1, RUNGS + 1):
        height *= ratio
        totals += total
        total += height * upstream[FROM + DIRECTION * n][:, None]
    return total, total * RUNGS - totals


@triton.jit
def _ladder_slopes(
    upstream: tl.tuple, s: tl.tensor, ladder: Ladder, CONST: tl.constexpr
) -> tl.tensor:
    """The sum over the rungs of gradient * height * (n step - x) / sigma^2."""
    MIDDLE: tl.constexpr = CONST.width // 2
    x = s - ladder.centre
    height, rise = tl.exp2(x * x * -ladder.steepness), x * (ladder.step * ladder.steepness * 2)
    above, up_moment = _climb(upstream, height, tl.exp2(rise), MIDDLE, 1, CONST.width - 1 - MIDDLE)
    below, down_moment = _climb(upstream, height, tl.exp2(-rise), MIDDLE, -1, MIDDLE - 1)
    total = above + below + height * upstream[MIDDLE][:, None]
    return ((up_moment - down_moment) * ladder.step - total * x) * (ladder.steepness * (2 / LOG2E))


@triton.jit
def _less_pulls(
    found: tl.tensor, upstream: tl.tuple, s: tl.tensor, kernels: Kernels, CONST: tl.constexpr
) -> tl.tensor:
    for k in tl.static_range(1, CONST.width):
        found -= _pull(upstream[k], s, kernels, k)[0]
    return found


@triton.jit
def _add_at(table: tl.tensor, k: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, table.shape[0])[:, None] == k, table + x[None, :], table)


@triton.jit
def slopes(
    upstream: tl.tuple,
    s: tl.tensor,
    d_real: tl.tensor,
    parameters: tl.tuple,
    kernels: Kernels,
    CONST: tl.constexpr,
) -> tl.tuple:
    if parameters is None:
        found = -_pull(upstream[0], s, kernels, 0)[0]
        if kernels.ladder is None:
            found = _less_pulls(found, upstream, s, kernels, CONST)
        elif kernels.ladder.step != 0:
            found += _ladder_slopes(upstream, s, kernels.ladder, CONST)
        else:
            found = _less_pulls(found, upstream, s, kernels, CONST)
    else:
        (by_mu, by_sigma), found = parameters, tl.zeros_like(s)
        for k in tl.static_range(CONST.width):
            pull, z = _pull(upstream[k], s, kernels, k)
            pull = tl.where(d_real[None, :], pull, 0.0)
            found -= pull
            # Warps split the columns, so a sum over the rows needs no barrier.
            by_mu = _add_at(by_mu, k, tl.sum(pull, 0))
            by_sigma = _add_at(by_sigma, k, tl.sum(pull * z, 0))
        parameters = by_mu, by_sigma
    return tl.where(d_real[None, :], found, 0.0), parameters
