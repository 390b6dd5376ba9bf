"""The CUDA backend: csrc/cuda, on torch's current stream. Its module is loaded on first use.

The module never changes the current device. torch does, and makes no context on the way back.
"""

import importlib
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lateops._backends.gradients import allocate_gradients, pairs_by_document, with_kernel_gradients
from lateops._backends.native import pack_gradients, pack_problem, repacker
from lateops._core.codecs import BFLOAT16, FLOAT16, Codec
from lateops._core.passes import Launch
from lateops._core.problem import Gradients, Problem, Results, Side
from lateops._core.rows import TableRows

CHECKS_CONTENTS = False
MISSING: str | None = None
if not find_spec("lateops._cuda"):
    MISSING = "nvcc 12 or later was not found when lateops was installed"


class Tile(NamedTuple):
    rows: int  # the most query tokens that a block holds
    # To aim for on each multiprocessor. Many even out ragged work; few keep partial sums small.
    programs: int


WIDE, NARROW, BACKWARD = Tile(128, 16), Tile(32, 16), Tile(32, 4)


class Variant(NamedTuple):
    """What picks the kernels, and their way through a row. Triton's variant implies all of it."""

    product: Codec
    dim: int
    fold: str
    width: int
    normalize: bool
    narrow: bool
    finds_winners: bool


class Place(NamedTuple):
    device: int
    stream: int
    multiprocessors: int
    make_bytes: Any


@cache
def _module() -> Any:
    return importlib.import_module("lateops._cuda")


@cache
def _device_refusal(index: int) -> str | None:
    if index < 0 or torch.version.hip:
        return "it takes tensors on an NVIDIA GPU"
    try:
        with torch.cuda.device(index):
            _module().require_device()
    except RuntimeError as error:
        return f"its kernels do not load on this driver and chip ({error})"
    return None


def declines(problem: Problem) -> str | None:
    values, product = problem.q.values, problem.product
    if product is not BFLOAT16 and product is not FLOAT16:
        return f'it takes float16 and bfloat16, got {product.name}; "triton" takes that'
    if problem.fold.mu is not None and not problem.normalize:
        return 'it pools only cosines; "triton" takes inner products'
    if torch.compiler.is_compiling():  # the op asks again when it runs
        return None
    if problem.dim > _module().MAX_DIM:
        return f'it takes D up to {_module().MAX_DIM}, got {problem.dim}; "triton" takes more'
    return _device_refusal(values.get_device() if values.is_cuda else -1)


def reads(side: Side, problem: Problem) -> bool:
    return side.codec is problem.product and type(side.rows) is not TableRows


def _scratch(device: int, size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device))


@cache
def _multiprocessors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _place(device: int, multiprocessors: int | None) -> Place:
    # torch.cuda.current_stream would cost a fifth of the whole call.
    stream = torch._C._cuda_getCurrentRawStream(device)
    return Place(device, stream, multiprocessors or _multiprocessors(device), _scratch)


def _variant_of(problem: Problem, results: Results) -> Variant:
    queries, fold = problem.q.rows, problem.fold
    rows = queries.length * (1 if problem.pairing.listed else queries.count)
    return Variant(
        product=problem.product,
        dim=problem.dim,
        fold=fold.name,
        width=fold.width,
        normalize=problem.normalize,
        narrow=rows <= NARROW.rows,
        finds_winners=results.winners is not None or problem.d.weight is not None,
    )


class ForwardCall(NamedTuple):
    problem: Problem
    results: Results

    @property
    def variant(self) -> Variant:
        return _variant_of(self.problem, self.results)

    def tiles(self) -> tuple[Tile, ...]:
        return (NARROW,) if self.variant.narrow else (WIDE, NARROW)

    def run(self, tile: Tile | None = None, multiprocessors: int | None = None) -> None:
        device, packed = self.problem.q.values.get_device(), pack_problem(*self)
        with torch.cuda.device(device):
            _module().forward(packed, tile or self.tiles()[0], _place(device, multiprocessors))


class BackwardCall(NamedTuple):
    problem: Problem
    saved: Results
    upstream: Tensor
    wanted: Gradients

    @property
    def variant(self) -> tuple[Variant, Gradients]:
        # The backward kernels hold 32 rows whatever the queries' length.
        return _variant_of(self.problem, self.saved)._replace(narrow=True), self.wanted

    def tiles(self) -> tuple[Tile, ...]:
        return (BACKWARD,)

    def run(self, tile: Tile | None = None, multiprocessors: int | None = None) -> Gradients:
        problem, saved, upstream, wanted = self
        out, device = allocate_gradients(problem, wanted), upstream.get_device()
        pairs = pairs_by_document(problem, wanted.d or wanted.d_weight)
        kernels = upstream.new_empty(2, problem.fold.width) if wanted.mu or wanted.sigma else None
        packed = pack_problem(problem, saved), pack_gradients(upstream, pairs, out, kernels)
        with torch.cuda.device(device):
            _module().backward(*packed, tile or BACKWARD, _place(device, multiprocessors))
        return with_kernel_gradients(out, kernels, wanted)


forward_call, backward_call = ForwardCall, BackwardCall


def forward(problem: Problem, results: Results) -> None:
    ForwardCall(problem, results).run()


def launcher(problem: Problem, results: Results, tile: Tile | None = None) -> Launch:
    repack, device = repacker(problem, results), problem.q.values.get_device()
    tile = tile or ForwardCall(problem, results).tiles()[0]

    def launch(addresses: list[int]) -> None:
        with torch.cuda.device(device):
            _module().forward(repack(addresses), tile, _place(device, None))

    return launch


def backward(problem: Problem, saved: Results, upstream: Tensor, wanted: Gradients) -> Gradients:
    return BackwardCall(problem, saved, upstream, wanted).run()
