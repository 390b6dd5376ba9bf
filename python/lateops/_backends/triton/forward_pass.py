"""Launches the forward kernel."""

from typing import Any

import torch

from lateops._backends.triton import relaunch
from lateops._backends.triton.launch import Launch, chip_of, prepare
from lateops._backends.triton.relaunch import Kernels, Repeat
from lateops._backends.triton.tiles import Tile, forward_tiles
from lateops._backends.triton.variants import Variant, variant_of
from lateops._core import passes
from lateops._core.codecs import FLOAT32
from lateops._core.problem import Problem, Results
from lateops.triton_kernels.forward.folds import FOLDS, WITH_WINNERS
from lateops.triton_kernels.forward.folds.policy import Fold
from lateops.triton_kernels.forward.kernel import forward_kernel
from lateops.triton_kernels.forward.results import GRANULE, Outputs
from lateops.triton_kernels.forward.schedule import DOCUMENTS

STEP = "forward"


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
        problem, variant, at = self._problem, self.variant, self._addresses
        with torch.cuda.device(problem.q.values.get_device()):
            if repeat := self._shape.repeats.get((tile, multiprocessors)):
                self._start(repeat.kernels, repeat.launch(at), at.results)
                return
            chosen, kernels = tile or self.tiles()[0], Kernels()
            limits = GRANULE.value, DOCUMENTS.value
            launch = prepare(problem, variant, chosen, multiprocessors, *limits)
            self._start(kernels, launch, Outputs(*self._results))
        chip = chip_of(problem.q.values.device)
        self._shape.remember((tile, multiprocessors), Repeat(kernels, launch, at), chip)

    def launcher(self, tile: Tile | None) -> passes.Launch | None:
        """None until it has run, and for float32, whose kernel follows torch's TF32 setting."""
        repeat, earlier = self._shape.repeats.get((tile, None)), self._addresses
        if repeat is None or self._problem.product is FLOAT32 or repeat.launch(earlier).chunks > 1:
            return None
        device, run, fold = self._problem.q.values.get_device(), repeat.kernels[STEP], self._fold

        def launch(addresses: list[int]) -> None:
            at = earlier.moved(*addresses)
            made = repeat.launch(at)
            with torch.cuda.device(device):
                run(made.q, made.d, made.pairing, fold, made.settings, at.results, made.constants)

        return launch

    @property
    def _fold(self) -> Fold:
        variant = self.variant
        return (WITH_WINNERS if variant.has_winners or variant.d.weighted else FOLDS)[variant.fold]

    def _start(self, kernels: Kernels, launch: Launch, out: tuple[Any, ...]) -> None:
        scores, by_chunk = self._results.scores, None
        if scores is not None and launch.chunks > 1:
            by_chunk = scores.new_empty(launch.chunks, *scores.shape)
            out = Outputs(*out)._replace(scores=by_chunk)
        arguments = (launch.q, launch.d, launch.pairing, self._fold, launch.settings, out)
        kernels.start(
            STEP, forward_kernel, (launch.programs,), *arguments, launch.constants, **launch.options
        )
        if by_chunk is not None:
            torch.sum(by_chunk, 0, out=scores)
