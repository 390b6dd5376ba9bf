"""The CUDA backend on the host: its own kernels and launch code, on tests/cuda_emulation."""

import contextlib
import ctypes
import os
import platform
from functools import cache
from pathlib import Path
from unittest import mock

import torch

from lateops._backends import cuda
from support import builds

IS_POSSIBLE = platform.machine() == "x86_64"
HEADERS = builds.ROOT / "tests" / "cuda_emulation"
launches = ctypes.c_int64()


@cache
def _module():
    source = Path(os.environ.get("EMULATED_SOURCE", builds.ROOT / "csrc"))
    flags = [*builds.PYTHON_MODULE, "-fno-strict-aliasing", "-fvisibility=hidden"]
    binding = builds.build(
        [*flags, "-c", builds.ROOT / "csrc/cuda/module.cpp"], [builds.ROOT / "csrc"]
    )
    flags += ["-O1", *builds.SANITIZE] if builds.is_sanitizing() else ["-O2"]
    arguments = [*flags, f"-I{HEADERS}", binding, "-x", "c++", source / "cuda/launch.cu"]
    return builds.load("_cuda", builds.build(arguments, [source, HEADERS]))


def _scratch(_, size):
    return torch.full((size,), 255, dtype=torch.uint8)


@contextlib.contextmanager
def emulated(multiprocessors=2):
    def place(_, asked_for):
        return cuda.Place(0, ctypes.addressof(launches), asked_for or multiprocessors, _scratch)

    replaced = {"_module": _module, "_device_refusal": lambda _: None, "_place": place}
    with mock.patch.multiple(cuda, MISSING=None, **replaced):
        yield
