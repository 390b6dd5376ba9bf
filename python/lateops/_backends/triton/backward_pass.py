"""Launches the backward kernels."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from lateops._backends.gradients import allocate_gradients, pairs_by_document, with_kernel_gradients
from lateops._backends.triton.backward_tiles import (
    backward_tiles,
    dense_document_options,
    gather_of,
    gradient_depth,
    whole_depth,
    whole_rows,
)
from lateops._backends.triton.launch import FUSED, Launch, ceil_div, chip_of, prepare
from lateops._backends.triton.tiles import Tile
from lateops._backends.triton.variants import VECTOR_BYTES, Variant, variant_of
from lateops._core.codecs import BFLOAT16
from lateops._core.folds import Backward
from lateops._core.problem import Gradients, Problem, Results, Side
from lateops.triton_kernels.arguments import SideArguments
from lateops.triton_kernels.gradients.dense import dense_document_kernel, dense_query_kernel
from lateops.triton_kernels.gradients.finish import Outputs, finish_kernel
from lateops.triton_kernels.gradients.pairs import Notes, Saved, Visits
from lateops.triton_kernels.gradients.slopes import SLOPES
from lateops.triton_kernels.gradients.sparse import (
    LIST,
    sparse_document_kernel,
    sparse_query_kernel,
)


class BackwardVariant(NamedTuple):
    problem: Variant
    per_token: bool
    wanted: Gradients


class Call:
    """One backward pass. Calls with equal `variant`s take the same compiled kernels."""

    def __init__(
        self, problem: Problem, saved: Results, upstream: Tensor, wanted: Gradients
    ) -> None:
        if problem.product.is_integer:  # only weights have gradients, and bfloat16 holds the rows
            problem = problem._replace(product=BFLOAT16)
        self._problem, self._wanted = problem, Gradients(*map(bool, wanted))
        self._chip = chip_of(upstream.device)
        self._saved = Saved(
            upstream=_on_boundary(upstream),
            winners=None if saved.winners is None else _on_boundary(saved.winners),
            per_token=tl.constexpr(problem.per_token),
        )
        # No choice of tile depends on how many query tokens there are.
        variant = variant_of(problem, Results(None, None, None))
        variant = variant._replace(narrow=False, crowded=False)
        self.variant = BackwardVariant(variant, problem.per_token, self._wanted)

    def tiles(self) -> tuple[Tile, ...]:
        return backward_tiles(self._chip, self.variant.problem)

    def run(self, tile: Tile | None = None, multiprocessors: int | None = None) -> Gradients:
        """The wanted gradients, by default with the first of the tiles."""
        problem, tile = self._problem, tile or self.tiles()[0]
        multiprocessors = multiprocessors or self._chip.multiprocessors
        launch = prepare(problem, self.variant.problem, tile, multiprocessors)
        out = allocate_gradients(problem, self._wanted)
        with torch.cuda.device(problem.q.values.get_device()):
            if problem.fold.backward is Backward.SPARSE:
                self._sparse(launch, out, tile.programs * multiprocessors)
                return out
            return with_kernel_gradients(out, self._dense(launch, out), self._wanted)

    def _sparse(self, launch: Launch, out: Gradients, most_programs: int) -> None:
        problem, constants = self._problem, launch.constants
        q, d, new = problem.q.rows, problem.d.rows, self._saved.upstream.new_empty
        wants_d = out.d is not None or out.d_weight is not None
        q_scales = new(q.token_shape) if wants_d and problem.normalize else None
        common = (launch.q, launch.d, launch.pairing, self._saved, Notes(q_scales, None, None))
        if out.q is not None or out.q_weight is not None or q_scales is not None:
            gather = gather_of(self.variant.problem)
            sparse_query_kernel[(q.count * ceil_div(q.length, gather.tokens),)](
                *common,
                Outputs(out.q, out.q_weight, None),
                constants,
                gather.slots,
                gather.tokens,
                gather.sums,
                gather.depth,
                num_warps=gather.warps,
                **FUSED,
            )
        if wants_d:
            blocks = d.count * ceil_div(d.length, constants.columns.value)
            grid = (min(blocks, ceil_div(most_programs, self._depth_blocks)), self._depth_blocks)
            lists = new(*grid, 2, LIST.value, dtype=torch.int64)
            outputs, visits = self._document_outputs(out), Visits(*pairs_by_document(problem))
            sparse_document_kernel[grid](
                *common, visits, lists, outputs, constants, self._depth, **launch.options
            )
            self._finish(problem.d, launch.d, outputs, launch)

    def _dense(self, launch: Launch, out: Gradients) -> Tensor | None:
        """Fills `out`, and returns the gradient of mu and sigma as `[2, K]` if it is wanted."""
        problem, constants, wanted = self._problem, launch.constants, self._wanted
        fold, new = SLOPES[problem.fold.name], self._saved.upstream.new_empty
        notes = Notes(None, None, None)
        if wanted.d and problem.normalize:
            notes = Notes(new(problem.q.rows.token_shape), new(problem.d.rows.token_shape), None)
        if wanted.d and fold.notes.value:
            notes = notes._replace(entries=new(*self._saved.upstream.shape, fold.notes.value))
        q = launch.q._replace(weight=None)  # the weights are already in `upstream`
        common = (q, launch.d, launch.pairing, fold, launch.settings, self._saved, notes)

        outputs = Outputs(out.q, None, new(launch.slices, *out.q.shape) if wanted.q else None)
        parameters = None
        if wanted.mu or wanted.sigma:
            parameters = new(launch.programs, 2, constants.padded_width.value)
        dense_query_kernel[(launch.programs, self._depth_blocks if wanted.q else 1)](
            *common, outputs, parameters, constants, self._depth, **launch.options
        )
        self._finish(problem.q, q, outputs, launch)
        if wanted.d:
            blocks = problem.d.rows.count * ceil_div(problem.d.rows.length, constants.columns.value)
            outputs, visits = self._document_outputs(out), Visits(*pairs_by_document(problem))
            options = launch.options | dense_document_options(self.variant.problem)
            dense_document_kernel[(blocks, self._depth_blocks)](
                *common, visits, outputs, constants, self._depth, **options
            )
            self._finish(problem.d, launch.d, outputs, launch)
        return None if parameters is None else parameters.sum(0)[:, : problem.fold.width]

    @property
    def _depth(self) -> int:
        return gradient_depth(self._problem.dim)

    @property
    def _depth_blocks(self) -> int:
        return ceil_div(self._problem.dim, self._depth)

    def _document_outputs(self, out: Gradients) -> Outputs:
        problem, sums = self._problem, None
        needs_whole_rows = problem.normalize or out.d_weight is not None
        if needs_whole_rows and self._depth_blocks > 1:
            sums = self._saved.upstream.new_empty(1, *problem.d.rows.token_shape, problem.dim)
        return Outputs(out.d, out.d_weight, sums)

    def _finish(self, side: Side, arguments: SideArguments, out: Outputs, launch: Launch) -> None:
        if out.partial_sums is not None:
            rows, depth = whole_rows(self._problem.dim), whole_depth(self._problem.dim)
            finish_kernel[(side.rows.count * ceil_div(side.rows.length, rows),)](
                arguments, len(out.partial_sums), out, launch.constants, rows, depth, **FUSED
            )


def _on_boundary(tensor: Tensor) -> Tensor:
    """Triton would compile other kernels for a tensor that starts elsewhere."""
    return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor
