"""The memory that building, merging, saving and searching a corpus take."""

import resource
import shutil

import pytest
import torch
from support.limits import limit
from support.processes import fresh_process
from timing import peak_bytes, resident_bytes

import lateops
from lateops import Corpus

MB = 1 << 20


@pytest.fixture(scope="module")
def apart():
    """With the allocator's default settings, under which a heap can fragment."""
    with fresh_process(OMP_NUM_THREADS="1") as call:
        yield lambda function, *given: call(f"test_corpus_memory:{function.__name__}", *given)


def outgrow_memory(root, room):
    """Mapped files do not count against this limit, and so their resident pages are measured."""
    torch.manual_seed(0)
    batch, found = torch.randn(100, 64, 128), []
    Corpus(batch).search(batch[0], 1)
    corpus = Corpus.open(root / "folder")

    def build():
        corpus.add(batch.roll(n, 2) for n in range(128))
        corpus.remove(0)
        corpus.compact()
        corpus.save(root / "file")
        found.extend([Corpus.open(root / "folder"), Corpus.load(root / "file")])

    with limit(resource.RLIMIT_DATA, resident_bytes("VmData") + room):
        peak = peak_bytes(build, "cpu")
        return corpus.nbytes, peak, [c.search(batch[7].roll(99, 1), 1)[0].id for c in found]


def test_a_corpus_larger_than_memory(apart, tmp_path):
    size, peak, ids = apart(outgrow_memory, tmp_path, 250 * MB)
    shutil.rmtree(tmp_path)
    assert size > 500 * MB and peak < 250 * MB and ids == [9907, 9907]


def building_peak():
    torch.manual_seed(0)
    batch, built = torch.randn(100, 128, 128), []
    Corpus(batch, precision="binary")
    batches = (batch + n % 2 for n in range(500))
    peak = peak_bytes(lambda: built.append(Corpus(batches, precision="binary")), "cpu")
    return peak, built[0].nbytes


def test_building_does_not_fragment_the_heap(apart):
    peak, size = apart(building_peak)
    assert size > 120 * MB and peak < 2 * size


def peak_with_one_long_document():
    d = [*torch.randn(20_000, 4, 16), 9 * torch.ones(40_000, 16)]
    found = []

    def build_and_search():
        for form in (d, lateops.pack(d)):
            corpus = Corpus(form)
            corpus.remove(0)
            corpus.compact()
            found.append(corpus.search(torch.ones(2, 16), 1))

    with limit(resource.RLIMIT_DATA, resident_bytes("VmData") + 1000 * MB):
        return peak_bytes(build_and_search, "cpu"), found


def test_one_long_document_pads_no_other(apart):
    peak, found = apart(peak_with_one_long_document)
    assert peak < 100 * MB and found == [[(20_000, 2 * 9 * 16)]] * 2


def searching_peaks():
    q, corpus = torch.randn(32, 128), Corpus(torch.randn(4000, 50, 128).half())
    searches = [
        lambda: corpus.search(q, 10, exclude=range(10)),
        lambda: corpus.search(q, 900),
        lambda: corpus.topk(q, 10, candidates=range(10, 4000)),
    ]
    return [search() and peak_bytes(search, "cpu") for search in searches]


def test_no_search_casts_the_rows(apart):
    """In float32 they would take 98 MB."""
    assert max(apart(searching_peaks)) < 5 * MB
