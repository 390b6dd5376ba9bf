"""Compiles, for a chip that is not here, exactly the kernels that calls would launch.

A stand-in driver names the target, and launches become compiles. The real launch code still picks
the tiles, and Triton still specialises the arguments. Run it in a process without TRITON_INTERPRET.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import lateops
import lateops._backends.triton
from lateops._core.codecs import OF_DTYPE
from lateops._core.problem import Side
from lateops._core.rows import PaddedRows
from lateops.search.scan import Scanner
from lateops.triton_kernels import launch
from lateops.triton_kernels.tiles import Chip
from support.cases import Inputs

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def compile_calls(target, calls):
    """Runs `calls()` on CPU tensors, and returns the distinct kernels that it would launch."""
    driver = mock.Mock()
    driver.get_current_target.return_value = TARGETS[target]
    driver.get_current_device.return_value = target
    triton.runtime.driver.set_active(driver)
    kernels, chip = {}, Chip(int(target[3:]) if target.startswith("sm_") else 0, 132)

    def compile_only(function, grid):
        def record(*args, **options):
            kernel = function.run(*args, grid=grid, warmup=True, **options)
            kernels[kernel.hash] = kernel

        return record

    with (
        mock.patch.object(triton.JITFunction, "__getitem__", compile_only),
        mock.patch.object(lateops._backends.triton, "INTERPRETED", True),
        mock.patch.object(launch, "chip_of", return_value=chip),
    ):
        calls()
    return list(kernels.values())


def _cuobjdump(kernel, option):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(kernel.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.run(
            [tool, option, path], capture_output=True, text=True, check=True
        ).stdout


def describe(kernel):
    facts = {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
    }
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        registers, stack = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
        usage, loop = code, []
    else:
        code, usage = kernel.asm["ptx"], _cuobjdump(kernel, "-res-usage")
        loop = _inner_loop(kernel)
        registers, stack = r"REG:(\d+)", r"STACK:(\d+)"
    matrix = re.search(r"tcgen05\.mma|wgmma\.mma_async|mma\.sync|v_mfma", code)
    return facts | {
        "registers": int(re.search(registers, usage)[1]),
        "stack": int(re.search(stack, usage)[1]),
        "matrix": matrix and matrix[0],
        "loop_folds": sum(op.startswith(("FMNMX", "FSEL", "FSETP")) for op in loop),
        "loop_length": len(loop),
        "keeps_nan": "max.NaN" in code,
        "async_copies": "LDGSTS" in " ".join(loop),
        "wide_copies": bool(re.search(r"cp\.async\.cg.*0x10", code))
        and "ld.global.b16" not in code,
        "atomics": bool(re.search(r"\b(atom|red)\.global|global_atomic", code)),
    }


def _inner_loop(kernel):
    """The opcodes of the shortest loop that has a matrix instruction."""
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+ )?([A-Z0-9_.]+)([^;]*);"
    code = [
        (int(at, 16), op, rest) for at, op, rest in re.findall(pattern, _cuobjdump(kernel, "-sass"))
    ]
    jumps = [
        (re.search(r"0x([0-9a-f]+)", rest), at) for at, op, rest in code if op.startswith("BRA")
    ]
    loops = [[op for at, op, _ in code if int(to[1], 16) <= at <= end] for to, end in jumps if to]
    return min((loop for loop in loops if any("MMA" in op for op in loop)), key=len, default=[])


def run_case(case, trains):
    inputs = Inputs(case)
    with torch.set_grad_enabled(trains):
        result = getattr(lateops, case.op)(**inputs.arguments(), backend="triton")
    if trains:
        result.sum().backward()


def _scan():
    q, d, signs = torch.randn(8, 32, 128), torch.randn(4, 9, 128), torch.randn(8, 32)
    for precision, signed in (("int8", False), ("binary", False), ("int8", True), ("exact", True)):
        corpus = lateops.Corpus(d, d_sign=d[..., 0] if signed else None, precision=precision)
        for count in (1, 8):
            side = Side(
                PaddedRows(q[:count], count, 32),
                OF_DTYPE[q.dtype],
                None,
                signs[:count] if signed else None,
            )
            if precision == "exact":
                Scanner(side, "triton").ceilings(corpus._codes, corpus._tables.reach)
            else:
                Scanner(side, "triton").scores(corpus._codes)


def report_scans(target):
    return [describe(kernel) for kernel in compile_calls(target, _scan)]


def report(target, calls):
    """The facts of each distinct kernel that these (case, trains) calls would launch."""
    return [describe(k) for k in compile_calls(target, lambda: [run_case(*call) for call in calls])]
