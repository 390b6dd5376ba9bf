"""Turns a problem into kernel launches."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lateops._backends.gradients import allocate_gradients, pairs_by_document, with_kernel_gradients
from lateops._backends.triton import repeats, tiles
from lateops._backends.triton.tiles import Chip, Tile, Work, power_of_two
from lateops._core.folds import Backward
from lateops._core.problem import Gradients, Problem, Results, Side
from lateops.triton_kernels import arguments
from lateops.triton_kernels.arguments import Pairing, Plan, Settings, SideArguments, opaque
from lateops.triton_kernels.backward import (
    Saved,
    dense_query_kernel,
    document_kernel,
    sparse_query_kernel,
)
from lateops.triton_kernels.finish import Outputs, finish_kernel
from lateops.triton_kernels.folds import ARGMAX, FOLDS
from lateops.triton_kernels.forward import forward_kernel

# Programs per multiprocessor. Many even out ragged work; few keep partial sums small.
FORWARD_PROGRAMS, BACKWARD_PROGRAMS = 32, 4
_FUSED = {"enable_fp_fusion": True}


class Launch(NamedTuple):
    q: SideArguments
    d: SideArguments
    pairing: Pairing
    settings: Settings
    plan: Plan
    chunks: int  # tiles per query
    slices: int  # of the slots
    programs: int
    options: dict[str, Any]


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@cache
def chip_of(device: torch.device) -> Chip:
    if device.type == "cpu":  # the interpreter
        return Chip(90, 1)
    found = torch.cuda.get_device_properties(device)
    capability = 0 if torch.version.hip else 10 * found.major + found.minor
    return Chip(capability, found.multi_processor_count)


def _strides(values: Tensor) -> tuple[int, ...]:
    """Between groups, items and rows. An axis of one element may have any stride, so it gets 0."""
    steps = zip(values.shape[:-1], values.stride(), strict=False)
    return (0, 0, *[stride if count > 1 else 0 for count, stride in steps])[-3:]


def _side_arguments(side: Side, strides: tuple[int, ...], alignment: int) -> SideArguments:
    values, offsets, length = side.values, side.rows.offsets, side.rows.length
    mask, weight, scale = side.mask, side.weight, side.tables.scale
    group, item, row = strides
    group_size = None
    if values.ndim == 4:
        if values.shape[1] == 1:
            item = group
        elif values.shape[0] > 1 and group != item * values.shape[1]:
            group_size = opaque(values.shape[1])
    return SideArguments(
        values,
        offsets,
        None if mask is None else mask.view(torch.uint8),
        weight,
        scale,
        opaque(side.rows.count),
        opaque(length),
        opaque(math.prod(values.shape[:-1])),
        group_size,
        opaque(group // alignment),
        opaque(item // alignment),
        opaque(row // alignment),
    )


def _precision(chip: Chip, problem: Problem) -> str:
    if not chip.capability or problem.q.values.dtype is not torch.float32:
        return "ieee"
    allowed = (
        not problem.fold.needs_exact_products
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    return "tf32" if allowed else "tf32x3"


def _prepare(problem: Problem, choose: Callable[[Chip, Work], Tile], density: int) -> Launch:
    """`density` is the number of programs to aim for on each multiprocessor."""
    q, d, (listed, slots, candidates), fold = problem[:4]
    values, queries = q.values, q.rows.count
    chip, dim, element_bytes = chip_of(values.device), values.shape[-1], values.element_size()
    q_strides, d_strides = _strides(values), _strides(d.values)
    alignment = math.gcd(dim, *q_strides, *d_strides, 16 // element_bytes)
    aligned = math.gcd(alignment * element_bytes, values.data_ptr(), d.values.data_ptr()) == 16
    narrow = q.rows.length * (1 if listed else queries) <= tiles.NARROW_ROWS
    dense = FOLDS[fold.name].slopes is not None
    tile = choose(chip, Work(element_bytes, dim, aligned, problem.normalize, dense, narrow))

    span = min(max(q.rows.length, 1), tile.rows)
    most_queries = 1 if listed else tiles.QUERIES_PER_TILE
    queries_per_tile = min(tile.rows // span, most_queries)
    chunks = _ceil_div(max(q.rows.length, 1), tile.rows)
    query_tiles = _ceil_div(queries, queries_per_tile) * chunks
    slots_per_program = _ceil_div(slots, _ceil_div(density * chip.multiprocessors, query_tiles))
    slices = _ceil_div(slots, slots_per_program)
    sizes = (slots, slots * listed, span, queries_per_tile, chunks, query_tiles, slots_per_program)

    plan = arguments.plan(
        *tile[:3],
        dim,
        alignment,
        problem.fold.width,
        power_of_two(problem.fold.width),
        most_queries,
        problem.normalize,
        _precision(chip, problem),
    )
    compiling = {"num_warps": tile.warps, "num_stages": tile.stages, **_FUSED}
    if tile.registers:
        compiling["maxnreg"] = tile.registers
    return Launch(
        _side_arguments(q, q_strides, alignment),
        _side_arguments(d, d_strides, alignment),
        Pairing(candidates, *map(opaque, sizes)),
        Settings(
            fold.mu, fold.sigma, problem.empty_score, fold.shift, fold.floor, fold.temperature
        ),
        plan,
        chunks,
        slices,
        query_tiles * slices,
        compiling,
    )


def forward(problem: Problem, results: Results) -> None:
    chip = chip_of(problem.q.values.device)
    repeat, addresses = repeats.find(problem, results, _precision(chip, problem))
    if repeat.run:
        return repeat(addresses)

    launch = _prepare(problem, tiles.forward_tile, FORWARD_PROGRAMS)
    scores, token_values, winners = results
    if scores is not None and launch.chunks > 1:
        scores = scores.new_empty(launch.chunks, *scores.shape)
    fold = FOLDS[problem.fold.name]
    if problem.fold.backward is Backward.SPARSE and (
        winners is not None or problem.d.weight is not None
    ):
        fold = ARGMAX
    grid = (launch.programs, 1, 1)
    passed = (*launch[:3], fold, launch.settings, scores, token_values, winners, launch.plan)
    compiled = forward_kernel[grid](*passed, **launch.options)
    if scores is not results.scores:
        torch.sum(scores, 0, out=results.scores)
    # The interpreter compiles nothing, and for AMD Triton also specialises on a storage's size.
    elif compiled is not None and chip.capability:
        repeat.keep(compiled[grid], passed)


def backward(problem: Problem, results: Results, upstream: Tensor, wanted: Gradients) -> Gradients:
    is_sparse = problem.fold.backward is Backward.SPARSE
    launch = _prepare(problem, tiles.backward_tile, BACKWARD_PROGRAMS)
    if not is_sparse:  # the weights are already in `upstream`
        launch = launch._replace(q=launch.q._replace(weight=None))
    saved = Saved(upstream, results.token_values, results.winners)
    out = allocate_gradients(problem, wanted)
    if wanted.d or wanted.d_weight:
        _document_gradient(problem, launch, saved, Outputs(out.d, out.d_weight))
    if is_sparse and (wanted.q or wanted.q_weight):
        _sparse_query_gradient(problem, launch, saved, Outputs(out.q, out.q_weight))
    elif wanted.q or wanted.mu or wanted.sigma:
        kernels = _dense_query_gradient(problem, launch, saved, out.q, wanted.mu or wanted.sigma)
        out = with_kernel_gradients(out, kernels, wanted)
    return out


def _gradient_depth(problem: Problem) -> tuple[int, int]:
    """The columns that one program sums, and how many programs cover D."""
    dim = problem.q.values.shape[-1]
    depth = tiles.gradient_depth(dim)
    return depth, _ceil_div(dim, depth)


def _finish(side: Side, rows_of: SideArguments, sums: Tensor, out: Outputs, plan: Plan) -> None:
    rows = tiles.whole_rows(plan.dim.value)
    grid = (side.rows.count * _ceil_div(side.rows.length, rows),)
    finish_kernel[grid](
        rows_of, sums, len(sums), out, plan, rows, power_of_two(plan.dim.value), **_FUSED
    )


def _document_gradient(problem: Problem, launch: Launch, saved: Saved, out: Outputs) -> None:
    d, plan, (depth, depth_blocks) = problem.d, launch.plan, _gradient_depth(problem)
    sums = None if depth_blocks == 1 else saved.upstream.new_empty(1, *d.values.shape)
    grid = (d.rows.count * _ceil_div(d.rows.length, plan.columns.value), depth_blocks)
    policy, pairs = FOLDS[problem.fold.name], pairs_by_document(problem)
    # A masked query token has no winner, so the max need not wait for the mask.
    q = launch.q._replace(mask=None) if problem.fold.backward is Backward.SPARSE else launch.q
    document_kernel[grid](
        q,
        *launch[1:3],
        policy,
        launch.settings,
        saved,
        *pairs,
        sums,
        out,
        plan,
        depth,
        **launch.options,
    )
    if sums is not None:
        _finish(d, launch.d, sums, out, plan)


def _sparse_query_gradient(problem: Problem, launch: Launch, saved: Saved, out: Outputs) -> None:
    plan = launch.plan
    shape = tiles.whole_rows(plan.dim.value), power_of_two(plan.dim.value)
    sparse_query_kernel[(problem.q.rows.count * problem.q.rows.length,)](
        *launch[:3], saved, out, plan, *shape, **_FUSED
    )


def _dense_query_gradient(
    problem: Problem, launch: Launch, saved: Saved, gradient: Tensor | None, wants_kernels: bool
) -> Tensor | None:
    """Fills `gradient`, and returns that of mu and sigma as `[2, K]` if it is wanted."""
    plan, new = launch.plan, saved.upstream.new_empty
    depth, depth_blocks = _gradient_depth(problem)
    sums = None if gradient is None else new(launch.slices, *gradient.shape)
    kernels = new(launch.programs, 2, plan.padded_width.value) if wants_kernels else None
    policy = FOLDS[problem.fold.name]
    dense_query_kernel[(launch.programs, 1 if sums is None else depth_blocks)](
        *launch[:3], policy, launch.settings, saved, sums, kernels, plan, depth, **launch.options
    )
    if sums is not None:
        _finish(problem.q, launch.q, sums, Outputs(gradient, None), plan)
    return None if kernels is None else kernels.sum(0)[:, : plan.width.value]
