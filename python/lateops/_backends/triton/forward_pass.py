"""Launches the forward kernel."""

import torch

from lateops._backends.triton import relaunch
from lateops._backends.triton.launch import chip_of, prepare
from lateops._backends.triton.tiles import Tile, forward_tiles
from lateops._backends.triton.variants import Variant, variant_of
from lateops._core.codecs import FLOAT32
from lateops._core.passes import Launch
from lateops._core.problem import Problem, Results
from lateops.triton_kernels.forward.folds import FOLDS, WITH_WINNERS
from lateops.triton_kernels.forward.kernel import forward_kernel
from lateops.triton_kernels.forward.results import GRANULE, Outputs
from lateops.triton_kernels.forward.schedule import DOCUMENTS


class Call:
    """A forward pass that is ready to run. Its variant is remembered with its shapes."""

    __slots__ = ("_addresses", "_problem", "_results", "_shape", "variant")

    def __init__(self, problem: Problem, results: Results) -> None:
        shape, self._addresses = relaunch.find(problem, results)
        if shape.variant is None:
            shape.variant = variant_of(problem, results)
        self._problem, self._results, self._shape = problem, results, shape
        self.variant: Variant = shape.variant

    def tiles(self) -> tuple[Tile, ...]:
        return forward_tiles(chip_of(self._problem.q.values.device), self.variant)

    def run(self, tile: Tile | None = None, multiprocessors: int | None = None) -> None:
        """Fills the results, by default with the first of the tiles."""
        with torch.cuda.device(self._problem.q.values.get_device()):
            if repeat := self._shape.repeats.get((tile, multiprocessors)):
                repeat(self._addresses)
            else:
                self._launch(tile, multiprocessors)

    def launcher(self, tile: Tile | None) -> Launch | None:
        """None until it has run, and for float32, whose kernel follows torch's TF32 setting."""
        repeat = self._shape.repeats.get((tile, None))
        if repeat is None or self._problem.product is FLOAT32:
            return None
        device, earlier = self._problem.q.values.get_device(), self._addresses

        def launch(addresses: list[int]) -> None:
            with torch.cuda.device(device):
                repeat(earlier.moved(*addresses))

        return launch

    def _launch(self, tile: Tile | None, multiprocessors: int | None) -> None:
        problem, results, variant = self._problem, self._results, self.variant
        chip = chip_of(problem.q.values.device)
        launch = prepare(
            problem,
            variant,
            tile or self.tiles()[0],
            multiprocessors,
            GRANULE.value,
            DOCUMENTS.value,
        )
        out = Outputs(*results)
        if out.scores is not None and launch.chunks > 1:
            out = out._replace(scores=out.scores.new_empty(launch.chunks, *out.scores.shape))
        fold = (WITH_WINNERS if variant.has_winners or variant.d.weighted else FOLDS)[variant.fold]
        grid = (launch.programs, 1, 1)
        compiled = forward_kernel[grid](
            launch.q,
            launch.d,
            launch.pairing,
            fold,
            launch.settings,
            out,
            launch.constants,
            **launch.options,
        )
        if out.scores is not results.scores:
            torch.sum(out.scores, 0, out=results.scores)
        # The interpreter compiles nothing, and for AMD Triton also specialises on a storage's size.
        elif compiled is not None and chip.capability:
            repeat = relaunch.Repeat(compiled[grid], launch, fold, self._addresses)
            self._shape.repeats[tile, multiprocessors] = repeat
