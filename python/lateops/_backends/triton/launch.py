"""Turns a problem and a tile into the arguments that the kernels of both passes take."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from lateops._backends.triton.tiles import QUERIES_PER_TILE, Chip, Tile, power_of_two
from lateops._backends.triton.variants import SideVariant, Variant, strides_of
from lateops._core.codecs import BFLOAT16, BITS, FLOAT16, FLOAT32, INT8
from lateops._core.problem import Problem, Side
from lateops.triton_kernels.arguments import (
    Constants,
    Pairing,
    Settings,
    SideArguments,
    constants,
    opaque,
)
from lateops.triton_kernels.codecs import DECODERS

FUSED = {"enable_fp_fusion": True}
PRODUCT_TYPES = {
    FLOAT32: tl.float32,
    FLOAT16: tl.float16,
    BFLOAT16: tl.bfloat16,
    INT8: tl.int8,
    # A multiprocessor counts the bits of 16 words a cycle, which is 4 similarities at D = 128.
    # Spreading bits into bytes leaves room for 6 with 32 query tokens, and for more with more.
    BITS: tl.int8,
}


class Launch(NamedTuple):
    q: SideArguments
    d: SideArguments
    pairing: Pairing
    settings: Settings
    constants: Constants
    chunks: int  # tiles per query
    slices: int  # of the slots
    programs: int
    options: dict[str, Any]  # for Triton's compiler


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@cache
def _chip_of(device: torch.device) -> Chip:
    if device.type == "cpu":  # the interpreter
        return Chip(90, 1)
    found = torch.cuda.get_device_properties(device)
    capability = 0 if torch.version.hip else 10 * found.major + found.minor
    return Chip(capability, found.multi_processor_count)


def chip_of(device: torch.device) -> Chip:
    """To name another chip for every caller at once, patch `_chip_of`."""
    return _chip_of(device)


def _side_arguments(side: Side, variant: SideVariant) -> SideArguments:
    values, rows, alignment = side.values, side.rows, variant.alignment
    strides = strides_of(values)
    return SideArguments(
        rows=_as_bytes(values) if values.itemsize == 1 else values,
        offsets=rows.offsets,
        mask=None if side.mask is None else side.mask.view(torch.uint8),
        weight=side.weight,
        **side.tables._asdict(),
        decode=DECODERS[side.codec.name],
        columns=tl.constexpr(variant.columns),
        alignment=tl.constexpr(alignment),
        items=opaque(rows.count),
        length=opaque(rows.length),
        tokens=opaque(math.prod(rows.token_shape)),
        group_size=opaque(values.shape[1]) if variant.grouped else None,
        group_stride=opaque(strides.group // alignment),
        item_stride=opaque(strides.item // alignment),
        row_stride=opaque(strides.row // alignment),
    )


def _as_bytes(values: Tensor) -> Tensor:
    """Chips before sm_89 take no pointer to float8."""
    return values.view(torch.int8)


def _precision(chip: Chip, variant: Variant) -> str:
    if not chip.capability or variant.product is not FLOAT32:
        return "ieee"
    return "tf32" if variant.allows_tf32 else "tf32x3"


def _slots_per_program(slots: int, most: int, query_tiles: int, at_once: int) -> int:
    """As few as fill the waves of programs that the launch needs in any case."""
    waves = ceil_div(query_tiles * ceil_div(slots, most), at_once)
    return ceil_div(slots, waves * at_once // query_tiles)


def prepare(
    problem: Problem,
    variant: Variant,
    tile: Tile,
    multiprocessors: int | None = None,
    granule: int = 1,
    most_slots: int | None = None,
) -> Launch:
    """`multiprocessors` stands in for the chip's own count, and changes no compiled kernel.

    A query's rows in a tile are a multiple of `granule`, and a program takes at most `most_slots`.
    """
    queries, fold, (listed, slots, candidates) = problem.q.rows, problem.fold, problem.pairing
    chip, length = chip_of(problem.q.values.device), max(queries.length, 1)
    span = min(ceil_div(length, granule) * granule, tile.rows)
    most_queries = 1 if listed else min(tile.rows // granule, QUERIES_PER_TILE)
    queries_per_tile = min(tile.rows // span, most_queries)
    chunks = ceil_div(length, tile.rows)
    query_tiles = ceil_div(queries.count, queries_per_tile) * chunks
    at_once = tile.programs * (multiprocessors or chip.multiprocessors)
    slots_per_program = _slots_per_program(slots, most_slots or slots, query_tiles, at_once)
    slices = ceil_div(slots, slots_per_program)

    options = {"num_warps": tile.warps, "num_stages": tile.stages, **FUSED}
    if tile.registers:
        options["maxnreg"] = tile.registers
    return Launch(
        q=_side_arguments(problem.q, variant.q),
        d=_side_arguments(problem.d, variant.d),
        pairing=Pairing(
            candidates=candidates,
            slots=opaque(slots),
            slot_step=opaque(slots if listed else 0),
            span=opaque(span),
            queries_per_tile=opaque(queries_per_tile),
            chunks=opaque(chunks),
            tiles=opaque(query_tiles),
            slots_per_program=opaque(slots_per_program),
        ),
        settings=Settings(
            mu=fold.mu,
            sigma=fold.sigma,
            thresholds=fold.thresholds,
            empty_score=problem.empty_score,
            shift=fold.shift,
            floor=fold.floor,
            temperature=fold.temperature,
        ),
        constants=constants(
            rows=tile.rows,
            columns=tile.columns,
            depth=tile.depth,
            resident=tile.resident,
            lanes=tile.lanes,
            dim=problem.dim,
            product=PRODUCT_TYPES[problem.product],
            precision=_precision(chip, variant),
            normalize=problem.normalize,
            width=fold.width,
            padded_width=power_of_two(fold.width),
            most_queries=most_queries,
        ),
        chunks=chunks,
        slices=slices,
        programs=query_tiles * slices,
        options=options,
    )
