"""Tile shapes for the backward kernels, from the chip and the variant.

No tile has both 64 rows and 4 warps, so none gets Hopper's asynchronous products. A loaded tile
here feeds several products and the norms, for which Triton gives those one buffer too few. Their
weights also come from registers, which ptxas before 13.3 may reuse too early.
"""

from functools import cache
from typing import NamedTuple

from lateops._backends.triton.tiles import Chip, Tile, power_of_two
from lateops._backends.triton.variants import VECTOR_BYTES, Variant
from lateops._core.folds import FOLDS, Backward


class Gather(NamedTuple):
    """What one program of the sparse query kernel loads at once."""

    slots: int
    tokens: int
    sums: int  # rows of them that it keeps
    depth: int
    warps: int


def whole_depth(dim: int) -> int:
    return max(power_of_two(dim), 16)


def whole_rows(dim: int) -> int:
    """How many rows of all D columns a program holds at once."""
    return min(max(4096 // whole_depth(dim), 1), 32)


def gradient_depth(dim: int) -> int:
    """How many of a gradient's columns one program sums on tensor cores."""
    return min(whole_depth(dim), 128)


def gather_of(variant: Variant) -> Gather:
    """Each thread addresses one row, then loads up to 256 bytes. Listed pairs have few slots."""
    depth = whole_depth(variant.dim)
    warps = max(1 if variant.listed else 2, depth // 1024)
    row_bytes = depth * max(variant.d.codec.bits, variant.product.bits) // 8
    rows = min(max(warps * 8192 // row_bytes, 1), warps * 32)
    tokens = min(2, rows)
    sums = min(max(warps * 32 * VECTOR_BYTES // row_bytes, tokens), rows)
    return Gather(rows // tokens, tokens, sums, depth, warps)


@cache
def backward_tiles(chip: Chip, variant: Variant) -> tuple[Tile, ...]:
    """The best tile first, and last one without a pipeline.

    For the max, `rows` is how many of a block's entries one product sums.
    """
    is_light = variant.product.bits < 32 and variant.q.aligned and variant.d.aligned
    depth = gradient_depth(variant.dim)
    if FOLDS[variant.fold].backward is Backward.SPARSE:
        # Its rows' addresses are loaded too, so five stages put two tiles under way.
        fast = [Tile(32, 32, depth, 2, 5, 200, 5)]
    else:
        if not is_light or variant.dim > depth:
            depth = min(depth, 32)
        fast = [Tile(32, 32, depth, 2, 3, None, 8)]
    cautious = Tile(32, 32, depth, 4, 1, None, 4)
    # Triton 3.6 fails to compile a pipelined float16 loop for AMD.
    return (*fast, cautious) if chip.capability else (cautious,)
