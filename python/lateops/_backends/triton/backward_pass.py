"""Launches the backward kernels."""

from torch import Tensor

from lateops._backends.gradients import allocate_gradients, pairs_by_document, with_kernel_gradients
from lateops._backends.triton.launch import FUSED, Launch, ceil_div, chip_of, prepare
from lateops._backends.triton.tiles import Chip, Tile, depth_of, is_dense, is_light, power_of_two
from lateops._backends.triton.variants import Variant, variant_of
from lateops._core.codecs import FLOAT32
from lateops._core.folds import Backward
from lateops._core.problem import Gradients, Problem, Results, Side
from lateops.triton_kernels.arguments import Constants, SideArguments
from lateops.triton_kernels.backward import (
    Saved,
    dense_query_kernel,
    document_kernel,
    sparse_query_kernel,
)
from lateops.triton_kernels.finish import Outputs, finish_kernel
from lateops.triton_kernels.folds import FOLDS

PROGRAMS = 4  # per multiprocessor; few keep partial sums small


def backward_tile(chip: Chip, variant: Variant) -> Tile:
    if is_light(variant):  # each warp repeats the addressing, so four do half the work of eight
        if chip.capability == 90:  # with 168 registers, three programs share a multiprocessor
            return Tile(32, 64, depth_of(variant), 4, 3, 168, PROGRAMS)
        return Tile(32, 64, depth_of(variant), 4, 1, None, PROGRAMS)
    columns = 32 if is_dense(variant) else 64
    if chip.capability:  # left to itself, ptxas sometimes spills to get down to 128 registers
        return Tile(32, columns, depth_of(variant), 8, 2, 255, PROGRAMS)
    # AMD's warps have 64 threads, and Triton 3.6 fails to compile a pipelined float16 loop for it.
    return Tile(32, columns, depth_of(variant), 4, 1, None, PROGRAMS)


def gradient_depth(dim: int) -> int:
    """How many of a gradient's columns one program sums."""
    return min(max(power_of_two(dim), 16), 128)


def whole_rows(dim: int) -> int:
    """How many rows of all D columns a program holds at once."""
    return min(max(4096 // power_of_two(dim), 1), 32)


def backward(problem: Problem, results: Results, upstream: Tensor, wanted: Gradients) -> Gradients:
    is_sparse = problem.fold.backward is Backward.SPARSE
    if problem.product.is_integer:  # rows are then loaded with their scales
        problem = problem._replace(product=FLOAT32)
    chip, variant = chip_of(problem.q.values.device), variant_of(problem, results)
    launch = prepare(problem, variant, backward_tile(chip, variant))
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
    dim = problem.dim
    depth = gradient_depth(dim)
    return depth, ceil_div(dim, depth)


def _finish(
    side: Side, rows_of: SideArguments, sums: Tensor, out: Outputs, constants: Constants
) -> None:
    rows = whole_rows(constants.dim.value)
    grid = (side.rows.count * ceil_div(side.rows.length, rows),)
    finish_kernel[grid](
        rows_of,
        sums,
        len(sums),
        out,
        constants,
        rows,
        max(power_of_two(constants.dim.value), 8),
        **FUSED,
    )


def _document_gradient(problem: Problem, launch: Launch, saved: Saved, out: Outputs) -> None:
    d, constants, (depth, depth_blocks) = problem.d, launch.constants, _gradient_depth(problem)
    sums = None if depth_blocks == 1 else saved.upstream.new_empty(1, *d.values.shape)
    grid = (d.rows.count * ceil_div(d.rows.length, constants.columns.value), depth_blocks)
    policy, pairs = FOLDS[problem.fold.name], pairs_by_document(problem)
    # A masked query token has no winner, so the max need not wait for the mask.
    q = launch.q._replace(mask=None) if problem.fold.backward is Backward.SPARSE else launch.q
    document_kernel[grid](
        q,
        launch.d,
        launch.pairing,
        policy,
        launch.settings,
        saved,
        *pairs,
        sums,
        out,
        constants,
        depth,
        **launch.options,
    )
    if sums is not None:
        _finish(d, launch.d, sums, out, constants)


def _sparse_query_gradient(problem: Problem, launch: Launch, saved: Saved, out: Outputs) -> None:
    constants = launch.constants
    shape = whole_rows(constants.dim.value), max(power_of_two(constants.dim.value), 8)
    sparse_query_kernel[(problem.q.rows.count * problem.q.rows.length,)](
        launch.q, launch.d, launch.pairing, saved, out, constants, *shape, **FUSED
    )


def _dense_query_gradient(
    problem: Problem, launch: Launch, saved: Saved, gradient: Tensor | None, wants_kernels: bool
) -> Tensor | None:
    """Fills `gradient`, and returns that of mu and sigma as `[2, K]` if it is wanted."""
    constants, new = launch.constants, saved.upstream.new_empty
    depth, depth_blocks = _gradient_depth(problem)
    sums = None if gradient is None else new(launch.slices, *gradient.shape)
    kernels = new(launch.programs, 2, constants.padded_width.value) if wants_kernels else None
    policy = FOLDS[problem.fold.name]
    dense_query_kernel[(launch.programs, 1 if sums is None else depth_blocks)](
        launch.q,
        launch.d,
        launch.pairing,
        policy,
        launch.settings,
        saved,
        sums,
        kernels,
        constants,
        depth,
        **launch.options,
    )
    if sums is not None:
        _finish(problem.q, launch.q, sums, Outputs(gradient, None), constants)
    return None if kernels is None else kernels.sum(0)[:, : constants.width.value]
