"""Launches the backward kernels."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from lateops._backends.gradients import allocate_gradients, pairs_by_document, with_kernel_gradients
from lateops._backends.triton import relaunch
from lateops._backends.triton.backward_tiles import (
    backward_tiles,
    dense_document_options,
    gather_of,
    gradient_depth,
    whole_depth,
    whole_rows,
)
from lateops._backends.triton.launch import FUSED, Launch, ceil_div, chip_of, prepare
from lateops._backends.triton.relaunch import Kernels, Repeat
from lateops._backends.triton.tiles import Tile
from lateops._backends.triton.variants import Variant, on_boundary, variant_of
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

NO_RESULTS, PER_TOKEN = Results(None, None, None), (tl.constexpr(False), tl.constexpr(True))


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
        if problem.fold.backward is Backward.DENSE and problem.q.weight is not None:
            problem = problem._replace(q=problem.q._replace(weight=None))  # `upstream` has them
        self._problem, self._wanted = problem, Gradients(*map(bool, wanted))
        self._chip = chip_of(upstream.device)
        self._saved = Saved(
            upstream=on_boundary(upstream),
            winners=None if saved.winners is None else on_boundary(saved.winners),
            per_token=PER_TOKEN[problem.per_token],
        )
        request = problem.per_token, self._wanted
        self._shape, self._addresses = relaunch.find(problem, NO_RESULTS, *request)
        if self._shape.variant is None:
            # No choice of tile depends on how many query tokens there are.
            variant = variant_of(problem, NO_RESULTS)._replace(narrow=False, crowded=False)
            self._shape.variant = BackwardVariant(variant, *request)
        self.variant: BackwardVariant = self._shape.variant

    def tiles(self) -> tuple[Tile, ...]:
        return backward_tiles(self._chip, self.variant.problem)

    def run(self, tile: Tile | None = None, multiprocessors: int | None = None) -> Gradients:
        """The wanted gradients, by default with the first of the tiles."""
        problem, tile = self._problem, tile or self.tiles()[0]
        multiprocessors = multiprocessors or self._chip.multiprocessors
        if repeat := self._shape.repeats.get((tile, multiprocessors)):
            kernels, launch = repeat.kernels, repeat.launch(self._addresses)
        else:
            kernels = Kernels()
            launch = prepare(problem, self.variant.problem, tile, multiprocessors)
        out = allocate_gradients(problem, self._wanted)
        with torch.cuda.device(problem.q.values.get_device()):
            if problem.fold.backward is Backward.SPARSE:
                self._sparse(kernels, launch, out, tile.programs * multiprocessors)
            else:
                out = with_kernel_gradients(out, self._dense(kernels, launch, out), self._wanted)
        if not repeat:
            repeat = Repeat(kernels, launch, self._addresses)
            self._shape.remember((tile, multiprocessors), repeat, self._chip)
        return out

    def _sparse(self, kernels: Kernels, launch: Launch, out: Gradients, most_programs: int) -> None:
        problem, constants = self._problem, launch.constants
        q, d, new = problem.q.rows, problem.d.rows, self._saved.upstream.new_empty
        wants_d = out.d is not None or out.d_weight is not None
        q_scales = new(q.token_shape) if wants_d and problem.normalize else None
        common = (launch.q, launch.d, launch.pairing, self._saved, Notes(q_scales, None, None))
        if out.q is not None or out.q_weight is not None or q_scales is not None:
            gather = gather_of(self.variant.problem)
            kernels.start(
                "queries",
                sparse_query_kernel,
                (q.count * ceil_div(q.length, gather.tokens),),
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
            kernels.start(
                "documents",
                sparse_document_kernel,
                grid,
                *common,
                visits,
                lists,
                outputs,
                constants,
                self._depth,
                **launch.options,
            )
            self._finish(kernels, "documents' end", problem.d, launch.d, outputs, launch)

    def _dense(self, kernels: Kernels, launch: Launch, out: Gradients) -> Tensor | None:
        """Fills `out`, and returns the gradient of mu and sigma as `[2, K]` if it is wanted."""
        problem, constants, wanted = self._problem, launch.constants, self._wanted
        fold, new = SLOPES[problem.fold.name], self._saved.upstream.new_empty
        notes = Notes(None, None, None)
        if wanted.d and problem.normalize:
            notes = Notes(new(problem.q.rows.token_shape), new(problem.d.rows.token_shape), None)
        if wanted.d and fold.notes.value:
            notes = notes._replace(entries=new(*self._saved.upstream.shape, fold.notes.value))
        common = (launch.q, launch.d, launch.pairing, fold, launch.settings, self._saved, notes)

        outputs = Outputs(out.q, None, new(launch.slices, *out.q.shape) if wanted.q else None)
        parameters = None
        if wanted.mu or wanted.sigma:
            parameters = new(launch.programs, 2, constants.padded_width.value)
        kernels.start(
            "queries",
            dense_query_kernel,
            (launch.programs, self._depth_blocks if wanted.q else 1),
            *common,
            outputs,
            parameters,
            constants,
            self._depth,
            **launch.options,
        )
        self._finish(kernels, "queries' end", problem.q, launch.q, outputs, launch)
        if wanted.d:
            blocks = problem.d.rows.count * ceil_div(problem.d.rows.length, constants.columns.value)
            outputs, visits = self._document_outputs(out), Visits(*pairs_by_document(problem))
            options = launch.options | dense_document_options(self.variant.problem)
            kernels.start(
                "documents",
                dense_document_kernel,
                (blocks, self._depth_blocks),
                *common,
                visits,
                outputs,
                constants,
                self._depth,
                **options,
            )
            self._finish(kernels, "documents' end", problem.d, launch.d, outputs, launch)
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

    def _finish(
        self,
        kernels: Kernels,
        step: str,
        side: Side,
        arguments: SideArguments,
        out: Outputs,
        launch: Launch,
    ) -> None:
        if out.partial_sums is not None:
            rows, depth = whole_rows(self._problem.dim), whole_depth(self._problem.dim)
            kernels.start(
                step,
                finish_kernel,
                (side.rows.count * ceil_div(side.rows.length, rows),),
                arguments,
                len(out.partial_sums),
                out,
                launch.constants,
                rows,
                depth,
                **FUSED,
            )
