"""The checks of `make test-compiled` see the faults that they are there for."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language
BLOCK = tl.constexpr(32)
BACKENDS = ("compiled",)


@triton.jit
def _copy(source, target, reads, writes, step):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    to = tl.program_id(0) * step + tl.arange(0, BLOCK)
    tl.store(target + to, tl.load(source + at, at < reads, 0.0), to < writes)


def copied(reads=50, writes=50, step=BLOCK.value):
    target = torch.empty(50)
    _copy[(2,)](torch.arange(50.0), target, reads, writes, step)
    return target


@pytest.mark.parametrize(
    "planted, message",
    [
        ({"reads": 51}, r"reads 1 element\(s\) past the end"),
        ({"writes": 51}, r"writes 1 element\(s\) past the end"),
        ({"step": 31}, "both touch element 31"),
    ],
    ids=["read", "write", "race"],
)
def test_a_planted_fault_is_caught(backend, planted, message):
    from ttsem.sanitize import KernelFault

    assert torch.equal(copied(), torch.arange(50.0))
    with pytest.raises(KernelFault, match=message):
        copied(**planted)


def test_what_no_kernel_wrote_is_nan(backend):
    assert copied(writes=49).isnan().tolist() == [False] * 49 + [True]


def test_the_pipelined_kernels_are_what_runs(backend):
    from support import compiled

    q, d = (backend.tokens(torch.randn(4, length, 64), torch.bfloat16) for length in (32, 70))
    assert backend.maxsim(q, d).isfinite().all()
    needed = ("ttng.warp_group_dot", "ttg.async_copy_global_to_local")
    assert any(all(op in text for op in needed) for text in compiled.TTGIR.values())
