"""What only a real GPU can show: streams, graphs, and that nothing waits for the device."""

import contextlib
import subprocess
import sys

import pytest
import torch
from support.backends import HAS_GPU
from support.cases import OPS, Case, Inputs

import lateops

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="no GPU")


@pytest.fixture
def gpu(backend):
    if backend.device != "cuda":
        pytest.skip("not a GPU backend")
    return backend


def prepared(gpu, op, **fields):
    """A forward and backward step that has run once, and its inputs."""
    inputs = Inputs(Case(op=op, dtype=torch.bfloat16, mean=True, **fields), "cuda")
    arguments = inputs.arguments()

    def step():
        result = getattr(gpu, op)(**arguments)
        return result.detach(), *torch.autograd.grad(
            result.sum(), list(inputs.leaves.values()), retain_graph=True
        )

    return step, inputs


@contextlib.contextmanager
def synchronising_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "layout", [{}, {"pairing": "candidates", "q_form": "packed", "d_form": "packed"}]
)
@pytest.mark.parametrize("op", OPS)
def test_nothing_waits_for_the_device(gpu, op, layout):
    step, _ = prepared(gpu, op, **layout)
    expected = step()
    with synchronising_is_an_error():
        torch.cuda._sleep(2_000_000_000)  # about a second
        found = step()
        assert not torch.cuda.current_stream().query()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
def test_work_goes_to_the_current_stream(gpu, op):
    arguments = Inputs(Case(op=op, dtype=torch.bfloat16), "cuda").arguments()
    with torch.no_grad():
        expected, late = getattr(gpu, op)(**arguments), torch.zeros_like(arguments["q"])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            found = getattr(gpu, op)(**arguments | {"q": late.copy_(arguments["q"])})
    torch.cuda.synchronize()
    assert torch.equal(found, expected)


@pytest.mark.parametrize("d_length", [21, 3000])
@pytest.mark.parametrize("op", OPS)
def test_graph_capture(gpu, op, d_length):
    step, inputs = prepared(gpu, op, d_length=d_length)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    inputs.q.values.detach().neg_()
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_no_context_is_made_on_a_device_that_is_not_used(gpu):
    code = f"""
import torch, lateops
tokens = torch.ones(2, 8, 16, dtype=torch.half, device="cuda:1", requires_grad=True)
lateops.maxsim(tokens, tokens, backend={gpu.name!r}).sum().backward()
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_tensors_on_a_device_that_is_not_current(gpu):
    q, d = torch.randn(2, 3, 8, 16).half()
    expected = gpu.maxsim(q.cuda(0), d.cuda(0))
    assert (
        torch.equal(gpu.maxsim(q.cuda(1), d.cuda(1)).cuda(0), expected)
        and torch.cuda.current_device() == 0
    )


def test_training_memory_is_near_the_gradients_size(gpu):
    q, d = (
        torch.randn(128, n, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for n in (32, 1024)
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gpu.maxsim(q, d).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 1.2 * (q.nbytes + d.nbytes)


def test_the_kernel_ops_never_use_tf32(monkeypatch):
    tokens = torch.randn(4, 40, 128, device="cuda")
    expected = lateops.kernel_counts(tokens, tokens)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert torch.equal(lateops.kernel_counts(tokens, tokens), expected)


@pytest.mark.parametrize("precision", ["exact", "int8", "binary"])
def test_a_host_corpus_streams_through_the_gpu(precision, monkeypatch):
    monkeypatch.setattr("lateops.search.query.scoring.COPY_ELEMENTS", 1 << 18)
    q, corpus = (
        torch.randn(3, 8, 64),
        lateops.Corpus(torch.randn(2000, 20, 64), precision=precision),
    )
    expected = corpus.topk(q, 5)
    for found in (corpus.topk(q.cuda(), 5), corpus.to("cuda").topk(q.cuda(), 5)):
        assert found.ids.is_cuda
        torch.testing.assert_close(found, expected, check_device=False, rtol=1e-3, atol=1e-3)
