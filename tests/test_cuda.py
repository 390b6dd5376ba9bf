"""The CUDA backend's own behaviour, what nvcc made of it, and the reach of its emulation."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import builds, emulated_cuda
from support.backends import HAS_GPU, Backend
from support.cases import OPS, Case, Inputs
from support.oracle import check

from lateops._backends import cuda

emulation = pytest.mark.skipif(
    HAS_GPU or not emulated_cuda.IS_POSSIBLE, reason="for x86-64 without a GPU"
)
EMULATED = Backend("cuda", simulated=True)


def launches(case, multiprocessors):
    with emulated_cuda.emulated(multiprocessors), torch.no_grad():
        before = emulated_cuda.launches.value
        getattr(EMULATED, case.op)(**Inputs(case).arguments())
        return emulated_cuda.launches.value - before


@emulation
@pytest.mark.parametrize("q_length", [9, 150])
@pytest.mark.parametrize("op", OPS)
def test_few_long_documents_are_split_across_blocks(op, q_length):
    case = Case(
        op, "candidates", 1, 3, q_length, 800, 16, torch.bfloat16, "left", kernels=2, seed=3
    )
    assert launches(case, 2) == 1 and launches(case, 132) == 2
    with emulated_cuda.emulated(132):
        check(EMULATED, case)


@emulation
def test_what_it_declines():
    with emulated_cuda.emulated():
        with pytest.raises(ValueError, match=r'float16 and bfloat16.*"triton"'):
            EMULATED.maxsim(torch.ones(1, 8), torch.ones(1, 8))
        with pytest.raises(ValueError, match=r'D up to 512, got 513; "triton"'):
            EMULATED.maxsim(torch.ones(1, 513).half(), torch.ones(1, 513).half())


@emulation
def test_the_largest_shared_memory_plans_fit():
    with emulated_cuda.emulated():
        for dim, kernels in ((512, 64), (256, 8), (128, 40)):
            check(
                EMULATED,
                Case("kernel_pool", "all", 4, 1, 9, 5, dim, torch.float16, kernels=kernels),
            )


@pytest.mark.skipif(HAS_GPU or bool(cuda.MISSING), reason="for the real module without a driver")
def test_a_missing_driver_is_a_reason_and_no_crash():
    assert "do not load on this driver" in cuda._device_refusal(0)


@pytest.mark.skipif(bool(cuda.MISSING), reason="nvcc was not found")
def test_nvcc_made_tensor_core_kernels_without_spills_or_atomics():
    module = find_spec("lateops._cuda").origin
    toolkit = re.search(
        r"_HERE_=(.*)",
        subprocess.run(["nvcc", "--dryrun", "x.cu"], capture_output=True, text=True).stderr,
    )[1]
    folders = [
        toolkit,
        os.environ["PATH"],
        str(Path(find_spec("triton").origin).parent / "backends/nvidia/bin"),
    ]

    def dump(option):
        environment = os.environ | {"PATH": os.pathsep.join(folders)}
        return subprocess.check_output(["cuobjdump", option, module], text=True, env=environment)

    assert "sm_90.ptx" in dump("-lptx") and all(f"sm_{n}.cubin" in dump("-lelf") for n in (80, 90))
    usage = re.findall(
        r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", dump("-res-usage")
    )
    assert (
        len(usage) > 60
        and [name for name, _, stack, local in usage if stack != "0" or local != "0"] == []
    )
    multiplying = 0
    for code in dump("-sass").split("Function : ")[1:]:
        assert not re.search(r"\b(ATOMG?|RED)\.", code)
        if re.match(r"\w*(forward|dense)_kernel", code):
            multiplying += 1
            assert all(op in code for op in ("HMMA.16816.F32", "LDSM.16", "LDGSTS.E.BYPASS.128")), (
                code[:100]
            )
    assert multiplying == 2 * 2 * (8 + 4)  # chips, dtypes, and forward and backward variants
    assert "libtorch" not in subprocess.check_output(["ldd", module], text=True)
    assert "libcuda" not in subprocess.check_output(["ldd", module], text=True)


PLANTED = {
    "fragment index": (
        "main_loop.cuh",
        "[r % 2 * 2 + c % 2];",
        "[r % 2 + c % 2 * 2];",
        "AssertionError",
    ),
    "barrier": ("slabs.cuh", "sync_block();  // the slab", "// the slab", "AssertionError"),
    "read out of bounds": (
        "slabs.cuh",
        "from && first < format.dim;",
        "from;",
        "heap-buffer-overflow",
    ),
}


@emulation
@pytest.mark.parametrize("fault", PLANTED)
def test_the_suite_catches_a_planted_fault(fault, request, tmp_path):
    if not request.config.getoption("--full"):
        pytest.skip("make test-full runs it")
    name, right, wrong, symptom = PLANTED[fault]
    source = shutil.copytree(builds.ROOT / "csrc", tmp_path / "csrc") / "cuda" / name
    assert source.read_text().count(right) == 1
    source.write_text(source.read_text().replace(right, wrong))
    environment = (
        os.environ | builds.sanitizer_environment() | {"EMULATED_SOURCE": str(tmp_path / "csrc")}
    )
    command = [
        Path(sys.executable).with_name("pytest"),
        "-xs",
        "--backends=cuda",
        builds.ROOT / "tests/test_accuracy.py",
    ]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode != 0 and symptom in run.stdout + run.stderr
