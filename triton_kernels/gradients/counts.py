"""The slopes of K-NRM's soft counts.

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
MOST_UNROLLED = tl.constexpr(16)  # more kernels take a loop, which compiles far sooner


class Kernels(NamedTuple):
    mu: Any
    sigma: Any
    ladder: Any  # empty where the kernels are taken in a loop


@triton.jit
def prepare(settings: Settings, LEARNS: tl.constexpr, CONST: tl.constexpr) -> Kernels:
    # The sums for mu and sigma leave no registers for each kernel's upstream gradients.
    ladder = () if LEARNS or CONST.width > MOST_UNROLLED else find_ladder(settings, CONST)
    return Kernels(settings.mu, settings.sigma, ladder)


@triton.jit
def open_rows(
    saved: Saved, entries: tl.tensor, real: tl.tensor, kernels: Kernels, CONST: tl.constexpr
) -> tl.tuple:
    """The rows' upstream gradient for each kernel. A rung's includes its height's last factor.

    For kernels that are taken in a loop, it is where that lies, and which rows have one.
    """
    own = saved.upstream + entries * CONST.width
    upstream = () if len(kernels.ladder) > 0 else (own, real)
    for k in tl.static_range(CONST.width if len(kernels.ladder) > 0 else 0):
        gradient = tl.load(own + k, real, 0.0)
        if may_climb(CONST) and k > 0:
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
def _add_at(table: tl.tensor, k: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, table.shape[0])[:, None] == k, table + x[None, :], table)


@triton.jit
def _add_kernel(
    found: tl.tensor,
    parameters: tl.tuple,
    upstream: tl.tensor,
    s: tl.tensor,
    d_real: tl.tensor,
    kernels: Kernels,
    k: tl.tensor,
) -> tl.tuple:
    """The slopes and the parameters' gradients, with kernel k's added."""
    inverse = tl.minimum(1 / tl.load(kernels.sigma + k), SHARPEST)
    z = (s - tl.load(kernels.mu + k)) * (inverse * Z_UNIT)
    pull = tl.exp2(-(z * z)) * z * (upstream * (inverse * (1 / Z_UNIT)))[:, None]
    if len(parameters) > 0:  # warps split the columns, so a sum over the rows needs no barrier
        by_mu = tl.where(d_real, tl.sum(pull, 0), 0.0)
        by_sigma = tl.where(d_real, tl.sum(pull * z, 0) * (1 / Z_UNIT), 0.0)
        parameters = _add_at(parameters[0], k, by_mu), _add_at(parameters[1], k, by_sigma)
    return found - pull, parameters


@triton.jit
def slopes(
    upstream: tl.tuple,
    s: tl.tensor,
    d_real: tl.tensor,
    parameters: tl.tuple,
    kernels: Kernels,
    CONST: tl.constexpr,
) -> tl.tuple:
    found = tl.zeros_like(s)
    if len(kernels.ladder) == 0:
        for k in range(CONST.width):
            gradient = tl.load(upstream[0] + k, upstream[1], 0.0)
            found, parameters = _add_kernel(found, parameters, gradient, s, d_real, kernels, k)
    elif not may_climb(CONST):
        for k in tl.static_range(CONST.width):
            found, parameters = _add_kernel(found, parameters, upstream[k], s, d_real, kernels, k)
    else:
        found = _add_kernel(found, (), upstream[0], s, d_real, kernels, 0)[0]
        if kernels.ladder.step != 0:
            found += _ladder_slopes(upstream, s, kernels.ladder, CONST)
        else:
            for k in tl.static_range(1, CONST.width):
                found = _add_kernel(found, (), upstream[k], s, d_real, kernels, k)[0]
    return tl.where(d_real[None, :], found, 0.0), parameters
