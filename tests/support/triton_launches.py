"""Runs Triton's real dispatch and launcher on CPU tensors, against a driver that only takes notes.

Run it in a process without TRITON_INTERPRET.
"""

import ctypes
import os
import re
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel

import lateops._backends.triton
from lateops._backends.triton import backward_pass, forward_pass, launch, relaunch
from lateops._backends.triton.tiles import Chip
from lateops._core.folds import MAX
from lateops._core.problem import Results
from support import builds
from support.cases import Inputs

ON_LAUNCH = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p)
)


class FakeDriver:
    """`launches` gets each one's kernel, grid, block, shared memory and parameters' bytes."""

    def __init__(self):
        source = Path(__file__).with_name("fake_libcuda.cpp")
        built = builds.build(
            ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source], [source.parent]
        )
        self.folder, self.launches = tempfile.TemporaryDirectory(), []
        Path(self.folder.name, "libcuda.so.1").symlink_to(built)
        os.environ["TRITON_LIBCUDA_PATH"] = self.folder.name
        self.library, self.callback = ctypes.CDLL(built), ON_LAUNCH(self.note)
        hook = ctypes.c_void_p.in_dll(self.library, "on_launch")
        hook.value = ctypes.cast(self.callback, ctypes.c_void_p).value
        sys.setdlopenflags(os.RTLD_LAZY)  # Triton links to more than it calls

        driver = CudaDriver()
        driver.get_current_device = driver.get_current_stream = lambda *_: 0
        driver.get_device_capability = lambda _: (9, 0)
        triton.runtime.driver.set_active(driver)
        lateops._backends.triton.INTERPRETED = True
        launch._chip_of = lambda _: Chip(90, 132)
        CompiledKernel.launch_metadata = lambda kernel, *_: setattr(self, "kernel", kernel)

    def note(self, config, function, parameters):
        bits = re.findall(r"\.param \.[ufb](\d+)", self.kernel.asm["ptx"].split(")\n")[0])
        passed = [ctypes.string_at(parameters[n], int(b) // 8) for n, b in enumerate(bits)]
        self.launches.append((self.kernel.name, function, config[:7], passed))


_driver = cache(FakeDriver)


def run_case(case, trains):
    with torch.set_grad_enabled(trains):
        result = getattr(lateops, case.op)(**Inputs(case).arguments(), backend="triton")
    if trains:
        result.sum().backward()


def forward_launches(cases):
    """For each forward call: whether it was a repeat, its launch, and Triton's own for it."""
    driver, forward, found = _driver(), lateops._backends.triton.forward, []

    def both_ways(problem, results):
        with mock.patch.object(forward_pass, "prepare", wraps=launch.prepare) as planner:
            forward(problem, results)
        with mock.patch.object(relaunch, "_shape_of", return_value=relaunch.Shape()):
            forward(problem, results)
        found.append((not planner.called, *driver.launches[-2:]))

    with mock.patch.object(lateops._backends.triton, "forward", both_ways):
        for case in cases:
            run_case(case, False)
    return found


def backward_launches(cases):
    """For each backward call: whether it was a repeat, its launches, and Triton's own for it."""
    driver, backward, found = _driver(), lateops._backends.triton.backward, []

    def launches(*arguments):
        """Both ways get the same scratch, so that every address can be compared."""
        driver.launches.clear()
        with _SameMemory(memory):
            return backward(*arguments), list(driver.launches)

    def both_ways(*arguments):
        memory.clear()
        with mock.patch.object(backward_pass, "prepare", wraps=launch.prepare) as planner:
            gradients, own = launches(*arguments)
        with mock.patch.object(relaunch, "_shape_of", return_value=relaunch.Shape()):
            found.append((not planner.called, own, launches(*arguments)[1]))
        return gradients

    memory = []
    with mock.patch.object(lateops._backends.triton, "backward", both_ways):
        for case in cases:
            run_case(case, True)
    return found


class _SameMemory(torch.overrides.TorchFunctionMode):
    """The nth function that allocates gives what it gave the first time."""

    ALLOCATING = ("new_empty", "new_zeros", "sort", "searchsorted")

    def __init__(self, memory):
        self.memory, self.earlier = memory, iter(list(memory))

    def __torch_function__(self, function, types, arguments=(), options=None):
        made = function(*arguments, **options or {})
        if function.__name__ in self.ALLOCATING:
            self.memory.append(made := next(self.earlier, made))
        return made


def replayed_launches(masked):
    """Whether the third call of a shape was described, its launch, and Triton's own for it."""
    driver = _driver()
    for _ in range(3):
        q, d = torch.ones(2, 2, 9, 32, dtype=torch.bfloat16)
        arguments = (q, d, None, torch.ones(2, 9, dtype=torch.bool) if masked else None)
        with mock.patch.object(lateops.ops, "describe", wraps=lateops.ops.describe) as describe:
            scores = lateops.maxsim(*arguments, backend="triton")
    with mock.patch.object(relaunch, "_shape_of", return_value=relaunch.Shape()):
        lateops._backends.triton.forward(
            lateops.ops.describe(MAX, *arguments, empty_score=-1e9)[0], Results(scores, None, None)
        )
    return describe.called, *driver.launches[-2:]


def training_launches(case):
    """The names of a training step's kernels, in order."""
    _driver().launches.clear()
    run_case(case, True)
    return [name for name, *_ in _driver().launches]
