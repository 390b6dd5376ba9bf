"""What the search kernels share."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

LOWEST_KEY = tl.constexpr(-(1 << 63))
TINY = tl.constexpr(2.0**-126)
LAST_PLACE = tl.constexpr((1 << 32) - 1)


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, compiled once for all sizes, and for all addresses but those of `aligned`."""

    def jit(function: Callable[..., None]) -> Any:
        names = inspect.signature(function).parameters
        varying = [name for name in names if name.islower() and name not in aligned]
        return triton.jit(function, do_not_specialize=varying)

    return jit


@triton.jit
def tokens_of(
    query: tl.tensor, offsets: tl.tensor, length: tl.tensor, tokens: tl.tensor
) -> tl.tuple:
    """Its first token, and one past its last. Scoring gives NaN where offsets are out of range."""
    first, end = query * length, (query + 1) * length
    if offsets is not None:
        first = tl.minimum(tl.maximum(tl.load(offsets + query), 0), tokens)
        end = tl.minimum(tl.load(offsets + query + 1), tokens)
    return first, end


@triton.jit
def key_of(score: tl.tensor, place: tl.tensor) -> tl.tensor:
    """An int64 that is higher for NaN, then for a higher score, then for an earlier place."""
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    ordered = tl.where(score != score, 0x7FFFFFFF, bits ^ (bits >> 31 & 0x7FFFFFFF))
    return ordered.to(tl.int64) << 32 | LAST_PLACE - place.to(tl.int64)


@triton.jit
def place_of(key: tl.tensor) -> tl.tensor:
    return LAST_PLACE - (key & LAST_PLACE)
