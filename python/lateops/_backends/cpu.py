"""The native CPU backend: csrc/cpu, on torch's thread pool."""

import ctypes
import importlib
import os
from typing import Any

import torch
from torch import Tensor

from lateops._backends.gradients import allocate_gradients, pairs_by_document, with_kernel_gradients
from lateops._backends.native import pack_gradients, pack_problem
from lateops._core.codecs import LOW_FIRST_BITS
from lateops._core.folds import Backward
from lateops._core.problem import Gradients, Problem, Results, Side
from lateops._core.rows import TableRows

CHECKS_CONTENTS = False
MISSING: str | None = None
INSTRUCTION_SETS: dict[str, Any] = {}  # those this chip runs, best first
try:
    _module = importlib.import_module("lateops._cpu")
    INSTRUCTION_SETS = _module.instruction_sets
except ImportError as error:
    MISSING = f"{error}; install a C++ compiler and Python's headers, then lateops again"

instruction_set = os.environ.get("LATEOPS_CPU") or next(iter(INSTRUCTION_SETS), "")
if not MISSING:
    if instruction_set not in INSTRUCTION_SETS:
        raise ValueError(
            f"LATEOPS_CPU must be in {list(INSTRUCTION_SETS)}, got {instruction_set!r}"
        )
    THREAD_POOL = ctypes.cast(
        ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p
    ).value


def declines(problem: Problem) -> str | None:
    like = problem.q.rows.like
    return None if like.is_cpu else f"it takes CPU tensors, got {like.device}"


def reads(side: Side, problem: Problem) -> bool:
    rows = side.rows
    is_addressed = type(rows) is not TableRows or rows.addresses is not None
    return is_addressed and side.codec in (problem.product, LOW_FIRST_BITS)


def forward(problem: Problem, results: Results) -> None:
    q = problem.q
    if q.mask is not None or q.rows.offsets is not None:  # the kernels only visit real tokens
        if results.token_values is not None:
            results.token_values.zero_()
        if results.winners is not None:
            results.winners.fill_(-1)
    packed = pack_problem(problem, results)
    INSTRUCTION_SETS[instruction_set].forward(packed, THREAD_POOL, torch.get_num_threads())


def backward(problem: Problem, saved: Results, upstream: Tensor, wanted: Gradients) -> Gradients:
    out = allocate_gradients(problem, wanted, _huge)
    gathers = problem.fold.backward is Backward.SPARSE and (wanted.d or wanted.d_weight)
    pairs = pairs_by_document(problem, gathers)
    kernels = upstream.new_empty(2, problem.fold.width) if wanted.mu or wanted.sigma else None
    packed = pack_problem(problem, saved), pack_gradients(upstream, pairs, out, kernels)
    INSTRUCTION_SETS[instruction_set].backward(*packed, THREAD_POOL, torch.get_num_threads())
    return with_kernel_gradients(out, kernels, wanted)


def _huge(fresh: Tensor) -> Tensor:
    _module.prefer_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh
