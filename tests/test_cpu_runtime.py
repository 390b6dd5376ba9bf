"""The CPU backend as a part of a process: signals, forks, and the bounds of its work."""

import multiprocessing
import os
import signal
import sys
import time

import pytest
import torch
from support.processes import fresh_process

import lateops
from lateops import Packed
from lateops._backends import cpu, cpu_pool
from lateops._core import passes
from lateops._core.folds import MAX, LogSumExp
from lateops._core.problem import Gradients, allocate_results
from lateops._input.calls import describe

pytestmark = pytest.mark.skipif(bool(cpu.MISSING), reason="the CPU backend is not built")
on_unix = pytest.mark.skipif(sys.platform == "win32", reason="it needs timers and fork")


def repeated(count, length, dim=4096):
    """Tokens that take long to score and little memory."""
    return torch.rand(dim).expand(count, length, dim)


def backward_of(fold, q, d, wanted, **options):
    """A backward pass without its forward pass, which would take as long."""
    problem = describe(fold, q, d, **options)[0]
    saved = allocate_results(problem, True)
    for tensor in saved:
        if tensor is not None:
            tensor.zero_()
    return lambda: passes.backward(cpu, problem, saved, torch.ones_like(saved.scores), wanted)


def one_long_task_on_a_helper():
    q, d = repeated(1, 60_000), repeated(1, 60_000)[0]
    offsets = torch.tensor([0] * 64 + [60_000])
    return lambda: lateops.maxsim(q, Packed(d, offsets, 60_000))


# Each would take several seconds or minutes.
LONG_CALLS = {
    "many pairs": lambda: lambda: lateops.maxsim(repeated(500, 32), repeated(2000, 300)),
    "one pair": lambda: lambda: lateops.maxsim(repeated(1, 60_000), repeated(1, 60_000)),
    "one task": one_long_task_on_a_helper,
    "dense backward": lambda: backward_of(
        LogSumExp(1.0), repeated(1, 30_000, 512), repeated(1, 60_000, 512), Gradients(q=True)
    ),
    "sparse query gradient": lambda: backward_of(
        MAX, repeated(1, 32), repeated(1_000_000, 1), Gradients(q=True), normalize=True
    ),
    "sparse document gradient": lambda: backward_of(
        MAX, repeated(1000, 32_000), repeated(1, 1), Gradients(d=True), normalize=True
    ),
}


@on_unix
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_stops_a_long_call_within_a_second(two_threads, name, threads):
    call = LONG_CALLS[name]()
    torch.set_num_threads(threads)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    start = time.monotonic()
    signal.setitimer(signal.ITIMER_REAL, 0.15)
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert time.monotonic() - start < 1.15
    assert lateops.maxsim(repeated(1, 32).ceil(), repeated(9, 9).ceil()).eq(32 * 4096).all()


@on_unix
def test_a_signal_handler_that_returns_lets_the_call_finish(two_threads):
    def handle(*_):
        handled.append(lateops.maxsim(torch.ones(2, 3), torch.ones(4, 3)).item())

    handled, length = [], 1000
    before = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        while len(handled) < 2:
            handled.clear()
            length *= 2
            tokens = torch.ones(512).expand(length, 512)
            assert lateops.maxsim(tokens, tokens) == 512 * length
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert set(handled) == {6}


def hits_before_in_and_after_a_fork():
    torch.set_num_threads(2)
    q, corpus = torch.randn(4, 32, 64), lateops.Corpus(torch.randn(2000, 40, 64))

    def search():
        return corpus.topk(q, 5).ids.tolist(), torch.get_num_threads()

    before, context = search(), multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(search()))
    child.start()
    in_child = receiver.recv() if receiver.poll(30) else "it hung"
    child.kill()
    child.join()
    return before, in_child, search()


@on_unix
def test_a_forked_child_finds_its_parents_hits_on_two_threads():
    with fresh_process(PYTHONPATH=os.pathsep.join([os.path.dirname(__file__), *sys.path])) as call:
        before, in_child, after = call("test_cpu_runtime:hits_before_in_and_after_a_fork")
    assert before == in_child == after and before[1] == 2


def test_without_torchs_pool_it_warns_and_uses_one_thread(two_threads, monkeypatch):
    q, d = torch.randn(4, 32, 64), torch.randn(50, 40, 64)
    expected = lateops.maxsim(q, d)
    monkeypatch.setattr(cpu_pool, "_torch_function", lambda name: None)
    with pytest.warns(UserWarning, match="one CPU thread"):
        monkeypatch.setattr(cpu, "THREAD_POOL", cpu_pool.find_pool())
    assert torch.equal(lateops.maxsim(q, d), expected)


def test_a_long_document_that_is_not_scored_changes_no_plan():
    """A long document makes the kernels cut the others into parts, which shows in the rounding."""
    torch.manual_seed(0)
    q, values = torch.randn(64, 16), torch.randn(41_500, 16)
    offsets, candidates = torch.tensor([0, 1500, 41_500]), torch.tensor([0])
    beside = lateops.kernel_counts(q, Packed(values, offsets, 40_000), candidates=candidates)
    assert torch.equal(beside[0], lateops.kernel_counts(q, values[:1500]))


def test_a_long_documents_gradient_is_gathered_in_turns(backend):
    if backend.name != "cpu":
        pytest.skip("turns are the CPU backend's")
    winners = torch.tensor([0, 2047, 2048, 4096, 4999])
    d = torch.zeros(5000, 5)
    d[winners] = torch.eye(5)
    backend.maxsim(torch.eye(5), d.requires_grad_()).backward()
    assert torch.equal(d.grad, d)


def test_offsets_of_unscored_documents_matter_only_to_their_gradient():
    q, values = torch.ones(1, 2), torch.ones(7, 2, requires_grad=True)
    d = Packed(values, torch.tensor([0, 5, 2, 7]), 5)
    scores = lateops.maxsim(q, d, candidates=[0])
    assert scores.tolist() == [2]
    with pytest.raises(ValueError, match="offsets of d must rise"):
        scores.sum().backward()


@pytest.mark.parametrize("op", [lateops.maxsim, lateops.smooth_maxsim])
def test_packed_rows_outside_every_item_get_zero_gradients(op, monkeypatch):
    monkeypatch.setattr(cpu, "_fresh", lambda like: torch.full_like(like, torch.nan))
    q, d = (torch.randn(9, 4, requires_grad=True) for _ in range(2))
    op(*(Packed(t, torch.tensor([2, 3, 6]), 3) for t in (q, d))).sum().backward()
    for gradient in (q.grad, d.grad):
        assert not gradient[:2].any() and not gradient[6:].any() and gradient[2].all()
