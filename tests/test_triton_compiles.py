"""What the compiler shows of the Triton kernels, for chips that need not be here."""

import itertools
from dataclasses import replace

import pytest
import torch
from support.cases import Case
from support.processes import fresh_process

pytest.importorskip("triton")

TARGETS = ("sm_80", "sm_90", "sm_100", "gfx942")
STACK_BYTES = 64  # a few spilled registers; the main variants are held to none below
BATCH = Case(dtype=torch.bfloat16, dim=128, q_length=32, queries=8, weighted=False, kernels=0)
PLAIN = replace(BATCH, masks="none")
# Each is compiled with its backward pass.
VARIANTS = {
    "batch": BATCH,
    "signed": replace(
        BATCH, op="signed_maxsim", pairing="candidates", d_form="packed", normalize=True
    ),
    "smooth": replace(BATCH, op="smooth_maxsim", dtype=torch.float16),
    "pool": replace(BATCH, op="kernel_pool", pairing="grouped"),
    "float32": replace(PLAIN, dtype=torch.float32),
    "deep": replace(PLAIN, dim=768, normalize=True),
    "unaligned": replace(BATCH, op="kernel_counts", dim=300, kernels=21, dtype=torch.float16),
}


@pytest.fixture(scope="module")
def offline():
    with fresh_process(TRITON_INTERPRET="0") as call:
        yield call


@pytest.fixture
def compile_for(offline):
    return lambda target, *calls: offline("support.triton_offline:report", target, calls)


def assert_fit(kernels, target, case):
    assert len(kernels) >= 3
    for kernel in kernels:
        assert kernel["shared"] <= (64 if target == "gfx942" else 99) * 1024, kernel
        assert kernel["stack"] <= STACK_BYTES, f"{kernel} of {case}"
        assert not kernel["atomics"], kernel
        multiplies = kernel["name"] not in ("sparse_query_kernel", "finish_kernel")
        if multiplies and case.dtype != torch.float32:
            assert kernel["matrix"], kernel


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("target", TARGETS)
def test_kernels_fit_the_chip(compile_for, target, variant):
    assert_fit(compile_for(target, (VARIANTS[variant], True)), target, VARIANTS[variant])


@pytest.mark.parametrize("target", TARGETS)
def test_scans_of_codes_fit_the_chip(offline, target):
    assert_fit(offline("support.triton_offline:report_scans", target), target, BATCH)


@pytest.mark.parametrize("op", ["signed_maxsim", "smooth_maxsim", "kernel_pool"])
@pytest.mark.parametrize("target", TARGETS)
def test_every_variant_fits_the_chip(compile_for, target, op, request):
    if not request.config.getoption("--full"):
        pytest.skip("make test-full runs it")
    ragged = {"pairing": "candidates", "d_form": "packed", "q_form": "packed", "normalize": True}
    kinds = [
        (torch.float32, {}),
        (torch.float32, ragged),
        (torch.float16, {}),
        (torch.bfloat16, ragged),
    ]
    for (dtype, layout), dim in itertools.product(kinds, (16, 128, 300, 768)):
        case = replace(BATCH, op=op, dtype=dtype, dim=dim, **layout)
        assert_fit(compile_for(target, (case, True)), target, case)


def test_no_length_or_batch_size_compiles_a_new_kernel(compile_for):
    shapes = itertools.product((1, 2, 16), (1, 5, 16, 32, 39, 64, 200), (1, 16, 300))
    calls = [
        (replace(BATCH, queries=count, slots=count, q_length=q_length, d_length=d_length), True)
        for count, q_length, d_length in shapes
    ]
    names = sorted(kernel["name"] for kernel in compile_for("sm_90", *calls))
    assert names == ["document_kernel", "forward_kernel", "forward_kernel", "sparse_query_kernel"]


@pytest.mark.parametrize(
    "case, trains, folds_per_similarity",
    [(PLAIN, False, 1.2), (BATCH, False, 1.2), (BATCH, True, 2.3)],
    ids=["plain", "masked", "training"],
)
def test_hoppers_inner_loop_stays_lean(compile_for, case, trains, folds_per_similarity):
    kernel = compile_for("sm_90", (case, trains))[0]
    assert kernel["matrix"] == "wgmma.mma_async" and kernel["wide_copies"] and kernel["keeps_nan"]
    assert kernel["stack"] == 0 and kernel["registers"] * kernel["warps"] * 32 <= 65536 / 2
    assert kernel["shared"] <= 227 * 1024 / 2
    # A thread holds 32 similarities. The loop is the one for documents without holes.
    assert 1 <= kernel["loop_folds"] / 32 <= folds_per_similarity, kernel


def test_the_sparse_document_gradient_is_pipelined_and_fits_three_times(compile_for):
    _, kernel, _ = compile_for("sm_90", (BATCH, True))
    assert kernel["name"] == "document_kernel" and kernel["async_copies"], kernel
    assert kernel["stack"] == 0 and kernel["registers"] * kernel["warps"] * 32 <= 65536 / 3, kernel
    assert kernel["loop_length"] <= 480, kernel


def test_reranking_streams_documents_in_wide_asynchronous_copies(compile_for):
    for case in (replace(BATCH, queries=1), replace(PLAIN, pairing="candidates", d_form="packed")):
        (kernel,) = compile_for("sm_90", (case, False))
        assert kernel["wide_copies"] and kernel["stack"] == 0, kernel
