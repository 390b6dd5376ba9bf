"""torch's thread pool, on which the CPU kernels run."""

import ctypes
import os
import sys
import warnings
from functools import partial

import torch

_PAUSE_SOFT = 1  # OpenMP's omp_pause_soft


def _torch_function(name: str) -> "ctypes._FuncPointer | None":
    """Windows looks in the named library alone, and other systems also in all that it needs."""
    try:
        return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)[name]
    except (OSError, AttributeError):
        return None


def find_pool() -> int:
    """The address of `torch_parallel_for`, or 0, which keeps the kernels on one thread."""
    function = _torch_function("torch_parallel_for")
    if function is None:
        message = "lateops found no torch_parallel_for in this torch, and will use one CPU thread"
        warnings.warn(message, stacklevel=2)
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def survive_forks() -> None:
    """Ends the pool's idle threads before each fork. Parent and child each start new ones.

    A child inherits none of them, and GNU OpenMP would wait for them forever. The OpenMP runtimes
    of other systems see to this themselves.
    """
    if sys.platform == "linux" and (pause := _torch_function("omp_pause_resource_all")):
        os.register_at_fork(before=partial(pause, _PAUSE_SOFT))
