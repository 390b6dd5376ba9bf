"""Tile shapes, computed from the chip, dtype and D. Nothing is autotuned.

Every tile fits 99 KB of shared memory, which is what consumer cards have, and 64 KB on AMD.
`python bench/run.py sweep` times the alternatives on a GPU.
"""

from typing import NamedTuple

NARROW_ROWS = 32
QUERIES_PER_TILE = 16  # at most; shorter queries leave rows of the tile unused


class Chip(NamedTuple):
    capability: int  # 90 for sm_90, and 0 for AMD
    multiprocessors: int


class Work(NamedTuple):
    """All that a tile depends on, besides the chip. No length is in it."""

    element_bytes: int
    dim: int
    aligned: bool  # rows start at multiples of 16 bytes
    normalize: bool
    dense: bool  # a fold with exponentials
    # At most NARROW_ROWS query tokens meet each document, so memory is the limit.
    narrow: bool = False

    @property
    def is_light(self) -> bool:
        """Whether it needs few registers."""
        fits = self.element_bytes < 4 and self.aligned and self.dim <= _depth(self)
        return fits and not (self.normalize or self.dense)


class Tile(NamedTuple):
    rows: int  # query tokens
    columns: int  # document tokens
    depth: int  # of one product. When it covers D, the query rows stay loaded.
    warps: int
    stages: int
    registers: int | None = None  # per thread at most, on NVIDIA


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _depth(work: Work) -> int:
    # Unaligned rows are loaded through registers, element by element, so fewer fit.
    whole, step = (256, 128) if work.aligned else (64, 64)
    covering = max(power_of_two(work.dim), 32 // work.element_bytes, 16)
    return covering if covering * work.element_bytes <= whole else step // work.element_bytes


def forward_tile(chip: Chip, work: Work) -> Tile:
    depth = _depth(work)
    if work.narrow:
        return Tile(NARROW_ROWS, 64, depth, 4, 3)
    if work.dense or (work.normalize and work.dim > depth):
        return Tile(64, 32 if work.element_bytes == 4 else 64, depth, 4, 3)
    # With 128 registers two programs share a multiprocessor: one folds while the other multiplies.
    # Only Hopper's matrix instruction leaves enough of them for that.
    return Tile(128, 64, depth, 8, 3, 128 if work.is_light and chip.capability == 90 else None)


def backward_tile(chip: Chip, work: Work) -> Tile:
    if work.is_light:  # each warp repeats the addressing, so four do half the work of eight
        if chip.capability == 90:  # with 168 registers, three programs share a multiprocessor
            return Tile(32, 64, _depth(work), 4, 3, 168)
        return Tile(32, 64, _depth(work), 4, 1)
    columns = 32 if work.dense else 64
    if chip.capability:  # left to itself, ptxas sometimes spills to get down to 128 registers
        return Tile(32, columns, _depth(work), 8, 2, 255)
    # AMD's warps have 64 threads, and Triton 3.6 fails to compile a pipelined float16 loop for it.
    return Tile(32, columns, _depth(work), 4, 1)


def gradient_depth(dim: int) -> int:
    """How many of a gradient's columns one program sums."""
    return min(max(power_of_two(dim), 16), 128)


def whole_rows(dim: int) -> int:
    """How many rows of all D columns a program holds at once."""
    return min(max(4096 // power_of_two(dim), 1), 32)
