"""The slopes of K-NRM's soft counts.

With z = (s - mu) / sigma, a kernel's slope is -exp(-z^2 / 2) z / sigma. When all kernels after the
first are evenly spaced and equally wide, they form a ladder that takes three exponentials in all.
With x the distance to its middle rung, the rung that lies o further on has the height

    exp(-x^2 / 2 sigma^2) * exp(o x / sigma^2) * exp(-o^2 / 2 sigma^2),

whose second factor is a power of one number, and whose third does not depend on x.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.arguments import LOG2E, Settings
from lateops.triton_kernels.gradients.pairs import Notes, Saved

Z_UNIT = tl.constexpr((LOG2E.value / 2) ** 0.5)  # in which a height is 2^(-z^2)
SHARPEST = tl.constexpr(1e18)  # 1 / sigma at most, so that z^2 is finite
FEWEST_RUNGS = tl.constexpr(5)  # that pay for a ladder


class Kernels(NamedTuple):
    mu: Any
    sigma: Any
    is_ladder: Any  # whether kernels 1 to K - 1 are; None if that was not asked
    middle: Any  # the centre of kernel K // 2
    step: Any
    precision: Any  # 1 / sigma^2


@triton.jit
def _find_ladder(mu: tl.tensor, sigma: tl.tensor, CONST: tl.constexpr) -> Kernels:
    MIDDLE: tl.constexpr = CONST.width // 2
    middle, width = tl.load(mu + MIDDLE), tl.load(sigma + MIDDLE)
    step = (tl.load(mu + (CONST.width - 1)) - tl.load(mu + 1)) / (CONST.width - 2)
    k = tl.arange(0, CONST.padded_width)
    is_rung = (k > 0) & (k < CONST.width)
    fits = tl.abs(tl.load(mu + k, is_rung, 0.0) - middle - (k - MIDDLE) * step) < 1e-7
    fits = fits & (tl.load(sigma + k, is_rung, 0.0) == width)
    misfits = tl.sum(tl.where(fits, 0, is_rung.to(tl.int32)), 0)
    # No factor may leave float32's range for any cosine.
    furthest, precision = tl.maximum(tl.abs(middle) + 1, tl.abs(step) * MIDDLE), 1 / width / width
    is_ladder = (misfits == 0) & (furthest * furthest * precision < 128)
    return Kernels(mu, sigma, is_ladder, middle, step, precision)


@triton.jit
def prepare(settings: Settings, LEARNS: tl.constexpr, CONST: tl.constexpr) -> Kernels:
    if CONST.normalize and CONST.width > FEWEST_RUNGS and not LEARNS:
        kernels = _find_ladder(settings.mu, settings.sigma, CONST)
    else:
        kernels = Kernels(settings.mu, settings.sigma, None, None, None, None)
    return kernels


@triton.jit
def open_rows(
    saved: Saved, entries: tl.tensor, real: tl.tensor, kernels: Kernels, CONST: tl.constexpr
) -> tl.tuple:
    """The rows' upstream gradient for each kernel. A rung's includes its third factor."""
    own, upstream = saved.upstream + entries * CONST.width, ()
    for k in tl.static_range(CONST.width):
        gradient = tl.load(own + k, real, 0.0)
        if kernels.is_ladder is not None and k > 0:
            offset = kernels.step * (k - CONST.width // 2)
            factor = tl.exp2(offset * offset * kernels.precision * (-LOG2E / 2))
            gradient *= tl.where(kernels.is_ladder, factor, 1.0)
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
    upstream: tl.tuple, s: tl.tensor, kernels: Kernels, CONST: tl.constexpr
) -> tl.tensor:
    """The sum of gradient * height * (o - x) / sigma^2."""
    MIDDLE: tl.constexpr = CONST.width // 2
    x = s - kernels.middle
    height = tl.exp2(x * x * (kernels.precision * (-LOG2E / 2)))
    rise = x * (kernels.step * kernels.precision * LOG2E)
    above, moment_above = _climb(
        upstream, height, tl.exp2(rise), MIDDLE, 1, CONST.width - 1 - MIDDLE
    )
    below, moment_below = _climb(upstream, height, tl.exp2(-rise), MIDDLE, -1, MIDDLE - 1)
    total = above + below + height * upstream[MIDDLE][:, None]
    return ((moment_above - moment_below) * kernels.step - total * x) * kernels.precision


@triton.jit
def _less_pulls(
    found: tl.tensor, upstream: tl.tuple, s: tl.tensor, kernels: Kernels, CONST: tl.constexpr
) -> tl.tensor:
    for k in tl.static_range(1, CONST.width):
        found -= _pull(upstream[k], s, kernels, k)[0]
    return found


@triton.jit
def _add_at(table: tl.tensor, k: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, table.shape[1])[None, :] == k, table + x[:, None], table)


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
        if kernels.is_ladder is None:
            found = _less_pulls(found, upstream, s, kernels, CONST)
        elif kernels.is_ladder:
            found += _ladder_slopes(upstream, s, kernels, CONST)
        else:
            found = _less_pulls(found, upstream, s, kernels, CONST)
    else:
        (by_mu, by_sigma), found = parameters, tl.zeros_like(s)
        for k in tl.static_range(CONST.width):
            pull, z = _pull(upstream[k], s, kernels, k)
            pull = tl.where(d_real[None, :], pull, 0.0)
            found -= pull
            by_mu = _add_at(by_mu, k, tl.sum(pull, 1))
            by_sigma = _add_at(by_sigma, k, tl.sum(pull * z, 1))
        parameters = by_mu, by_sigma
    return tl.where(d_real[None, :], found, 0.0), parameters
