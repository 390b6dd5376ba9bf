"""Chooses who computes a problem.

A backend is a module with `MISSING` (why it is not installed, or None), `declines(problem)` (a
reason, or None), and the functions of `passes.Backend`. On a GPU, a planner stands in front of it.
"""

from typing import Any

from lateops._backends import cpu, cuda, triton
from lateops._backends.plans import Planner, trust
from lateops._backends.plans.plan import REFERENCE
from lateops._backends.plans.planner import warn_of_reference
from lateops._core import passes
from lateops._core.codecs import FLOAT64
from lateops._core.problem import Problem

COMPILED: dict[str, Any] = {"cpu": cpu, "triton": triton, "cuda": cuda}
NAMES = ("auto", *COMPILED, "reference")
PLANNERS = {
    # CUDA goes first only where `tune` has shown it faster.
    "auto": Planner(triton, cuda, ends_in_reference=True),
    "auto without triton": Planner(cuda, ends_in_reference=True),
    "triton": Planner(triton, ends_in_reference=False),
    "cuda": Planner(cuda, ends_in_reference=False),
}


def choose(name: str, problem: Problem) -> passes.Backend | None:
    """The backend to use, or None for the reference. A named one that cannot run raises."""
    if name == "auto":
        return None if problem.product is FLOAT64 else _automatic(problem)
    if name == "reference":
        return None
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, got {name!r}")
    backend, values = COMPILED[name], problem.q.values
    if problem.product is FLOAT64:
        raise TypeError(f'backend="{name}" takes no float64 on both sides; "reference" does')
    if values.is_meta:
        return backend
    if backend.MISSING:
        raise RuntimeError(f'backend="{name}" is not available: {backend.MISSING}')
    if reason := backend.declines(problem):
        raise ValueError(f'backend="{name}" cannot run this: {reason}')
    return PLANNERS[name] if name != "cpu" and trust.needs_trials(values) else backend


def _automatic(problem: Problem) -> passes.Backend | None:
    values = problem.q.values
    if trust.needs_trials(values):
        if not (of_triton := triton.MISSING or triton.declines(problem)):
            return PLANNERS["auto"]
        if not (of_cuda := cuda.MISSING or cuda.declines(problem)):
            return PLANNERS["auto without triton"]
        warn_of_reference(f'"triton" cannot run ({of_triton}), nor can "cuda" ({of_cuda})')
    elif values.is_cpu:
        if not cpu.MISSING:
            return COMPILED["cpu"]
        warn_of_reference(cpu.MISSING)
    elif not values.is_meta:
        warn_of_reference(f"it has no kernels for {values.device.type} tensors")
    return None


def require(name: str, problem: Problem) -> passes.Backend:
    """For the torch ops. A graph calls them even where "auto" has only the reference."""
    backend = choose(name, problem)
    if backend is None and name == "auto" and problem.product is not FLOAT64:
        return REFERENCE
    if backend is None:
        raise ValueError(
            f'backend="{name}" has no fused kernel for this; call the lateops function'
        )
    return backend
