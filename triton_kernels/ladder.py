"""K-NRM's kernels: how steep one is, and when several can share their exponentials."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.arguments import LARGEST, LOG2E, Settings

FEWEST_RUNGS, MOST_RUNGS = tl.constexpr(5), tl.constexpr(11)


class Ladder(NamedTuple):
    """The kernels after the first, if like K-NRM's they are evenly spaced and of one width.

    With x the distance to the middle one, the height of the nth from it is
        2 ** (-c x^2) * (2 ** (2 c step x)) ** n * 2 ** (-c (n step)^2),
    which takes three exponentials for all. The last factor waits until the document's end.
    """

    centre: Any
    step: Any  # 0 if the kernels make no ladder
    steepness: Any  # c


@triton.jit
def steepness_of(sigma: tl.tensor) -> tl.tensor:
    """The c for which a height is 2 ** (-c distance^2)."""
    inverse = 1.0 / sigma
    return tl.minimum(tl.maximum(inverse * inverse * (0.5 * LOG2E), 1e-30), LARGEST)


@triton.constexpr_function
def may_climb(CONST: Any) -> bool:
    """Only cosines keep every factor in float's range."""
    return bool(CONST.normalize and FEWEST_RUNGS <= CONST.width - 1 <= MOST_RUNGS)


@triton.jit
def find_ladder(settings: Settings, CONST: tl.constexpr) -> Ladder:
    middle: tl.constexpr = CONST.width // 2
    centre, sigma = tl.load(settings.mu + middle), tl.load(settings.sigma + middle)
    step = 0.0
    if may_climb(CONST):
        ks = tl.arange(0, CONST.padded_width)
        is_rung = (ks > 0) & (ks < CONST.width)
        mus, sigmas = tl.load(settings.mu + ks, is_rung), tl.load(settings.sigma + ks, is_rung)
        step = tl.load(settings.mu + CONST.width - 1) - tl.load(settings.mu + 1)
        step /= CONST.width - 2
        fits = (tl.abs(mus - centre - (ks - middle) * step) < 1.5e-7) & (sigmas == sigma)
        furthest = tl.maximum(1 + tl.abs(centre), tl.abs(step) * middle)
        fits &= furthest * furthest < 128 * sigmas * sigmas
        step = tl.where(tl.min(tl.where(is_rung, fits.to(tl.int32), 1), 0) == 1, step, 0.0)
    return Ladder(centre, step, steepness_of(sigma))
