"""Chooses who computes a problem.

A backend is a module with `MISSING` (why it is not installed, or None), `declines(problem)` (a
reason, or None), and the functions of `passes.Backend`.
"""

import warnings
from functools import cache
from types import ModuleType

import torch

from lateops._backends import cpu, cuda, triton
from lateops._core.codecs import FLOAT64
from lateops._core.problem import Problem

COMPILED = {"cpu": cpu, "triton": triton, "cuda": cuda}
NAMES = ("auto", *COMPILED, "reference")


def choose(name: str, problem: Problem) -> ModuleType | None:
    """The backend to use, or None for the reference. A named one that cannot run raises."""
    values = problem.q.values
    if name == "auto":
        if problem.product is FLOAT64 or not (values.is_cpu or values.is_cuda):
            return None
        # CUDA is only to be preferred where a run on hardware has shown it right and faster.
        backend = cpu if values.is_cpu else triton
        if backend.MISSING and not torch.compiler.is_compiling():
            _warn_once(backend.MISSING)
        return None if backend.MISSING or backend.declines(problem) else backend
    if name == "reference":
        return None
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, got {name!r}")
    backend = COMPILED[name]
    if problem.product is FLOAT64:
        raise TypeError(f'backend="{name}" takes no float64 on both sides; "reference" does')
    if values.is_meta:
        return backend
    if backend.MISSING:
        raise RuntimeError(f'backend="{name}" is not available: {backend.MISSING}')
    if reason := backend.declines(problem):
        raise ValueError(f'backend="{name}" cannot run this: {reason}')
    return backend


def require(name: str, problem: Problem) -> ModuleType:
    backend = choose(name, problem)
    if backend is None:
        raise ValueError(
            f'backend="{name}" has no fused kernel for this; call the lateops function'
        )
    return backend


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"lateops is using its slow reference path: {reason}", stacklevel=5)
