"""The Triton backend. Triton itself is only imported when a kernel is first needed."""

import os
import shutil
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lateops._backends.triton.tiles import Tile
from lateops._core.passes import Launch
from lateops._core.problem import Gradients, Problem, Results, Side
from lateops._core.rows import TableRows

if TYPE_CHECKING:
    from lateops._backends.triton import backward_pass
    from lateops._backends.triton.forward_pass import Call

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

CHECKS_CONTENTS = False
MISSING: str | None = None
if not find_spec("triton"):
    MISSING = "Triton is not installed"
elif not (INTERPRETED or os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
    MISSING = "Triton needs a C compiler, and neither gcc nor clang was found"

_capability = cache(torch.cuda.get_device_capability)


def declines(problem: Problem) -> str | None:
    return refusal_of(problem.q.values)


def refusal_of(values: Tensor) -> str | None:
    if INTERPRETED and values.is_cpu:
        return None
    if not values.is_cuda:
        return f"it takes GPU tensors, or CPU ones under TRITON_INTERPRET=1; got {values.device}"
    capability = torch.cuda.get_device_capability if torch.compiler.is_compiling() else _capability
    return None if capability(values.device)[0] >= 8 else "it needs compute capability 8.0 or later"


def reads(side: Side, problem: Problem) -> bool:
    return type(side.rows) is not TableRows


def forward(
    problem: Problem, results: Results, tile: Tile | None = None, multiprocessors: int | None = None
) -> None:
    forward_call(problem, results).run(tile, multiprocessors)


def launcher(problem: Problem, results: Results, tile: Tile | None = None) -> Launch | None:
    return forward_call(problem, results).launcher(tile)


def forward_call(problem: Problem, results: Results) -> "Call":
    return _forward_pass().Call(problem, results)


@cache
def _forward_pass() -> ModuleType:
    return import_module("lateops._backends.triton.forward_pass")


def backward(
    problem: Problem,
    saved: Results,
    upstream: Tensor,
    wanted: Gradients,
    tile: Tile | None = None,
    multiprocessors: int | None = None,
) -> Gradients:
    return backward_call(problem, saved, upstream, wanted).run(tile, multiprocessors)


def backward_call(
    problem: Problem, saved: Results, upstream: Tensor, wanted: Gradients
) -> "backward_pass.Call":
    from lateops._backends.triton.backward_pass import Call

    return Call(problem, saved, upstream, wanted)
