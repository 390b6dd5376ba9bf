"""A corpus as a collection: ids, updates, filters, reading back and explaining."""

import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lateops
from lateops import Corpus, Hit
from lateops.search.coding.tables import PRECISIONS
from lateops.search.store import memory, updates
from lateops.search.store.folder import Folder

ONE = torch.ones(1, 1)
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def scoring(*scores):
    """Documents of one token, which get those scores from the query ONE."""
    return torch.tensor(scores, dtype=torch.float32).view(-1, 1, 1)


def ids_of(hits):
    return [hit.id for hit in hits]


@pytest.fixture(params=["memory", "folder"])
def make(request, tmp_path_factory):
    def make(d, d_mask=None, *, d_sign=None, ids=None, **options):
        if request.param == "memory":
            return Corpus(d, d_mask, d_sign=d_sign, ids=ids, **options)
        corpus = Corpus.open(tmp_path_factory.mktemp("corpus"), **options)
        corpus.add(d, d_mask, d_sign=d_sign, ids=ids)
        return corpus

    return make


def test_default_ids_never_change_and_are_never_given_twice(make):
    corpus = make(scoring(0, 1, 2))
    corpus.remove([2, 0])
    corpus.compact()
    assert corpus.add(scoring(3)) == [3]
    corpus.remove(corpus.ids)
    assert (len(corpus), corpus.search(ONE, 5), corpus.add(scoring(4))) == (0, [], [4])
    assert corpus._default_id_span == 5
    assert corpus.add(scoring(5, 6), ids=[90, -7]) == [90, -7] and corpus._default_id_span is None
    corpus.remove(90)
    assert corpus.add(scoring(7)) == [91] and list(corpus) == [4, -7, 91]


@pytest.mark.parametrize(
    "ids", [[2**63 - 1, -(2**63), 0], ["", "a\0", "\ud83d\ude00 é"]], ids=["integers", "strings"]
)
def test_any_id_comes_back_as_it_was_given(make, ids):
    built = make(scoring(3, 2, 1), ids=np.array(ids, dtype=object))
    for corpus in (built, pickle.loads(pickle.dumps(built))):
        assert (
            corpus.ids == ids == ids_of(corpus.search(ONE, 3)) == corpus.topk(ONE, 3).ids.tolist()
        )
        assert [corpus[id].item() for id in ids] == [3, 2, 1]
        assert not any(other in corpus for other in (1, "a", None, 0.0, False, 2**70, [ids[0]]))


def failing_midway():
    yield scoring(1, 2)
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "error, message, call",
    [
        (ValueError, "already has a document 1", lambda c: c.add(scoring(1, 1), ids=[5, 1])),
        (ValueError, "distinct, got 5", lambda c: c.add(scoring(1, 1), ids=[5, 5])),
        (ValueError, "distinct, got 5", lambda c: c.add([{"d": ONE, "ids": 5}] * 2)),
        (ValueError, "more documents", lambda c: c.add(scoring(1, 1), ids=[5])),
        (ValueError, "there are 2 ids", lambda c: c.add(scoring(1), ids=[5, 6])),
        (ValueError, "not both", lambda c: c.add([{"d": ONE, "ids": 5}], ids=[5])),
        (ValueError, "-1 cannot be an id", lambda c: c.add(scoring(1), ids=[-1])),
        (TypeError, "ids are integers", lambda c: c.add(scoring(1), ids=["a"])),
        (TypeError, "all strings, or all", lambda c: c.add(scoring(1, 1), ids=["a", 7])),
        (TypeError, "fit in int64", lambda c: c.add(scoring(1), ids=np.uint64([2**63]))),
        (TypeError, "a set has none", lambda c: c.add(scoring(1, 1), ids={5, 6})),
        (TypeError, "got float", lambda c: c.add(scoring(1), ids=[5.0])),
        (ValueError, "has D = 1.*D = 2", lambda c: c.add(torch.ones(1, 1, 2))),
        (ValueError, "no signs", lambda c: c.add(scoring(1), d_sign=[[1]])),
        (ValueError, "document 1 has NaN", lambda c: c.add(scoring(1, torch.nan))),
        (KeyboardInterrupt, None, lambda c: c.add(failing_midway())),
        (RuntimeError, "that it is adding", lambda c: c.add(c.remove(0) for _ in "x")),
        (KeyError, "no document 9", lambda c: c.remove([0, 9])),
        (KeyError, "no document '0'", lambda c: c.remove("0")),
        (TypeError, "mask's dtype", lambda c: c.remove(torch.tensor([True, False]))),
        (KeyError, "no document -1", lambda c: c[-1]),
        (TypeError, "got slice", lambda c: c[:2]),
        (KeyError, "no document 3", lambda c: c.explain(ONE, 3)),
        (TypeError, "got bool", lambda c: c.search(ONE, 1, include=[True, False, True])),
        (TypeError, "float32", lambda c: c.search(ONE, 1, exclude=torch.tensor([1.0]))),
        (ValueError, "each of the 1 queries", lambda c: c.search(ONE, 1, include=[[0], [1]])),
        (ValueError, "ids of the corpus or -1, got 3", lambda c: c.topk(ONE, 1, candidates=[3])),
    ],
)
def test_a_call_that_raises_changes_nothing(make, error, message, call):
    corpus = make(scoring(0, 1, 2))
    with pytest.raises(error, match=message):
        call(corpus)
    corpus.refresh()
    assert corpus.search(ONE, 9) == [(2, 2), (1, 1), (0, 0)] and corpus.add(scoring(3)) == [3]


def test_strings_need_ids(make):
    with pytest.raises(ValueError, match="need ids"):
        make(scoring(1), ids="a").add(scoring(2))


@pytest.mark.parametrize("name", [int, "doc{}".format], ids=["integers", "strings"])
def test_filters_in_every_form(name):
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    corpus = Corpus(scoring(*range(4000)), ids=map(name, range(4000)))
    corpus.add(scoring(4000, 4001), ids=[name(4000), name(4001)])
    corpus.remove([name(7)])
    listed = [name(n) for n in (3, 4001, 7, 3, -1, 9999, 3999)]
    forms = [list, tuple, set, iter, dict.fromkeys, np.array, pandas.Series, pyarrow.array]
    forms += [lambda ids: [*ids, None, -1, 2**70], lambda ids: list(np.array(ids))]
    forms += [torch.tensor, np.int32, lambda ids: list(torch.tensor(ids))] * (name is int)
    for form in forms:
        hits = corpus.search(ONE, 9, include=form(listed))
        assert hits == [Hit(name(n), n) for n in (4001, 3999, 3)]
        assert ids_of(corpus.search(ONE, 2, exclude=form(listed))) == [name(4000), name(3998)]
    assert corpus.search(ONE, 9, include=[]) == corpus.search(ONE, 9, include=[-1, -1]) == []
    each = corpus.search([ONE] * 3, 2, include=[listed, set(), [name(1)]], exclude=name(4001))
    assert list(map(ids_of, each)) == [[name(3999), name(3)], [], [name(1)]]


def test_an_allow_list_padded_with_minus_one_gives_no_filler():
    padded = torch.tensor([[1, -1, -1], [2, 0, -1]])
    hits = Corpus(scoring(5, 6, 7)).search(torch.ones(2, 1, 1), 3, include=padded)
    assert hits == [[(1, 6)], [(2, 7), (0, 5)]]


def test_ids_of_the_other_kind_are_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="ids are integers"):
        assert Corpus(scoring(5)).search(ONE, 1, exclude=["0"]) == [(0, 5)]


def test_topk_speaks_ids_and_ranks_empty_documents(make):
    corpus = make([ONE, [], 2 * ONE, ONE], ids=["z", "empty", "top", "a"])
    assert ids_of(corpus.search(ONE, 9)) == ["top", "z", "a"]
    assert corpus.topk(ONE[None], 9).ids.tolist() == [["top", "z", "a", "empty"]]
    values, ids = corpus.topk(ONE, 9, candidates=["a", None, "top", "a"])
    assert (values.tolist(), ids.tolist()) == ([2, 1, 1, -1e9], ["top", "a", "a", None])
    numbered = make(scoring(1, 2), ids=[70, 30])
    assert numbered.topk(ONE, 9, candidates=[70, -1, 30]).ids.tolist() == [30, 70, -1]
    numbered.remove([70, 30])
    assert numbered.topk(ONE, 9, candidates=[-1]).ids.tolist() == [-1]
    assert numbered.topk(ONE[None], 9).ids.shape == (1, 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("signed", [False, True], ids=["plain", "signed cosines"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_precision_updates_filters_and_explains(precision, signed, device, tmp_path):
    torch.manual_seed(0)
    q, d, signs = torch.randn(2, 5, 24), torch.randn(420, 7, 24), torch.randn(420, 7)
    q, q_mask = q.to(device), torch.tensor([[1, 0, 1, 1, 1], [1] * 5], device=device)
    mask = torch.rand(420, 7) < 0.8
    options = {"q_weight": torch.rand(2, 5).to(device), "reduce": "mean"}
    options |= {"q_sign": torch.randn(2, 5).to(device)} if signed else {}
    writer = Corpus.open(tmp_path / "folder", precision=precision, normalize=signed, device=device)
    for part in (slice(400), slice(400, 410), slice(410, None)):
        ids = [f"d{n}" for n in range(420)[part]]
        writer.add(d[part], mask[part], d_sign=signs[part] if signed else None, ids=ids)
    writer.remove([f"d{n}" for n in range(0, 420, 7)])
    allowed = [f"d{n}" for n in range(390, 420)]
    found = writer.search(q, 420, q_mask, include=allowed, **options)
    assert set(ids_of(found[0])) == set(allowed) & set(writer.ids)

    for id, score in found[0]:
        terms, tokens = writer.explain(q, id, q_mask, **options)
        assert terms[0].sum().item() == pytest.approx(score, abs=1e-4)
        assert (terms[0, 1], tokens[0, 1]) == (0, -1)
        given, stored = d[int(id[1:])][mask[int(id[1:])]], writer[id].cpu()
        assert torch.cosine_similarity(stored, given).min() > 0.6
        if precision == "exact":
            assert torch.equal(stored, given)
            best, rows = lateops.matches(q[0].cpu(), given, q_mask[0].cpu(), normalize=signed)
            best = best * options["q_weight"][0].cpu() / 4
            if signed:
                best *= options["q_sign"][0].cpu() * signs[int(id[1:])][mask[int(id[1:])]][rows]
            torch.testing.assert_close((terms[0].cpu(), tokens[0].cpu()), (best, rows))

    writer.save(tmp_path / "file")
    others = [Corpus.open(tmp_path / "folder"), Corpus.load(tmp_path / "file", device)]
    others.append(pickle.loads(pickle.dumps(writer)))
    writer.compact()
    for corpus in (*others, writer):
        again = corpus.search(q, 420, q_mask, include=allowed, **options)
        assert dict(again[0]) == pytest.approx(dict(found[0]), abs=1e-4)


def test_documents_in_every_form(make):
    pyarrow = pytest.importorskip("pyarrow")
    torch.manual_seed(0)
    d = [torch.randn(n, 8).sign() for n in (3, 0, 5, 1)]
    bits = [np.packbits(item.numpy() > 0, axis=-1) for item in d]
    rows = pyarrow.list_(pyarrow.list_(pyarrow.float32(), 8))
    reused = torch.empty(5, 8)
    forms = [
        lateops.pack(d),
        [lateops.pack(d[:2]), lateops.pack(d[2:])],
        lateops.Bits(bits),
        map(lateops.Bits, bits),
        [item.to(torch.int8) for item in d],
        [item.tolist() for item in d],
        pyarrow.array([item.tolist() for item in d], rows),
        torch.nested.nested_tensor(d, layout=torch.jagged),
        (reused[: len(item)].copy_(item) for item in d),
    ]
    for form in forms:
        corpus = make(form)
        assert [corpus[id].tolist() for id in corpus] == [item.tolist() for item in d]


@pytest.mark.parametrize("nothing", [[], None, np.array([])], ids=["list", "None", "array"])
def test_an_empty_document_from_a_generator_keeps_its_id(make, nothing):
    corpus = make(iter([nothing, ONE.half(), nothing, 2 * ONE.half(), nothing]))
    assert corpus.search(ONE, 9) == [(3, 2), (1, 1)] and len(corpus) == 5
    assert corpus.add(iter([[[], []], [], scoring(3).half()])) == [5, 6, 7]
    assert corpus.add([[]]) == [8] and corpus.add([]) == []
    assert corpus[8].shape == (0, 1) and corpus[7].dtype == torch.float16
    for unclear in ([nothing], [ONE, nothing, scoring(1)]):
        with pytest.raises(ValueError, match="an empty document or a batch of none"):
            corpus.add(iter(unclear))


def test_the_first_documents_settle_signs(make):
    corpus = make(torch.empty(0, 4, 1))
    assert corpus.search(ONE, 1, q_sign=[1]) == [] and corpus.dim == 1
    corpus.add(iter([[], {"d": ONE, "d_sign": [-2]}]), ids=["empty", "a"])
    assert corpus.search(ONE, 2, q_sign=[3]) == [("a", -6)]


def test_spilled_batches_keep_their_order_and_ids(make, monkeypatch):
    monkeypatch.setattr("lateops.search.coding.encoding.PIECE_ELEMENTS", 4)
    monkeypatch.setattr(updates, "MOST_PIECES", 2)
    monkeypatch.setattr(updates, "MOST_SPILLS", 3)
    batches = [range(n, n + 7) for n in range(0, 140, 7)]
    corpus = make({"d": scoring(*batch), "ids": map(str, batch)} for batch in batches)
    assert corpus.search(ONE, 999) == [(str(n), n) for n in reversed(range(140))]
    assert len(corpus._store.state.segments) == 1


def test_what_a_corpus_hands_out_or_is_given_is_a_copy(make):
    ids = np.array([4, 9])
    corpus = make(scoring(1, 2), ids=ids)
    ids[:] = 0
    corpus[4].zero_()
    assert corpus.search(ONE, 2) == [(9, 2), (4, 1)]


def test_to_gives_another_corpus_or_another_handle(tmp_path):
    corpus, durable = Corpus(scoring(1)), Corpus.open(tmp_path)
    for original in (corpus, durable):
        original.to("cpu").add(scoring(2))
    assert (len(corpus), len(durable), len(Corpus.open(tmp_path))) == (1, 0, 1)


def test_threads_search_while_others_write(make):
    """Documents come and go in pairs, so a search that sees half of a write finds an odd one."""
    corpus, done = make(scoring(0, 0), ids=["0a", "0b"]), threading.Event()

    def write(numbers):
        for n in numbers:
            corpus.add(scoring(n, n), ids=[f"{n}a", f"{n}b"])
            if n % 3 == 0:
                corpus.remove([f"{n}a", f"{n}b"])

    def search():
        sizes = set()
        while not done.wait(0.001):
            hits = corpus.search(ONE, 999, exclude=["1a", "1b"])
            assert hits == [(f"{s:.0f}{x}", s) for _, s in hits[::2] for x in "ab" if s != 1]
            sizes.add(len(hits))
        return sizes

    with ThreadPoolExecutor(4) as pool:
        searches = [pool.submit(search) for _ in range(2)]
        try:
            list(pool.map(write, [range(1, 60), range(60, 120)]))
        finally:
            done.set()
        assert len(set().union(*(found.result() for found in searches))) > 1
    assert len(corpus) == 2 * 81


@pytest.mark.parametrize("store", [memory.Store, Folder])
def test_updates_copy_little_however_large_the_corpus(store, tmp_path, monkeypatch):
    corpus = Corpus.open(tmp_path) if store is Folder else Corpus(scoring()[:0])
    corpus.add(torch.ones(300_000, 1, 1))
    copied, keep = [], store.keep
    monkeypatch.setattr(store, "keep", lambda s, m, t: copied.append(len(m.ids)) or keep(s, m, t))
    for n in range(30):
        corpus.add(torch.ones(100, 1, 1))
        corpus.remove(range(n * 10, n * 10 + 10))
    assert len(corpus) == 302_700 and sum(copied) < 8 * 3000


def test_removed_documents_are_freed_without_compact(make):
    corpus = make(torch.ones(100, 4, 8))
    before = corpus.nbytes
    for id in range(90):
        corpus.remove(id)
    assert corpus.nbytes < before / 6 and corpus.ids == list(range(90, 100))


@pytest.mark.parametrize("progress", [None, False, True])
def test_the_bar_shows_only_when_asked_for_or_on_a_terminal(progress, capsys):
    Corpus(scoring(1, 2), progress=progress)
    assert ("2 documents" in capsys.readouterr().err) == bool(progress)


def test_building_leaves_the_process_as_it_was():
    code = """
import multiprocessing, sys, threading, torch, lateops
assert "filelock" not in sys.modules
lateops.Corpus(torch.ones(1, 1, 1), progress=True)
assert threading.active_count() == 1
multiprocessing.set_start_method("spawn")
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
