"""Tile shapes for the forward kernel, from the chip and the variant. Nothing is autotuned."""

from functools import cache
from typing import NamedTuple

from lateops._backends.triton.variants import NARROW_ROWS, Variant
from lateops._core.folds import FOLDS, Backward

QUERIES_PER_TILE = 16  # at most; shorter queries leave rows of the tile unused


class Chip(NamedTuple):
    capability: int  # 90 for sm_90, and 0 for AMD
    multiprocessors: int


class Tile(NamedTuple):
    rows: int  # query tokens
    columns: int  # document tokens
    depth: int  # of one product
    warps: int
    stages: int
    registers: int | None = None  # per thread at most, on NVIDIA
    programs: int = 32  # to aim for on each multiprocessor


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def is_dense(variant: Variant) -> bool:
    """Whether the fold has exponentials."""
    return FOLDS[variant.fold].backward is Backward.DENSE


def depth_of(variant: Variant) -> int:
    """A depth that any chip has room for."""
    element_bytes = variant.product.dtype.itemsize
    # Unaligned rows are loaded through registers, element by element, so fewer fit.
    whole, step = (256, 128) if variant.q.aligned and variant.d.aligned else (64, 64)
    covering = max(power_of_two(variant.dim), 32 // element_bytes, 16)
    return covering if covering * element_bytes <= whole else step // element_bytes


def is_light(variant: Variant) -> bool:
    """Whether it needs few registers."""
    fits = variant.product.bits < 32 and variant.q.aligned and variant.d.aligned
    is_plain = not (variant.normalize or is_dense(variant))
    return fits and is_plain and variant.dim <= depth_of(variant)


@cache
def forward_tiles(chip: Chip, variant: Variant) -> tuple[Tile, ...]:
    """The best tile first, and last a small one without a pipeline."""
    depth = depth_of(variant)
    if variant.narrow:
        best = Tile(NARROW_ROWS, 64, depth, 4, 3)
    elif is_dense(variant) or (variant.normalize and variant.dim > depth):
        best = Tile(64, 32 if variant.product.bits == 32 else 64, depth, 4, 3)
    else:
        best = Tile(
            128, 64, depth, 8, 3, 128 if is_light(variant) and chip.capability == 90 else None
        )
    return best, Tile(NARROW_ROWS, 32, depth, 4, 1)
