"""The native CPU backend: csrc/cpu, on torch's thread pool."""

import importlib
import os
from typing import Any, NoReturn

import torch
from torch import Tensor

from lateops._backends import cpu_pool
from lateops._backends.gradients import PairsByDocument, with_kernel_gradients
from lateops._backends.native import pack_gradients, pack_problem, repacker
from lateops._core.contents import check_contents, check_rows
from lateops._core.passes import Launch
from lateops._core.problem import Gradients, Problem, Results, Side
from lateops._core.rows import TableRows

CHECKS_CONTENTS = True
_NO_PAIRS = PairsByDocument()  # the kernels find each document's pairs themselves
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
    THREAD_POOL = cpu_pool.find_pool()
    cpu_pool.survive_forks()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_module.find_main_thread)


def declines(problem: Problem) -> str | None:
    like = problem.q.rows.like
    return None if like.is_cpu else f"it takes CPU tensors, got {like.device}"


def reads(side: Side, problem: Problem) -> bool:
    rows = side.rows
    return type(rows) is not TableRows or rows.addresses is not None


def forward(problem: Problem, results: Results) -> None:
    packed = pack_problem(problem, results)
    if not INSTRUCTION_SETS[instruction_set].forward(packed, THREAD_POOL, torch.get_num_threads()):
        _explain_fault(problem)


def launcher(problem: Problem, results: Results) -> Launch:
    repack = repacker(problem, results)

    def launch(addresses: list[int]) -> None:
        kernels = INSTRUCTION_SETS[instruction_set]
        kernels.forward(repack(addresses), THREAD_POOL, torch.get_num_threads())

    return launch


def backward(problem: Problem, saved: Results, upstream: Tensor, wanted: Gradients) -> Gradients:
    q, d = problem.q, problem.d
    out = Gradients(
        q=_fresh(q.values) if wanted.q else None,
        q_weight=_fresh(q.weight) if wanted.q_weight else None,
        d=_fresh(d.values) if wanted.d else None,
        d_weight=_fresh(d.weight) if wanted.d_weight else None,
    )
    kernels = upstream.new_empty(2, problem.fold.width) if wanted.mu or wanted.sigma else None
    packed = pack_problem(problem, saved), pack_gradients(upstream, _NO_PAIRS, out, kernels)
    if not INSTRUCTION_SETS[instruction_set].backward(
        *packed, THREAD_POOL, torch.get_num_threads()
    ):
        _explain_fault(problem)
    return with_kernel_gradients(out, kernels, wanted)


def _fresh(like: Any) -> Tensor:
    return torch.empty_like(like, memory_format=torch.contiguous_format)


def _explain_fault(problem: Problem) -> NoReturn:
    check_contents(problem)
    check_rows("d", problem.d.rows)  # their gradient needs the offsets of all
    raise RuntimeError("candidates, offsets or sigma changed while lateops was reading them")
