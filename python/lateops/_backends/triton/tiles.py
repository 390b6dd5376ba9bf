"""Tile shapes for the forward kernel, from the chip and the variant.

Each kind of work has a list of shapes, best first, and a chip takes those that it has room for.
`python bench/sass.py` shows the code of the first, and `python -m lateops tune` times them all.
"""

from functools import cache
from typing import NamedTuple

from lateops._backends.triton.variants import SideVariant, Variant
from lateops._core.codecs import FLOAT32
from lateops._core.folds import FOLDS, Backward

QUERIES_PER_TILE = 16  # at most; shorter queries leave rows of the tile unused
LONGEST_RESIDENT_ROW = 1024  # bytes
REGISTERS = 1 << 16  # of a multiprocessor
RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each program
FAST_TILES = 2  # for each variant


class Chip(NamedTuple):
    capability: int  # 90 for sm_90, and 0 for AMD
    multiprocessors: int

    @property
    def shared_bytes(self) -> int:
        """For one program, at most."""
        return {0: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(self.capability, 99) << 10

    @property
    def has_warp_groups(self) -> bool:
        """Whether four warps multiply 64 rows together, straight from shared memory."""
        return 90 <= self.capability < 120


class Tile(NamedTuple):
    rows: int  # query tokens
    columns: int  # document tokens
    depth: int  # of one product
    warps: int
    stages: int
    registers: int | None = None  # per thread at most, on NVIDIA
    programs: int = 1  # that a multiprocessor runs at once
    resident: bool = False  # whether the queries stay on the chip, for all of D
    lanes: int = 4  # the threads that hold one row's similarities


class Shape(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 3


# With 256 rows, each byte from L2 feeds enough products to keep Hopper's tensor cores busy.
LARGE = (Shape(256, 64, 8), Shape(256, 128, 8))
MEDIUM = (Shape(128, 64, 8), Shape(128, 32, 8))
SMALL = (Shape(64, 64, 4), Shape(64, 32, 4), Shape(64, 32, 4, 2))
NARROW = (Shape(32, 64, 4), Shape(32, 32, 4), Shape(32, 32, 4, 2))
# Two warps that each own their rows, so that sums meet without a barrier.
NARROW_SUMS = (Shape(32, 32, 2), Shape(32, 16, 2))


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _is_streamed(side: SideVariant) -> bool:
    """Whether asynchronous copies can fetch its rows. Others pass through registers."""
    return side.copy_bytes >= 4


def _is_direct(side: SideVariant, variant: Variant) -> bool:
    """Whether the tensor cores read the very bytes that were copied."""
    return side.codec is variant.product and variant.product is not FLOAT32 and _is_streamed(side)


def _depth(variant: Variant) -> int:
    """It is the same for every fold and tile, which therefore all see the same similarities."""
    element_bytes = variant.product.dtype.itemsize
    is_streamed = all(_is_streamed(side) or side.codec.bits == 1 for side in (variant.q, variant.d))
    most = min((256 if is_streamed else 64) // element_bytes, 128)
    covering = max(power_of_two(variant.dim), 32 // element_bytes, 16)
    if covering <= most:
        return covering
    divides = variant.dim % most == 0 and variant.dim * element_bytes <= LONGEST_RESIDENT_ROW
    return most if divides or not is_streamed else most // 2


def _shapes(chip: Chip, variant: Variant) -> tuple[Shape, ...]:
    has_exponentials = FOLDS[variant.fold].backward is Backward.DENSE
    if variant.narrow and has_exponentials and variant.width > 1:
        return NARROW_SUMS
    # Unused rows cost Hopper's tensor cores less than loading their operands would.
    if variant.narrow and (has_exponentials or chip.capability != 90):
        return NARROW
    if variant.narrow or has_exponentials or variant.width > 1:
        return SMALL[variant.width > 8 :]
    is_plain = _is_direct(variant.d, variant) and not variant.normalize
    return (LARGE if variant.crowded and is_plain and chip.has_warp_groups else ()) + MEDIUM + SMALL


def _shared_bytes(chip: Chip, variant: Variant, tile: Tile) -> int:
    """An upper estimate."""
    elements = -(-variant.dim // tile.depth) * tile.depth if tile.resident else tile.depth
    operand_bytes = elements * variant.product.dtype.itemsize
    # Three products of TF32 make one of float32, and each operand is split in two for them.
    parts = 2 if variant.product is FLOAT32 and chip.capability else 1

    def streamed(side: SideVariant, count: int) -> int:
        if _is_direct(side, variant):
            in_use = chip.has_warp_groups and max(tile.rows, tile.columns) >= 64
            return count * operand_bytes * max(tile.stages - (not in_use), 1)
        stored_bytes = elements * 4 if side.has_centroids else elements * side.codec.bits // 8
        converted_bytes = operand_bytes * (parts if chip.has_warp_groups else 1)
        return count * (stored_bytes * (tile.stages - 1) + converted_bytes)

    queries = tile.rows * operand_bytes * parts if tile.resident else streamed(variant.q, tile.rows)
    is_lean = chip.capability == 90 and variant.width == 1 and not variant.normalize
    for_reductions = 1024 if is_lean else 6144
    return queries + streamed(variant.d, tile.columns) + for_reductions


def _lanes(chip: Chip, variant: Variant, shape: Shape) -> int:
    """Four for each warp across the tile, as Triton places them. A wrong guess only costs time."""
    if chip.has_warp_groups and shape.rows >= 64:
        return 4
    if variant.normalize and variant.product is not FLOAT32:  # there are two products
        return 4 if shape.rows >= shape.columns else 4 * shape.warps
    down, across, lanes = shape.rows // 16, shape.columns // 8, 4
    for _ in range(shape.warps.bit_length() - 1):
        if down >= across:
            down //= 2
        else:
            across, lanes = across // 2, lanes * 2
    return lanes


def _tile(chip: Chip, variant: Variant, shape: Shape, resident: bool) -> Tile:
    stages = min(shape.stages, 3 if chip.capability else 2)
    tile = Tile(shape.rows, shape.columns, _depth(variant), shape.warps, stages, resident=resident)
    room = (chip.shared_bytes + RESERVED_BYTES) // (
        _shared_bytes(chip, variant, tile) + RESERVED_BYTES
    )
    # With 128 registers two programs of eight warps fit: one folds while the other multiplies.
    is_light = resident and variant.product is not FLOAT32 and not variant.d.has_centroids
    is_light = is_light and variant.width == 1 and _is_streamed(variant.d)
    # Without warp groups, the operands of the norms' product need registers too.
    is_light = is_light and (not variant.normalize or (chip.has_warp_groups and shape.rows >= 64))
    registers = 128 if is_light and room * shape.warps > 8 else 255
    return tile._replace(
        registers=registers if chip.capability else None,
        programs=min(room, REGISTERS // (32 * shape.warps * registers)),
        lanes=_lanes(chip, variant, shape),
    )


@cache
def forward_tiles(chip: Chip, variant: Variant) -> tuple[Tile, ...]:
    """The best tile first, and last a small one without a pipeline.

    They do not depend on which results are wanted, so scores are the same with gradients.
    """
    depth, shapes = _depth(variant), _shapes(chip, variant)
    row_bytes = variant.dim * variant.product.dtype.itemsize
    # Rows that pass through registers are unrolled over two slices at most.
    is_direct = _is_direct(variant.d, variant)
    may_reside = row_bytes <= LONGEST_RESIDENT_ROW if is_direct else variant.dim <= 2 * depth
    resident = [_tile(chip, variant, shape, True) for shape in shapes if may_reside]
    smaller = [shape for shape in shapes if shape.columns <= 64 and variant.dim > depth]
    reloading = [_tile(chip, variant, shape, False) for shape in smaller]
    fast = [tile for tile in resident + reloading if tile.programs]
    cautious = _tile(chip, variant, Shape(64, 32, 4, 1), variant.dim <= depth)
    return *fast[:FAST_TILES], cautious
