"""Search through centroids and residuals finds nearly all that exact search does."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import lateops
from lateops.search.coding import encoding, merging
from lateops.search.coding.tables import Part, checked
from lateops.search.query import scoring, shortlists

DIM, K = 64, 10


class Language:
    """Tokens lie near the vectors of words, of which a few are common and most are rare."""

    def __init__(self, seed, words=1500):
        self.random = torch.Generator().manual_seed(seed)
        self.words = normalize(torch.randn(words, DIM, generator=self.random))
        self.odds = 1 / torch.arange(20, words + 20.0)

    def texts(self, count, length=16):
        chosen = torch.multinomial(self.odds, count * length, True, generator=self.random)
        noise = normalize(torch.randn(len(chosen), DIM, generator=self.random))
        return normalize(self.words[chosen] + 0.4 * noise).view(count, length, DIM)


@pytest.fixture(scope="module")
def collection():
    language = Language(0)
    return language.texts(40, 6), language.texts(3000)


def recall(found, best):
    return (found.ids[:, :, None] == best.ids[:, None]).any(1).float().mean()


def tables_of(corpus):
    return [part.tables for part in corpus._store.state.parts]


@pytest.mark.parametrize("dim", [1, 7, 50, 128])
@pytest.mark.parametrize("precision, error", [("4bit", 0.11), ("2bit", 0.37)])
def test_residuals_have_the_error_of_their_levels(precision, error, dim):
    """For a Gaussian, Lloyd-Max levels leave 0.097 and 0.343 of its length."""
    torch.manual_seed(0)
    d = torch.randn(40, 10, dim) * torch.randn(40, 10, 1).mul(8).exp()
    corpus = lateops.Corpus(d, precision=precision, centroids=2)
    decoded = torch.stack([corpus[n] for n in range(len(d))])
    assert ((decoded - d).norm(dim=-1) / d.norm(dim=-1)).mean() < error


@pytest.mark.parametrize("signed", [False, True], ids=["plain", "signed"])
@pytest.mark.parametrize("precision", ["4bit", "2bit"])
def test_a_shortlist_is_scored_from_the_decoded_tokens(backend, precision, signed):
    if backend.name == "cuda":
        pytest.skip("it has no kernels for codes")
    language = Language(1, words=30)
    q, d = (backend.tensor(language.texts(count, 5)[..., :50]) for count in (2, 24))
    q_sign, d_sign = (t[..., 0].sign() if signed else None for t in (q, d))
    corpus = lateops.Corpus(d, d_sign=d_sign, precision=precision)
    found = corpus.topk(q, 3, q_sign=q_sign, shortlist=8, backend=backend.name)
    decoded = [corpus[n].bfloat16().double() for n in range(len(d))]
    signs = {"q_sign": q_sign, "d_sign": d_sign.flatten()} if signed else {}
    score = lateops.signed_maxsim if signed else lateops.maxsim
    expected = score(q.bfloat16().double(), decoded, **signs).gather(1, found.ids)
    # Triton's interpreter rounds to bfloat16 in a way of its own.
    torch.testing.assert_close(found.values.double(), expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("precision, least", [("4bit", 0.93), ("2bit", 0.82), ("int8", 0.97)])
def test_default_search_keeps_its_recall_and_scores_few(collection, monkeypatch, precision, least):
    q, d = collection
    corpus, pairs, run = lateops.Corpus(d, precision=precision, centroids=True), [], scoring.run
    monkeypatch.setattr(
        scoring,
        "run",
        lambda p, name: pairs.append(p.q.rows.count * p.pairing.slots) or run(p, name),
    )
    assert recall(corpus.topk(q, K), lateops.topk(q, d, K)) >= least
    assert sum(pairs) < 0.1 * len(q) * len(d)


@pytest.mark.parametrize("case", ["uneven lengths", "cosines", "weights", "signs", "no clusters"])
def test_recall_holds_for_any_tokens(collection, case):
    """Against a full scan of the same codes, which leaves only the shortlist's loss."""
    torch.manual_seed(0)
    (q, d), built, asked = collection, {}, {}
    if case in ("uneven lengths", "cosines"):
        q, d = (t * torch.randn(*t.shape[:2], 1).mul(0.5).exp() for t in (q, d))
        built = {"normalize": case == "cosines"}
    elif case == "weights":
        asked = {"q_weight": torch.randn(q.shape[:2]), "q_mask": torch.rand(q.shape[:2]) < 0.9}
    elif case == "signs":
        built, asked = {"d_sign": d[..., 0].mul(30).tanh()}, {"q_sign": torch.randn(q.shape[:2])}
    else:
        q, d = torch.randn_like(q), torch.randn_like(d)
    corpus = lateops.Corpus(d, precision="int8", centroids=True, **built)
    everything = corpus.topk(q, K, shortlist=len(d), **asked)
    assert recall(corpus.topk(q, K, **asked), everything) >= 0.96


def test_exact_stays_exact_unless_a_shortlist_is_given(collection):
    q, d = collection
    corpus, best = lateops.Corpus(d, centroids=8), lateops.topk(q, d, K)
    assert torch.equal(corpus.topk(q, K).ids, best.ids)
    rough = corpus.topk(q, K, shortlist=1)
    assert rough.ids.shape == best.ids.shape and recall(rough, best) < 0.5
    torch.testing.assert_close(rough.values, lateops.maxsim(q, d, candidates=rough.ids))


def test_filters_and_removals_apply_before_the_shortlist(collection):
    q, d = collection
    corpus = lateops.Corpus(d[:2500], centroids=True)
    corpus.add(d[2500:], torch.arange(500)[:, None].expand(-1, 16) % 50 > 0)  # ten are empty
    scores = lateops.maxsim(q, d)
    scores[:, 2500::50] = -torch.inf
    removed = scores.argmax(1).unique()
    corpus.remove(removed)
    scores[:, removed] = -torch.inf
    for include, least in ((torch.arange(0, 3000, 50), 1), (torch.arange(0, 3000, 2), 0.97)):
        best = include[scores[:, include].topk(K).indices]
        hits = corpus.search(q, K, include=include, shortlist=64)
        ids = torch.tensor([[hit.id for hit in row] for row in hits])
        assert scores.gather(1, ids).isfinite().all() and torch.isin(ids, include).all()
        assert (ids[:, :, None] == best[:, None]).any(1).float().mean() >= least


def grown(d, sizes, **options):
    first, *later = d.split([*sizes, len(d) - sum(sizes)])
    corpus = lateops.Corpus(first, **options)
    for batch in later:
        corpus.add(batch)
    return corpus


@pytest.mark.parametrize("sizes", [[1] * 30 + [25] * 110, [2]], ids=["steadily", "in one leap"])
def test_a_corpus_that_starts_small_finds_as_much(collection, sizes):
    q, d = collection
    best, at_once = lateops.topk(q, d, K), lateops.Corpus(d, precision="4bit")
    corpus = grown(d, sizes, precision="4bit")
    assert recall(corpus.topk(q, K), best) >= recall(at_once.topk(q, K), best) - 0.025
    assert recall(corpus.topk(q, K, shortlist=96), best) >= 0.9


@pytest.mark.parametrize("batch", [5, 600])
def test_later_documents_on_another_topic_are_found(collection, batch):
    other = Language(2, words=200)
    q, d = other.texts(40, 6), torch.cat([collection[1], other.texts(600)])
    corpus = grown(d, [3000, *[batch] * (600 // batch - 1)], centroids=True)
    assert recall(corpus.topk(q, K, shortlist=96), lateops.topk(q, d, K)) >= 0.96


def test_a_stream_that_changes_topic_is_read_once(collection, monkeypatch):
    monkeypatch.setattr(encoding, "WAITING_ELEMENTS", 1 << 19)
    monkeypatch.setattr(encoding, "PIECE_ELEMENTS", 1 << 18)
    other = Language(2, words=200)
    q, d = other.texts(40, 6), torch.cat([collection[1], other.texts(600)])
    corpus = lateops.Corpus(iter(d.split(100)), centroids=True)
    assert recall(corpus.topk(q, K, shortlist=96), lateops.topk(q, d, K)) >= 0.96


def test_stored_tokens_never_change(collection):
    d = collection[1]
    corpus = lateops.Corpus(d[:3], precision="2bit")
    before = corpus[1]
    for batch in d[3:900].split(300):
        corpus.add(batch)
    corpus.remove([0, 2, 500])
    corpus.compact()
    assert torch.equal(corpus[1], before)


def test_building_is_reproducible_and_leaves_the_random_state_alone(collection, two_threads):
    d, state = collection[1][:300], torch.get_rng_state()
    (first,) = tables_of(lateops.Corpus(d, precision="4bit"))
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5), torch.set_num_threads(1)
    (second,) = tables_of(lateops.Corpus(d, precision="4bit"))
    torch.testing.assert_close(first.tensors, second.tensors, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["nothing", "empty documents", "zeros", "one token", "copies"])
def test_degenerate_collections(kind):
    d = {"nothing": torch.ones(0, 2, 5), "one token": torch.ones(1, 1, 5)}.get(kind)
    d = torch.ones(300, 2, 5) * (kind != "zeros") if d is None else d
    mask = torch.full(d.shape[:2], kind != "empty documents")
    corpus, q = lateops.Corpus(d, mask, precision="4bit"), torch.ones(1, 3, 5)
    found, best = corpus.topk(q, 3), lateops.topk(q, d, 3, None, mask)
    assert torch.equal(found.ids, best.ids)
    torch.testing.assert_close(found.values, best.values, rtol=0.02, atol=0)
    (added,) = corpus.add(torch.arange(5.0).expand(1, 4, 5))
    assert corpus.search(q[0], 1)[0].id == added


def test_fifty_documents_are_scored_in_one_call(collection, monkeypatch):
    q, d = collection
    corpus = lateops.Corpus(d[:50], precision="4bit")
    monkeypatch.delattr(shortlists, "best_of_shortlist")
    assert recall(corpus.topk(q, K), lateops.topk(q, d[:50], K)) >= 0.95


def test_merging_tables_with_and_without_gains_keeps_their_ranking(collection):
    q, d = collection
    corpus = lateops.Corpus(d[:1000], precision="4bit")
    corpus.add(d[1000:1020] * torch.rand(20, 16, 1) * 2)
    runs = tables_of(corpus)
    assert [tables.sketch_gains is None for tables in runs] == [True, False]
    corpus.remove([1, 1001])
    before = corpus.topk(q, K, shortlist=20)
    corpus.compact()
    torch.testing.assert_close(corpus.topk(q, K, shortlist=20), before, rtol=0, atol=0)
    whole = merging.merged([Part(runs[0], np.array([1])), Part(runs[1], np.array([1]))])
    checked(whole.tensors, whole.encoding)
    torch.testing.assert_close(whole.tensors, tables_of(corpus)[0].tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name, damage, message",
    [
        ("centroid_ids", lambda t: t.index_fill(0, torch.tensor(3), -1), "holds 65535"),
        ("sketch_ids", lambda t: t + 100, "sketch_ids holds"),
        ("centroids", lambda t: t[:1], "there are 1 centroids"),
        ("sketch_offsets", lambda t: t * 2, "offsets of sketch_ids"),
        ("offsets", lambda t: t.flip(0), "offsets of codes"),
        ("offsets", lambda t: t.clamp(min=1), "do not cover"),
        ("codes", lambda t: t[:, 1:], "codes is"),
        ("factors", lambda t: t.half(), "factors is"),
        ("sketch_scales", lambda t: t[1:], "sketch_scales is"),
        ("sketch_gains", None, "no sketch_gains"),
    ],
)
def test_tables_that_would_make_a_kernel_stray_are_refused(collection, name, damage, message):
    d = collection[1][:20]
    (tables,) = tables_of(lateops.Corpus(d, d_sign=d[..., 0], precision="4bit"))
    tensors = tables.tensors
    found = tensors.pop(name)
    with pytest.raises(ValueError, match=message):
        checked(tensors | ({name: damage(found)} if damage else {}), tables.encoding)
