"""The CUDA backend: csrc/cuda, on torch's current stream. Its module is loaded on first use."""

import importlib
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from lateops._backends.gradients import allocate_gradients, pairs_by_document, with_kernel_gradients
from lateops._backends.native import pack_gradients, pack_problem
from lateops._core.codecs import BFLOAT16, FLOAT16
from lateops._core.problem import Gradients, Problem, Results, Side
from lateops._core.rows import TableRows

CHECKS_CONTENTS = False
MISSING: str | None = None
if not find_spec("lateops._cuda"):
    MISSING = "nvcc 12 or later was not found when lateops was installed"


@cache
def _module() -> Any:
    return importlib.import_module("lateops._cuda")


@cache
def _device_refusal(index: int) -> str | None:
    if index < 0 or torch.version.hip:
        return "it takes tensors on an NVIDIA GPU"
    try:
        _module().require_device(index)
    except RuntimeError as error:
        return f"its kernels do not load on this driver and chip ({error})"
    return None


def declines(problem: Problem) -> str | None:
    values, product = problem.q.values, problem.product
    if product is not BFLOAT16 and product is not FLOAT16:
        return f'it takes float16 and bfloat16, got {product.name}; "triton" takes that'
    if torch.compiler.is_compiling():  # the op asks again when it runs
        return None
    if problem.dim > _module().MAX_DIM:
        return f'it takes D up to {_module().MAX_DIM}, got {problem.dim}; "triton" takes more'
    return _device_refusal(values.get_device() if values.is_cuda else -1)


def reads(side: Side, problem: Problem) -> bool:
    return side.codec is problem.product and type(side.rows) is not TableRows


def _scratch(device: int, size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device))


def _place(values: Tensor) -> tuple[Any, ...]:
    device = values.get_device()
    # torch.cuda.current_stream would cost a fifth of the whole call.
    return device, torch._C._cuda_getCurrentRawStream(device), _scratch


def forward(problem: Problem, results: Results) -> None:
    _module().forward(pack_problem(problem, results), *_place(problem.q.values))


def backward(problem: Problem, saved: Results, upstream: Tensor, wanted: Gradients) -> Gradients:
    out = allocate_gradients(problem, wanted)
    pairs = pairs_by_document(problem, wanted.d or wanted.d_weight)
    kernels = upstream.new_empty(2, problem.fold.width) if wanted.mu or wanted.sigma else None
    packed = pack_problem(problem, saved), pack_gradients(upstream, pairs, out, kernels)
    _module().backward(*packed, *_place(upstream))
    return with_kernel_gradients(out, kernels, wanted)
