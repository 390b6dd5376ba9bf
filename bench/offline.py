"""Compiles, for a chip that is not here, exactly the Triton kernels that calls would launch.

A stand-in driver names the target, and launches become compiles. The real launch code still picks
the tiles, and Triton still specialises the arguments. Run it in a process without TRITON_INTERPRET.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget

from lateops._backends import triton as backend
from lateops._backends.triton import launch
from lateops._backends.triton.tiles import Chip


class Target(NamedTuple):
    gpu: GPUTarget
    shared_limit: int  # bytes for one program
    multiprocessors: int


TARGETS = {
    "sm_80": Target(GPUTarget("cuda", 80, 32), 163 << 10, 108),  # A100
    "sm_86": Target(GPUTarget("cuda", 86, 32), 99 << 10, 82),  # RTX 3090
    "sm_89": Target(GPUTarget("cuda", 89, 32), 99 << 10, 128),  # RTX 4090
    "sm_90": Target(GPUTarget("cuda", 90, 32), 227 << 10, 132),  # H100
    "sm_100": Target(GPUTarget("cuda", 100, 32), 227 << 10, 148),  # B200
    "sm_120": Target(GPUTarget("cuda", 120, 32), 99 << 10, 170),  # RTX 5090
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 64 << 10, 304),  # MI300X
}


class Launch(NamedTuple):
    kernel: Any  # Triton's CompiledKernel
    grid: tuple[int, ...]
    arguments: dict[str, Any]


def compile_calls(target: str, calls: Callable[[], Any], assemble: bool = True) -> list[Launch]:
    """Runs `calls()` on CPU tensors, and returns its launches. Results hold no values.

    Without `assemble`, a kernel has its TTGIR and its shared memory, and no machine code.
    """
    driver, launches = mock.Mock(), []
    driver.get_current_target.return_value = TARGETS[target].gpu
    driver.get_current_device.return_value = target, assemble  # Triton keeps kernels by device
    triton.runtime.driver.set_active(driver)

    def compile_only(function: Any, grid: tuple[int, ...]) -> Callable[..., None]:
        def record(*args: Any, **options: Any) -> None:
            kernel = function.run(*args, grid=grid, warmup=True, **options)
            named = dict(zip(function.arg_names, args, strict=False))
            launches.append(Launch(kernel, grid, named | options))

        return record

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.JITFunction, "__getitem__", compile_only))
        stack.enter_context(_posing_as(target))
        if not assemble:
            stack.enter_context(_stopping_early())
        calls()
    return launches


@contextlib.contextmanager
def _posing_as(target: str) -> Iterator[None]:
    """The backend takes CPU tensors, and plans its launches for the target."""
    gpu, _, multiprocessors = TARGETS[target]
    capability = gpu.arch if gpu.backend == "cuda" else 0
    with (
        mock.patch.object(backend, "INTERPRETED", True),
        mock.patch.object(launch, "_chip_of", return_value=Chip(capability, multiprocessors)),
    ):
        yield


def _drop_assembly(*arguments: Any) -> tuple[str, str]:
    """Triton's hook: given its stages it edits them, and otherwise it names itself."""
    if arguments:
        stages = arguments[1]
        *_, text, binary = stages
        lower = stages["llir"]

        def name_and_lower(module: Any, metadata: dict[str, Any]) -> str:
            metadata["name"] = module.get_entry_func_name()
            lower(module, metadata)  # which lays out the shared memory
            return ""

        stages.update({"llir": name_and_lower, text: lambda *_: "", binary: lambda *_: b""})
    return "unassembled", "unassembled"


@contextlib.contextmanager
def _stopping_early() -> Iterator[None]:
    """Skips LLVM's optimiser and all that follows it, which is most of a compile."""
    knobs = triton.knobs
    with knobs.runtime.scope(), knobs.cache.scope(), mock.patch.object(llvm, "optimize_module"):
        knobs.runtime.add_stages_inspection_hook = _drop_assembly
        # Triton 3.6 would otherwise take these for whole kernels later.
        knobs.cache.dir = os.path.join(knobs.cache.dir, "unassembled")
        yield
