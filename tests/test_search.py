"""`topk` and `Corpus` return what sorting the full scores returns."""

import pytest
import torch
from support.oracle import assert_within
from torch.nn.functional import normalize

import lateops
from lateops._core.codecs import INT8, LOW_FIRST_BITS, CodecTables
from lateops.search import sides
from lateops.search.coding import codes
from lateops.search.query import ranking, scoring, steps
from lateops.search.query.queries import read_queries


@pytest.fixture
def searcher(backend, monkeypatch):
    if backend.name == "cuda":
        pytest.skip("it has no int8 kernels")
    monkeypatch.setattr(ranking, "FEWEST_TO_PRUNE", 0)
    return backend


@pytest.fixture
def scored(monkeypatch):
    """The problems that searches have scored from the stored rows."""
    problems, run = [], scoring.run
    monkeypatch.setattr(scoring, "run", lambda p, name: problems.append(p) or run(p, name))
    return problems


def make(kind, backend, dim=32, dtype=torch.float32):
    """Queries, documents and the documents' mask. A few documents resemble each query."""
    torch.manual_seed(0)
    count = 24 if backend.simulated else 400
    q, d = normalize(torch.randn(2, 6, dim), dim=-1), normalize(torch.randn(count, 9, dim), dim=-1)
    d[3:9, :6] += q.repeat(3, 1, 1)
    mask = torch.rand(count, 9) < 0.8
    if kind == "near-duplicates":
        d, mask = d[:1] + 1e-4 * d, mask[:1].expand(count, -1)
    elif kind == "ties":
        d, mask = d[:3].repeat(count // 3, 1, 1), mask[:3].repeat(count // 3, 1)
    elif kind == "outliers":
        d[..., 0] += 300 * (torch.rand(count, 9) < 0.1)
    elif kind == "unnormalised":
        q, d = q * torch.randn(2, 6, 1).mul(3).exp(), d * torch.randn(count, 9, 1).mul(3).exp()
    elif kind == "zeros and empties":
        d[::2], mask[::3] = 0, False
    elif kind in ("tiny", "huge"):
        d = d * {"tiny": 1e-30, "huge": 1e25}[kind]
    return backend.tokens(q, dtype), backend.tokens(d, dtype), backend.tensor(mask)


def signs_for(q, d):
    return {
        "q_sign": torch.randn(q.shape[:2]).to(q.device),
        "d_sign": torch.randn(d.shape[:2]).to(d.device),
    }


def assert_sorts(found, scores, k, ids=None):
    ids, order = (
        torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        if ids is None
        else ids
    ).sort()
    values, columns = scores.gather(1, order).sort(descending=True, stable=True)
    torch.testing.assert_close(found.values, values[:, :k], equal_nan=True)
    assert torch.equal(found.ids, ids.gather(1, columns)[:, :k])


KINDS = [
    "ordinary",
    "near-duplicates",
    "ties",
    "outliers",
    "unnormalised",
    "zeros and empties",
    "tiny",
    "huge",
]


@pytest.mark.parametrize("signed", [False, True], ids=["plain", "signed"])
@pytest.mark.parametrize("kind", KINDS)
def test_exact_search_equals_sorting(searcher, kind, signed):
    q, d, mask = make(kind, searcher)
    signs = signs_for(q, d) if signed else {}
    scores = (searcher.signed_maxsim if signed else searcher.maxsim)(q, d, None, mask, **signs)
    index = lateops.Corpus(d, mask, d_sign=signs.get("d_sign"))
    assert_sorts(index.topk(q, 3, q_sign=signs.get("q_sign"), backend=searcher.name), scores, 3)


@pytest.mark.parametrize("signed", [False, True], ids=["plain", "signed"])
@pytest.mark.parametrize("kind", KINDS)
def test_ceilings_are_never_below_the_scores(searcher, kind, signed):
    if searcher.name == "reference":
        pytest.skip("it does not prune")
    q, d, mask = make(kind, searcher, dim=5)  # few dimensions make many near winners
    d, mask = d[:120].reshape(-1, 27, 5).repeat(1, 3, 1), mask[:120].reshape(-1, 27).repeat(1, 3)
    d = d * (1 + 0.01 * torch.randn(d.shape).to(d))
    signs = signs_for(q, d) if signed else {}
    exact = (lateops.signed_maxsim if signed else lateops.maxsim)(
        q.double(), d.double(), None, mask, **signs
    )
    index = lateops.Corpus(d, mask, d_sign=signs.get("d_sign"))
    tables = index._store.state.parts[0].tables
    queries = read_queries(q, None, signs.get("q_sign"), None, "sum", tables.encoding, q.device)[0]
    scorer = scoring.Scorer(queries, tables.encoding, searcher.name)
    assert (scorer.ceilings(tables, range(len(tables))) >= exact).all()


@pytest.mark.parametrize("signed", [False, True], ids=["plain", "signed"])
@pytest.mark.parametrize("cosines", [False, True], ids=["products", "cosines"])
def test_weights_means_and_cosines_stay_exact(searcher, signed, cosines):
    q, d, mask = make("unnormalised", searcher)
    signs, weight = signs_for(q, d) if signed else {}, searcher.tensor(torch.randn(2, 6))
    options = {"normalize": cosines, "reduce": "mean"}
    if signed:
        product = {"q_sign": signs["q_sign"] * weight, "d_sign": signs["d_sign"]}
        scores = searcher.signed_maxsim(q, d, None, mask, **product, **options)
    else:
        scores = searcher.maxsim(q, d, None, mask, q_weight=weight, **options)
    assert_sorts(searcher.topk(q, d, 3, None, mask, q_weight=weight, **signs, **options), scores, 3)
    index = lateops.Corpus(d, mask, d_sign=signs.get("d_sign"), normalize=cosines)
    options = {"q_sign": signs.get("q_sign"), "q_weight": weight, "reduce": "mean"}
    assert_sorts(index.topk(q, 3, **options, backend=searcher.name), scores, 3)


@pytest.mark.parametrize("queries", [1, 3])
def test_duplicates_tie_whether_they_are_rescored_or_scored_in_full(searcher, queries, monkeypatch):
    if searcher.name != "cpu" or searcher.simulated:
        pytest.skip("for the CPU's query lanes")
    q, d, mask = make("ordinary", searcher)
    monkeypatch.setattr(sides, "CHUNK_SCORES", queries * 396)  # the last chunk is too small to scan
    ids = torch.tensor([0, 3, 100, 200, 300, 396, 397, 398, 399])
    d[ids], mask[ids] = d[3].clone(), mask[3].clone()
    found = lateops.Corpus(d, mask).topk(q[:1].repeat(queries, 1, 1), 12)
    copies = torch.isin(found.ids, ids)
    assert copies.sum() == 9 * queries and len(found.values[copies].unique()) == 1


@pytest.mark.parametrize("filtered", ["none", "exclude", "include", "remove"])
def test_the_bound_prunes_under_any_filter(searcher, scored, monkeypatch, filtered):
    if searcher.name == "reference":
        pytest.skip("it does not prune")
    q, d, mask = make("ordinary", searcher)
    monkeypatch.setattr(steps, "PRUNE", {})  # a backend's own may score a fixed number of survivors
    index, barred = lateops.Corpus(d, mask), [] if filtered == "none" else [0, 3, 4, 11]
    filters = {"exclude": barred} if filtered == "exclude" else {}
    if filtered == "include":
        filters = {"include": set(range(len(d))) - set(barred)}
    if filtered == "remove":
        index.remove(barred)
    hits = index.search(q, 2, **filters, backend=searcher.name)
    assert sum(problem.pairing.slots for problem in scored) <= 8
    scores = searcher.maxsim(q, d, None, mask)
    scores[:, barred] = -torch.inf
    assert [[hit.id for hit in row] for row in hits] == scores.topk(2).indices.tolist()


def test_rescoring_reads_narrow_rows_where_they_lie(scored):
    torch.manual_seed(0)
    index = lateops.Corpus(torch.randn(3000, 8, 16).half())
    index.topk(torch.randn(4, 16), 100)
    stored = index._store.state.parts[0].tables.values
    assert scored and all(problem.d.values is stored for problem in scored)


@pytest.mark.parametrize("precision", ["exact", "4bit"])
def test_nothing_is_padded_to_one_long_document(scored, precision):
    torch.manual_seed(0)
    d = [*torch.randn(2000, 2, 8), torch.randn(40_000, 8), *torch.randn(2000, 2, 8)]
    q = torch.randn(3, 8)
    index = lateops.Corpus(d, precision=precision, centroids=16)
    found = index.topk(q, 5, shortlist=len(d), backend="reference")
    assert found.ids[0] == 2000
    assert sum(p.pairing.slots * p.d.rows.length for p in scored) < 4 * scoring.REFERENCE_TOKENS


@pytest.mark.parametrize("dim", [3, 32, 100, 1100])
@pytest.mark.parametrize("precision", ["int8", "binary"])
def test_codes_score_as_their_decoded_rows(searcher, precision, dim):
    q, d, mask = make("ordinary", searcher, dim)
    d, mask = d[:5].repeat(1, 1 if dim > 100 else 8, 1), mask[:5].repeat(1, 1 if dim > 100 else 8)
    encode = codes.to_int8 if precision == "int8" else codes.to_sign_bits
    codec, (stored, scales) = (
        INT8 if precision == "int8" else LOW_FIRST_BITS,
        encode(d.flatten(0, 1)),
    )
    near_d = codec.decode(stored, CodecTables(scales), dim, torch.float32).view(d.shape).double()
    stored, scales = codes.to_int8(q)
    near_q = (stored * scales[..., None]).double()
    if precision == "binary":
        assert torch.equal(near_d > 0, d > 0)
    found = lateops.Corpus(d, mask, precision=precision).topk(q, 5, backend=searcher.name)
    expected = lateops.maxsim(near_q, near_d, None, mask).gather(1, found.ids).cpu()
    assert_within("scores", found.values, expected, torch.tensor(2e-5 * 6 * 2.0))


@pytest.mark.parametrize("precision, share", [("int8", 4), ("binary", 32)])
def test_approximate_corpora_keep_only_codes(precision, share):
    d = torch.randn(50, 20, 128)
    assert lateops.Corpus(d, precision=precision).nbytes == d.nbytes // share + 4 * 1000 + 8 * 51


@pytest.mark.parametrize("form", ["padded", "packed", "list"])
@pytest.mark.parametrize("k", [0, 1, 4, 1000])
def test_chunks_do_not_change_the_result(backend, monkeypatch, form, k):
    if backend.simulated and (form, k) != ("packed", 4):
        pytest.skip("one case is enough where it is slow")
    monkeypatch.setattr(sides, "CHUNK_SCORES", 20 if backend.simulated else 140)
    q, d, mask = make("ties", backend, dtype=backend.dtype)
    scores, documents = backend.maxsim(q, d, None, mask), (d, mask)
    if form != "padded":
        items = [rows[real] for rows, real in zip(d, mask, strict=True)]
        documents = (items if form == "list" else lateops.pack(items), None)
    assert_sorts(backend.topk(q, documents[0], k, None, documents[1]), scores, k)
    if backend.name != "cuda":
        assert_sorts(lateops.Corpus(*documents).topk(q, k, backend=backend.name), scores, k)


def test_candidates_count_every_slot(searcher):
    q, d, mask = make("ordinary", searcher)
    ids = searcher.tensor([[5, -1, 3, 5, 0], [-1, -1, 7, 4, 4]])
    scores = searcher.maxsim(q, d, None, mask, candidates=ids)
    for k in (3, 9):
        assert_sorts(searcher.topk(q, d, k, None, mask, candidates=ids), scores, k, ids)
        assert_sorts(
            lateops.Corpus(d, mask).topk(q, k, candidates=ids, backend=searcher.name),
            scores,
            k,
            ids,
        )
    rough = lateops.Corpus(d, mask, precision="int8").topk(
        q, 9, candidates=ids, backend=searcher.name
    )
    torch.testing.assert_close(rough.values, scores.sort(descending=True).values, rtol=0, atol=0.1)


def test_queries_of_any_form_and_dtype(searcher):
    q, d, mask = make("ordinary", searcher, dtype=torch.bfloat16)
    index, q, q_mask = (
        lateops.Corpus(d, mask),
        q.float(),
        searcher.tensor([[1, 0, 1, 1, 0, 1], [1] * 6]).bool(),
    )
    q[0, 1] = torch.nan
    scores, search = (
        searcher.maxsim(q, d, q_mask, mask),
        lambda *a: index.topk(*a, backend=searcher.name),
    )
    assert_sorts(search(q, 3, q_mask), scores, 3)
    assert_sorts(search([q[0][q_mask[0]], q[1]], 3), scores, 3)
    assert search(q[1], 3).ids.tolist() == search(q, 3, q_mask).ids[1].tolist()
    assert search(q[:0], 3).ids.shape == (0, 3)
    assert_sorts(search(q, 3), searcher.maxsim(q, d, None, mask), 3)  # the NaN is real now


def test_nan_comes_first():
    d = torch.arange(40.0).view(40, 1, 1)
    d[[7, 30]] = torch.nan
    assert lateops.topk(torch.ones(1, 1), d, 3).ids.tolist() == [7, 30, 39]


def test_building_from_batches_and_from_nothing():
    torch.manual_seed(0)
    q, d, mask = torch.randn(2, 4, 8), torch.randn(30, 5, 8), torch.rand(30, 5) < 0.7
    batches = iter([{"d": d[:10], "d_mask": mask[:10]}, [], lateops.pack(d[10:], mask[10:])])
    assert_sorts(lateops.Corpus(batches).topk(q, 5), lateops.maxsim(q, d, None, mask), 5)
    assert len(lateops.Corpus(list(d.split(7)))) == 30
    for precision in ("exact", "int8", "binary"):
        assert lateops.Corpus(d[:0], precision=precision).topk(q, 5).ids.shape == (2, 0)


def test_a_corpus_owns_its_copy():
    d = torch.ones(3, 2, 4)
    index = lateops.Corpus(d)
    d.zero_()
    assert index.topk(torch.ones(1, 4), 1).values == 4


D = torch.ones(3, 2, 4)


@pytest.mark.parametrize(
    "message, call",
    [
        (
            "document 4 has NaN or Inf",
            lambda: lateops.Corpus([D, D / torch.tensor([1, 0, 1])[:, None, None]]),
        ),
        ("document 0 has NaN or Inf", lambda: lateops.Corpus(D, d_sign=D[..., 0] * torch.nan)),
        ("precision must be", lambda: lateops.Corpus(D, precision="fp8")),
        ("batches must agree", lambda: lateops.Corpus([D, D[..., :2]])),
        ("has no documents", lambda: lateops.Corpus([])),
        ("offsets of d", lambda: lateops.Corpus(lateops.Packed(D[0], [0, 5]))),
        ("offsets of d", lambda: lateops.topk(D, lateops.Packed(D[0], [0, 5]), 1)),
        ("q has D = 2", lambda: lateops.Corpus(D).topk(D[..., :2], 1)),
        ("k must be at least 0", lambda: lateops.Corpus(D).topk(D, -1)),
        ("k must be an int", lambda: lateops.topk(D, D, 1.5)),
        ("needs centroids", lambda: lateops.Corpus(D, precision="4bit", centroids=False)),
        ("centroids must be from 1", lambda: lateops.Corpus(D, centroids=70_000)),
        ("centroids must be a bool or an int", lambda: lateops.Corpus(D, centroids=1.5)),
        (
            "shortlist needs a corpus with centroids",
            lambda: lateops.Corpus(D).topk(D, 1, shortlist=2),
        ),
        (
            "shortlist must be at least 1",
            lambda: lateops.Corpus(D, centroids=1).topk(D, 1, shortlist=0),
        ),
        ("q_sign is missing", lambda: lateops.Corpus(D, d_sign=D[..., 0]).topk(D, 1)),
        ("or -1, got 3", lambda: lateops.Corpus(D).topk(D[0], 1, candidates=[3])),
    ],
)
def test_bad_input(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
