"""The CUDA backend's own behaviour, what nvcc made of it, and the reach of its emulation."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import builds, emulated_cuda
from support.backends import HAS_GPU, Backend
from support.cases import OPS, Case, Inputs
from support.oracle import check

import lateops
from lateops._backends import cuda
from lateops._core import passes
from lateops._core.codecs import FLOAT32, INT8
from lateops._core.folds import CEILING, MAX, Counts
from lateops._core.problem import Gradients, Pairing, allocate_results
from lateops._input.calls import describe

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
        op, "candidates", 1, 3, q_length, 800, 16, torch.bfloat16, masks="left", kernels=2, seed=3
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
def test_no_unknown_fold_or_codec_falls_through_to_another():
    tokens = torch.ones(2, 3, 8).half()
    problem, _ = describe(MAX, tokens, tokens)
    strangers = {
        "this fold$": problem._replace(fold=CEILING),
        "this fold without cosines": problem._replace(fold=Counts(torch.ones(1), torch.ones(1))),
        "these rows unconverted": problem._replace(d=problem.d._replace(codec=INT8)),
        "this dtype": describe(MAX, tokens.float(), tokens.float())[0],
    }
    assert strangers["this dtype"].product is FLOAT32
    with emulated_cuda.emulated():
        for message, stranger in strangers.items():
            results = allocate_results(stranger, True)
            with pytest.raises(ValueError, match=message):
                cuda.forward(stranger, results)
            with pytest.raises(ValueError, match=message):
                cuda.backward(stranger, results, results.scores, Gradients(q=True))


@emulation
def test_candidates_that_all_queries_share():
    q, d = torch.randn(3, 20, 16).half(), torch.randn(6, 70, 16).half()
    ids = torch.tensor([5, -1, 0, 5])
    problem = describe(MAX, q, d, empty_score=-1e9)[0]._replace(pairing=Pairing(False, 4, ids))
    with emulated_cuda.emulated():
        found = passes.forward(cuda, problem, False).scores
    expected = lateops.reference.maxsim(q, d, candidates=ids.expand(3, -1))
    torch.testing.assert_close(found, expected)


@emulation
def test_only_torch_changes_the_current_device():
    """Switching back with cudaSetDevice would make a context on a GPU that is not in use."""
    sources = [path.read_text() for path in (builds.ROOT / "csrc").rglob("*.*")]
    assert not any(re.search(r"cudaSetDevice\(|cuCtx\w+\(", text) for text in sources)

    events, tokens = mock.MagicMock(), torch.ones(1, 8).half().requires_grad_()
    with (
        emulated_cuda.emulated(),
        mock.patch.object(torch.cuda, "device", events.device),
        mock.patch.object(cuda, "_module", lambda: events.module),
    ):
        events.module.MAX_DIM = 8
        EMULATED.maxsim(tokens, tokens).backward()
    names = [name.rpartition(".")[2] for name, *_ in events.mock_calls]
    for call in ("forward", "backward"):
        at = names.index(call)
        assert names[at - 1 : at + 2] == ["__enter__", call, "__exit__"]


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
    with mock.patch.object(torch.cuda, "device"):
        assert "do not load on this driver" in cuda._device_refusal.__wrapped__(0)


@pytest.mark.skipif(bool(cuda.MISSING), reason="nvcc was not found")
@pytest.mark.parametrize("chip", ["sm_80", "sm_90"])
def test_nvcc_made_tensor_core_kernels_without_spills_or_atomics(chip, request):
    if chip != "sm_90" and not request.config.getoption("--full"):
        pytest.skip("make test-full runs it")
    machine_code, module = pytest.importorskip("machine_code"), find_spec("lateops._cuda").origin
    functions = machine_code.read_file(Path(module), "-arch", chip)
    assert [function.name for function in functions if function.stack] == []
    opcodes = {f.name: {each.opcode for each in f.code} for f in functions}
    assert not any(re.match(r"(ATOMG?|REDG?)\.", op) for ops in opcodes.values() for op in ops)
    multiplying = [f for f in functions if re.search("(forward|dense)_kernel", f.name)]
    # For each dtype: nine forward kernels in two shapes, and three dense ones for either side.
    assert len(multiplying) == 2 * (9 * 2 + 3 * 2)
    for function in multiplying:
        for needed in ("HMMA.16816.F32", "LDSM.16", "LDGSTS.E.BYPASS.128"):
            assert any(op.startswith(needed) for op in opcodes[function.name]), function.name

    # The wide kernels without cosines: no branch parts a slab's 64 products.
    wide = [f for f in multiplying if re.search(r"forward.*ShapeILi4E.*Lb0EEEv", f.name)]
    assert len(wide) == 2 * 4
    for function in wide:
        products = [n for n, each in enumerate(function.code) if each.is_matrix]
        assert not any(each.target for each in function.code[products[0] : products[-1]])
        assert function.main_loop().matrix == 64 and function.main_loop().instructions <= 200


@pytest.mark.skipif(bool(cuda.MISSING), reason="nvcc was not found")
def test_the_module_stands_alone_and_has_ptx_for_later_chips():
    machine_code, module = pytest.importorskip("machine_code"), find_spec("lateops._cuda").origin
    assert "sm_90.ptx" in machine_code.cuobjdump(Path(module), "-lptx")
    assert not re.search("libtorch|libcuda", subprocess.check_output(["ldd", module], text=True))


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
        "from.real && first < format.dim",
        "from.real",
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
