"""Memory: what calls take, what they leave behind, where they read, and the stated limits."""

import ctypes
import mmap
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from support.processes import fresh_process
from timing import memory_cap, peak_bytes, resident_bytes

import lateops

MB = 1 << 20


@pytest.fixture(scope="module")
def in_fresh_process():
    with fresh_process(OMP_NUM_THREADS="2", MALLOC_MMAP_THRESHOLD_="65536") as call:
        yield lambda function, *arguments: call("test_memory:forked", function.__name__, *arguments)


def forked(name, *arguments):
    """Holes that earlier tests left in the heap would take large blocks, and keep them resident."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(globals()[name], *arguments).result()


def warmed_peak(call):
    call()
    return peak_bytes(call, "cpu")


def scoring_peak(op, form):
    q, d = torch.randn(8, 32, 64), torch.randn(10000, 50, 64)
    d = {"tensor": d, "packed": lateops.pack(d), "list": list(d)}[form]
    return warmed_peak(lambda: getattr(lateops, op)(q, d, normalize=True))


@pytest.mark.parametrize(
    "op, form", [("maxsim", "tensor"), ("maxsim", "list"), ("smooth_maxsim", "packed")]
)
def test_scoring_copies_and_pads_nothing(in_fresh_process, op, form):
    assert in_fresh_process(scoring_peak, op, form) < 3 * MB  # of 122 MB of documents


def stored_peak(form, picks, folder):
    q, d = torch.randn(1, 32, 128), torch.randn(4000, 64, 128)
    options = {"candidates": torch.arange(0, 4000, 400)[None]} if picks else {}
    if form == "mapped":
        np.save(folder / "d.npy", d.numpy())
        d = np.load(folder / "d.npy", mmap_mode="r")
    elif form == "long mask":
        options["d_mask"] = torch.ones(4000, 64, dtype=torch.int64)
    else:
        d = {
            "float16": d.half,
            "float64": d.double,
            "int8": d.char,
            "views": lambda: list(torch.cat([d, d], 2)[..., :128]),
            "mixed list": lambda: [*d[:9], *d[9:].half()],
            "reversed": lambda: d.numpy()[::-1],
            "autocast": lambda: d,
        }[form]()
    with torch.autocast("cpu", enabled=form == "autocast"):
        return warmed_peak(lambda: lateops.maxsim(q, d, **options))


@pytest.mark.parametrize("picks", [False, True], ids=["all", "candidates"])
@pytest.mark.parametrize(
    "form",
    [
        "float16",
        "float64",
        "int8",
        "autocast",
        "mapped",
        "views",
        "mixed list",
        "reversed",
        "long mask",
    ],
)
def test_stored_documents_are_not_copied(in_fresh_process, form, picks, tmp_path):
    # They are 125 MB in float32. A list that mixes dtypes is converted a piece at a time.
    most = 12 if form == "mixed list" else 4
    assert in_fresh_process(stored_peak, form, picks, tmp_path) < most * MB


def query_training_peak():
    q, d = torch.randn(1, 32, 128, requires_grad=True), np.ones((4000, 64, 128), np.float32)
    return warmed_peak(lambda: lateops.maxsim(q, d, candidates=[[5, 9]]).sum().backward())


def test_training_on_a_few_candidates_copies_only_those(in_fresh_process):
    assert in_fresh_process(query_training_peak) < MB


def xtr_peak():
    q, d = (torch.randn(*shape, 128, requires_grad=True) for shape in ((32, 32), (64, 180)))

    def step():
        loss = lateops.xtr_maxsim(q, d).sum()
        ctypes.CDLL(None).malloc_trim(0)  # glibc keeps a varying share of what that pass has freed
        torch.autograd.grad(loss, (q, d))

    return warmed_peak(step)


def test_xtr_never_holds_the_similarities(in_fresh_process):
    assert in_fresh_process(xtr_peak) < 9 * MB  # the gradients are 6 MB, the similarities 45


def training_peak():
    q, d = (torch.randn(128, length, 128, requires_grad=True) for length in (32, 1024))
    return warmed_peak(lambda: torch.autograd.grad(lateops.maxsim(q, d).sum(), (q, d))) / (
        q.nbytes + d.nbytes
    )


def test_training_peaks_near_the_gradients_size(in_fresh_process):
    assert 0.9 < in_fresh_process(training_peak) < 1.1


def search_peak(documents):
    q, d = torch.randn(64, 1, 2), torch.randn(documents, 1, 2)
    return warmed_peak(lambda: lateops.topk(q, d, 10))


def test_search_memory_does_not_grow_with_the_corpus(in_fresh_process):
    assert in_fresh_process(search_peak, 500_000) < in_fresh_process(search_peak, 50_000) + MB


def growth_over_calls(count):
    q, d = torch.randn(1, 8, 16), [torch.randn(5, 16)]
    trained = q.clone().requires_grad_()

    def run(calls):
        for n in range(calls):
            lateops.maxsim(q, d)
            if n % 20 == 0:
                lateops.kernel_pool(trained, d).sum().backward()
        return resident_bytes()

    return -run(1000) + run(count)


def test_memory_stays_flat_over_100_000_calls(in_fresh_process):
    assert in_fresh_process(growth_over_calls, 100_000) < MB


def under_a_cap(name):
    """What the case gives or raises, with 300 MB of address space to spare."""

    def ones(*shape):
        return torch.ones(1, shape[-1]).expand(shape)

    def pool(kernels):
        return lateops.kernel_pool(
            ones(1, 2), ones(1, 2), mu=[1] * kernels, sigma=[1] * kernels
        ).numel()

    def scratch():  # 200 MB of gradients fit, but not the kernel's own 400 MB of sums
        d = torch.ones(1, 4096).half().expand(25000, 4096).requires_grad_()
        lateops.smooth_maxsim(ones(1, 4096), d, candidates=[0, 0]).sum().backward()

    call = {
        "D at": lambda: lateops.maxsim(ones(1, 4096), ones(1, 4096)).item(),
        "D over": lambda: lateops.maxsim(ones(9999, 9999, 4097), ones(1, 4097)),
        "Lq at": lambda: lateops.maxsim(ones(65535, 4096), ones(1, 4096)).item(),
        "Lq over": lambda: lateops.maxsim(ones(65536, 4096), ones(1, 4096)),
        "Ld at": lambda: lateops.matches(ones(1, 4096), ones(65535, 4096))[0].item(),
        "Ld over": lambda: lateops.maxsim(ones(1, 2), torch.ones(()).expand(99999, 65536, 2)),
        "K at": lambda: pool(64),
        "K over": lambda: pool(65),
        "results": lambda: lateops.maxsim(ones(10**6, 1, 1), ones(10**6, 1, 1)),
        "scratch": scratch,
    }[name]
    lateops.maxsim(ones(64, 64, 64), ones(64, 64, 64))  # starts the threads
    try:
        with memory_cap(300 * MB):
            return call()
    except (ValueError, MemoryError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize(
    "limit, value, message",
    [
        ("D", 4096, "q may have D from 1 to 4096, got 4097"),
        ("Lq", 65535 * 4096, "q may have 0 to 65535 tokens per item, got 65536"),
        ("Ld", 4096, "d may have 0 to 65535 tokens per item, got 65536"),
        ("K", 64, "mu must have shape [K], K from 1 to 64, got [65]"),
    ],
)
def test_at_a_limit_it_works_and_past_it_it_refuses(in_fresh_process, limit, value, message):
    assert in_fresh_process(under_a_cap, f"{limit} at") == value
    assert in_fresh_process(under_a_cap, f"{limit} over") == f"ValueError: {message}"


def test_a_failed_allocation_is_an_exception(in_fresh_process):
    assert "allocate memory" in in_fresh_process(under_a_cap, "results")
    assert in_fresh_process(under_a_cap, "scratch").startswith("MemoryError")


def fenced(tensor, at_end):
    """A copy that touches a page which cannot be read, at its end or at its start."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for fence in (pages, pages[-mmap.PAGESIZE :]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.data_ptr()), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (size - tensor.nbytes) * at_end
    return pages[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("dim", [1, 7, 24, 33])
@pytest.mark.parametrize("at_end", [True, False])
def test_nothing_is_read_past_a_tensor(backend, at_end, dim):
    if not (backend.name == "cuda" and backend.simulated) and (
        backend.name != "cpu" or backend.simulated
    ):
        pytest.skip("for native code that runs in this process")
    torch.manual_seed(0)
    masks, signs = (
        [fenced(make(2, n), at_end) for n in (5, 67)]
        for make in (lambda *s: torch.rand(s) < 0.8, torch.randn)
    )
    for dtype in backend.dtypes:
        plain = [torch.randn(2, n, dim).to(dtype).requires_grad_() for n in (5, 67)]
        guarded = [fenced(t.detach(), at_end).requires_grad_() for t in plain]

        def step(q, d):
            total = backend.signed_maxsim(
                q, d, *masks, q_sign=signs[0], d_sign=signs[1], normalize=True
            )
            total = total + backend.kernel_pool(q, d).sum(-1) + backend.smooth_maxsim(q, d, *masks)
            return total, *torch.autograd.grad(total.sum(), (q, d))

        torch.testing.assert_close(step(*guarded), step(*plain), rtol=0, atol=0)
    for precision in ("int8", "binary", "4bit", "2bit") if backend.name == "cpu" else ():
        corpus = lateops.Corpus(plain[1], d_sign=signs[1], precision=precision)
        search = partial(corpus.topk, plain[0], 1, q_sign=signs[0])
        search = partial(search, shortlist=1) if precision.endswith("bit") else search
        expected = search()
        for table in corpus._store.state.segments[0].tables.tensors.values():
            table.set_(fenced(table, at_end))
        torch.testing.assert_close(search(), expected)
