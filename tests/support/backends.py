"""Every way in which this machine can run the ops."""

import contextlib
import sys
from dataclasses import dataclass
from functools import cache, partial
from unittest import mock

import pybind11
import torch

import lateops
from lateops._backends import cpu, cuda, triton
from support import builds, emulated_arm, emulated_cuda

HAS_GPU = torch.cuda.is_available()
NAMES = [
    "reference",
    *(f"cpu-{name}" for name in cpu.INSTRUCTION_SETS),
    *([] if triton.MISSING else ["triton"]),
    *(["cuda"] if (not cuda.MISSING if HAS_GPU else emulated_cuda.IS_POSSIBLE) else []),
]
# The first two need a cross-compiler and qemu-user. The last is Triton under ttsem.
ON_REQUEST = ["neon", "neon_dotprod", "compiled"]


@dataclass
class Backend:
    """`backend.maxsim(...)` is `lateops.maxsim(..., backend=backend.name)`."""

    name: str
    device: str = "cpu"
    simulated: bool = False  # and so thousands of times slower
    dtypes: tuple = (torch.float32, torch.float16, torch.bfloat16)
    max_dim: int = 4096

    def __getattr__(self, op):
        return partial(getattr(lateops, op), backend=self.name)

    @property
    def dtype(self):
        return self.dtypes[0]

    def tokens(self, values, dtype=None):
        return torch.as_tensor(values).to(self.device, dtype or self.dtype)

    def tensor(self, values):
        return torch.as_tensor(values, device=self.device)


@cache
def _sanitized_kernels():
    flags = " ".join(["-fsanitize=address,undefined", "-fno-sanitize-recover=all"])
    folder = builds.cmake(
        "sanitized",
        builds.ROOT,
        "_cpu",
        CMAKE_CXX_FLAGS=flags,
        KERNEL_OPTIMIZATION="-O0",
        pybind11_DIR=pybind11.get_cmake_dir(),
        Python_EXECUTABLE=sys.executable,
    )
    return builds.load("_cpu", next(folder.glob("_cpu.*so"))).instruction_sets


@contextlib.contextmanager
def activate(name):
    if name.startswith("cpu-") and builds.is_sanitizing():
        with (
            mock.patch.dict(cpu.INSTRUCTION_SETS, sanitized=_sanitized_kernels()[name[4:]]),
            mock.patch.object(cpu, "instruction_set", "sanitized"),
        ):
            yield Backend("cpu")
    elif name.startswith("cpu-"):
        with mock.patch.object(cpu, "instruction_set", name.removeprefix("cpu-")):
            yield Backend("cpu")
    elif name.startswith("neon"):
        with emulated_arm.emulated(name):
            yield Backend("cpu", simulated=True)
    elif name == "triton":
        from support import interpreter

        with interpreter.with_quick_calls():
            yield Backend(name, "cuda" if HAS_GPU else "cpu", simulated=not HAS_GPU)
    elif name == "compiled":
        from support import compiled

        with compiled.executed():
            yield Backend("triton", simulated=True)
    elif name == "cuda":
        takes = {"dtypes": (torch.float16, torch.bfloat16), "max_dim": 512}
        with contextlib.nullcontext() if HAS_GPU else emulated_cuda.emulated():
            yield Backend(name, "cuda" if HAS_GPU else "cpu", not HAS_GPU, **takes)
    else:
        yield Backend(name)
