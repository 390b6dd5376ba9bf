"""Tile shapes for the backward kernels, from the chip and the variant.

No tile has both 64 rows and 4 warps, so none gets Hopper's asynchronous products. A loaded tile
here feeds several products and the norms, for which Triton gives those one buffer too few. Their
weights also come from registers, which ptxas before 13.3 may reuse too early.
"""

from functools import cache
from typing import NamedTuple

from lateops._backends.triton.tiles import Chip, Tile, power_of_two
from lateops._backends.triton.variants import VECTOR_BYTES, Variant
from lateops._core.codecs import BFLOAT16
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
    warp_bytes = 8192 if variant.d.aligned else 4096  # narrow loads take more registers
    rows = min(max(warps * warp_bytes // row_bytes, 1), warps * 32)
    tokens = min(2, rows)
    sums = min(max(warps * 32 * VECTOR_BYTES // row_bytes, tokens), rows)
    return Gather(rows // tokens, tokens, sums, depth, warps)


def _is_light(variant: Variant) -> bool:
    """Whether no rows pass through registers, on their way to the tensor cores or afterwards."""
    reloads_rows = variant.normalize or variant.d.weighted
    sides = (variant.q, variant.d)
    return not reloads_rows and all(side.codec is BFLOAT16 and side.aligned for side in sides)


def _sparse_tile(variant: Variant) -> Tile:
    """`rows` is how many of a block's entries one product sums.

    Their addresses are loaded too, so five stages put two tiles under way.
    """
    tile = Tile(32, 32, gradient_depth(variant.dim), warps=4, stages=5, registers=255, programs=2)
    return tile._replace(warps=2, registers=200, programs=5) if _is_light(variant) else tile


def _dense_tile(variant: Variant) -> Tile:
    depth = gradient_depth(variant.dim)
    has_wide_copies = variant.product.bits < 32 and variant.q.aligned and variant.d.aligned
    if not has_wide_copies or variant.dim > depth:
        depth = min(depth, 64 if has_wide_copies else 32)
    # Unless a deep product follows at once, Triton would give two warps the same 16 of 32 rows.
    # A thread also holds each of its rows' upstream gradients.
    is_tall = 32 < variant.dim <= depth and variant.width <= 12
    return Tile(32 if is_tall else 16, 32, depth, warps=4, stages=3, registers=255, programs=8)


@cache
def backward_tiles(chip: Chip, variant: Variant) -> tuple[Tile, ...]:
    """The best tile first, and last one without a pipeline."""
    is_sparse = FOLDS[variant.fold].backward is Backward.SPARSE
    best = _sparse_tile(variant) if is_sparse else _dense_tile(variant)
    # Left without a limit, ptxas sometimes spills to get down to 128 registers.
    cautious = best._replace(warps=4, stages=1, registers=255, programs=4)
    if not chip.capability:  # Triton 3.6 fails to compile a pipelined float16 loop for AMD
        return (cautious._replace(registers=None),)
    return best, cautious


def dense_document_options(variant: Variant) -> dict[str, int]:
    """Where the dense document kernel departs from its tile.

    A listed document mostly meets one query. A pipeline would never fill, and only more programs
    on a multiprocessor can hide the loads.
    """
    return {"num_stages": 1} if variant.listed else {}
