"""What kernels are given: run-time tuples, and the compile-time constants."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2E = tl.constexpr(1.4426950408889634)
LARGEST = tl.constexpr(3.4e38)
NAN = tl.constexpr(0x7FC00000)  # as bits: Triton takes a NaN global for one that has changed


@triton.jit
def nan_unless(condition: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(condition, x, tl.full([], NAN, tl.int32).to(tl.float32, bitcast=True))


def opaque(number: int) -> int:
    """Hides a size from the specialiser; `size` reveals it.

    Triton compiles a kernel again for a tuple's integer that is 1 or a multiple of 16, whatever
    `do_not_specialize` says. An odd number above 1 is neither.
    """
    return 2 * number + 3


@triton.jit
def size(hidden: tl.tensor) -> tl.tensor:
    return ((hidden >> 1) - 1).to(tl.int64)


class SideArguments(NamedTuple):
    """Tensors come first, and sizes are opaque."""

    rows: Any  # not `values`, which Triton's tuples use themselves
    offsets: Any
    mask: Any
    weight: Any
    scale: Any  # this and the next four are the codec's tables
    centroid_ids: Any
    factors: Any
    centroids: Any
    levels: Any
    decode: Any  # one of codecs.py
    columns: tl.constexpr  # stored, in a row
    alignment: tl.constexpr  # strides count this many stored columns, which lets loads be wide
    items: int
    length: int
    tokens: int
    group_size: int | None  # None unless a 4-D tensor's first two axes cannot be merged
    group_stride: int
    item_stride: int
    row_stride: int


class Pairing(NamedTuple):
    """Sizes are opaque."""

    candidates: Any
    slots: int
    slot_step: int  # between the slots of one query and those of the next; 0 if they share them
    span: int  # a query's rows in one tile
    queries_per_tile: int
    chunks: int  # tiles per query
    tiles: int
    slots_per_program: int


class Settings(NamedTuple):
    mu: Any
    sigma: Any
    thresholds: Any
    empty_score: float
    shift: float
    floor: float
    temperature: float


@dataclass(frozen=True, eq=False)
class Constants:
    """Made by `constants`, once for each set of values, so a launch hashes only its identity."""

    rows: tl.constexpr
    columns: tl.constexpr
    depth: tl.constexpr
    resident: tl.constexpr
    lanes: tl.constexpr
    dim: tl.constexpr
    product: tl.constexpr  # the type that rows are loaded as
    precision: tl.constexpr  # of float32 products
    normalize: tl.constexpr
    width: tl.constexpr
    padded_width: tl.constexpr
    most_queries: tl.constexpr  # per tile


@cache
def constants(**values: object) -> Constants:
    return Constants(**{name: tl.constexpr(value) for name, value in values.items()})
