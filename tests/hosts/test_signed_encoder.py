"""SignedMultiVectorEncoder inside the installed sentence-transformers."""

import copy
import io
from functools import partial

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

import lateops

host = pytest.importorskip("sentence_transformers", minversion="6.3")

import transformers  # noqa: E402
from datasets import Dataset  # noqa: E402
from sentence_transformers.multi_vector_encoder import (  # noqa: E402
    evaluation,
    losses,
    modules,
    scoring,
)
from support.training import assert_trains_alike  # noqa: E402
from tiny_model import DOCUMENTS, QUERIES, save_tiny_bert  # noqa: E402

from lateops.integrations import sentence_transformers as ours  # noqa: E402


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("bert"))


def with_both_signs(folder, **options):
    torch.manual_seed(0)
    model = ours.SignedMultiVectorEncoder(folder, device="cpu", **options)
    torch.nn.init.normal_(model[1].sign_head.outer.weight, std=0.3)
    torch.nn.init.zeros_(model[1].sign_head.outer.bias)
    return model


@pytest.fixture(scope="module")
def model(bert):
    return with_both_signs(bert)


def by_formula(q, d):
    """Signed MaxSim of one query and one document."""
    q, d = (torch.as_tensor(rows).as_subclass(torch.Tensor) for rows in (q, d))
    best, winner = (normalize(q[:, 1:]) @ normalize(d[:, 1:]).T).max(1)
    q_sign, d_sign = (rows[:, 0] / rows[:, 1:].norm(dim=1) for rows in (q, d))
    return (q_sign * d_sign[winner] * best).sum()


def all_by_formula(queries, documents):
    return torch.stack([torch.stack([by_formula(q, d) for d in documents]) for q in queries])


def scores_of(model, **options):
    return model.similarity(
        model.encode_query(QUERIES, **options), model.encode_document(DOCUMENTS, **options)
    )


def test_similarity_uses_the_signs(model):
    q, d = model.encode_query(QUERIES), model.encode_document(DOCUMENTS)
    signs = torch.cat(ours.split_signs(d)[1])
    assert signs.min() < -0.1 < 0.1 < signs.max()
    assert model.get_embedding_dimension() == q[0].shape[1] == 129
    expected = all_by_formula(q, d)
    padded = torch.nn.utils.rnn.pad_sequence(d, batch_first=True)
    for scores in (
        model.similarity(q, d),
        model.similarity(q, padded),
        host.util.maxsim(q, d),
        ours.maxsim(q, padded),
        scores_of(model, convert_to_numpy=True),
        scores_of(model, normalize_embeddings=True),
        lateops.signed_maxsim(
            **model.query_arguments(QUERIES), **model.document_arguments(DOCUMENTS)
        ),
    ):
        assert type(scores) is torch.Tensor
        assert_close(scores, expected, rtol=1e-4, atol=1e-4)
    assert_close(model.similarity_pairwise(q, d), expected.diagonal())
    assert_close(host.util.maxsim_pairwise(q, d), expected.diagonal())
    assert_close(model.similarity(q[1], d[2]), expected[1:2, 2:3])


def test_the_mean_truncation_and_pooling(bert):
    pooling = modules.HierarchicalTokenPooling(pool_factor=2)
    options = {"similarity_fn_name": "meanmaxsim", "truncate_dim": 33, "token_pooling": pooling}
    model = with_both_signs(bert, **options)
    q, d = model.encode_query(QUERIES), model.encode_document(DOCUMENTS)
    expected = all_by_formula(q, d) / torch.tensor(list(map(len, q)))[:, None]
    assert d[0].shape[1] == 33
    assert_close(model.similarity(q, d), expected)
    assert_close(host.util.mean_maxsim(q, d), expected)


def test_a_colbert_checkpoint_starts_with_its_own_scores(bert, tmp_path):
    plain = host.MultiVectorEncoder(bert, device="cpu")
    plain.append(modules.HierarchicalTokenPooling(pool_factor=2))
    plain.save_pretrained(str(tmp_path), create_model_card=False)
    signed = ours.SignedMultiVectorEncoder(str(tmp_path), device="cpu")
    assert isinstance(signed[-1], modules.HierarchicalTokenPooling)
    del plain[-1], signed[-1]
    assert_close(scores_of(signed), scores_of(plain), rtol=0.02, atol=0)


def test_the_hosts_evaluators_use_the_signs(model):
    expected = all_by_formula(model.encode_query(QUERIES), model.encode_document(DOCUMENTS))
    best, worst = ([DOCUMENTS[n] for n in ids] for ids in (expected.argmax(1), expected.argmin(1)))
    relevant = {query: {document} for query, document in zip(QUERIES, best, strict=True)}
    named = [{text: text for text in texts} for texts in (QUERIES, DOCUMENTS)]
    samples = [
        {"query": query, "positive": [one], "negative": [d for d in DOCUMENTS if d != one]}
        for query, one in zip(QUERIES, best, strict=True)
    ]
    for evaluator in (
        evaluation.MultiVectorInformationRetrievalEvaluator(*named, relevant),
        evaluation.MultiVectorTripletEvaluator(QUERIES, best, worst),
        evaluation.MultiVectorRerankingEvaluator(samples),
        evaluation.MultiVectorDistillationEvaluator(QUERIES, [DOCUMENTS] * 6, expected),
    ):
        assert evaluator(model)[evaluator.primary_metric] == pytest.approx(1)
    unsigned = lateops.maxsim(*([t.numpy() for t in model.encode(x)] for x in (QUERIES, DOCUMENTS)))
    assert not torch.equal(unsigned.argmax(1), expected.argmax(1)), "the signs did not matter"


def columns(model):
    texts = ((QUERIES, "query"), (DOCUMENTS, "document"), (DOCUMENTS[::-1], "document"))
    return [dict(model.preprocess(column, task=task)) for column, task in texts]


def formula_scorer(layout):
    def scorer(q, d, queries_mask, documents_mask):
        d, mask = d.flatten(0, -3), documents_mask.flatten(0, -2)
        sides = ((q, queries_mask), (d, mask))
        return layout(
            all_by_formula(*([t[m] for t, m in zip(*side, strict=True)] for side in sides))
        )

    return scorer


CONTRASTIVE = losses.MultiVectorMultipleNegativesRankingLoss
CACHED = partial(losses.CachedMultiVectorMultipleNegativesRankingLoss, mini_batch_size=4)
LOSSES = {
    "contrastive": (CONTRASTIVE, "colbert_scores", lambda scores: scores, None),
    "cached": (CACHED, "colbert_scores", lambda scores: scores, None),
    "distillation": (
        losses.MultiVectorDistillKLDivLoss,
        "colbert_kd_scores",
        lambda scores: scores.view(6, 6, 2).diagonal().T,
        torch.arange(12.0).view(6, 2).sin(),
    ),
    "margin": (
        losses.MultiVectorMarginMSELoss,
        "colbert_scores_pairwise",
        torch.diagonal,
        torch.linspace(-1, 1, 6),
    ),
}


@pytest.mark.parametrize("source", [None, ours, scoring], ids=["default", "ours", "the host's"])
@pytest.mark.parametrize("name", LOSSES)
def test_losses_train_the_signs_with_any_maxsim_scorer(bert, name, source):
    loss_type, scorer, layout, labels = LOSSES[name]

    def loss(similarity, model):
        return 0.01 * loss_type(model, similarity_fct=similarity)(columns(model), labels)

    assert_trains_alike(
        partial(with_both_signs, bert),
        partial(loss, formula_scorer(layout)),
        partial(loss, source and getattr(source, scorer)),
    )


def test_the_matryoshka_and_pooling_losses_keep_the_signs(bert):
    def loss(similarity, model):
        inner = CONTRASTIVE(model, similarity_fct=similarity)
        inner = losses.MultiVectorMatryoshkaLoss(model, inner, [129, 33])
        poolings = [modules.HierarchicalTokenPooling(pool_factor=2)]
        return 0.01 * losses.MultiVectorTokenPoolingLoss(model, inner, poolings)(columns(model))

    assert_trains_alike(
        partial(with_both_signs, bert),
        partial(loss, formula_scorer(lambda scores: scores)),
        partial(loss, scoring.colbert_scores),
    )


@pytest.mark.parametrize("loss_type", [CONTRASTIVE, CACHED], ids=["plain", "cached"])
def test_one_run_trains_the_head_first_and_resumes(bert, tmp_path, loss_type):
    def train(**options):
        model = with_both_signs(bert)
        args = host.MultiVectorEncoderTrainingArguments(
            tmp_path,
            max_steps=4,
            save_steps=2,
            learning_rate=1e-3,
            learning_rate_mapping={"sign_head": 1e-2},
            use_cpu=True,
        )
        data = Dataset.from_dict({"query": QUERIES, "document": DOCUMENTS})
        host.MultiVectorEncoderTrainer(
            model, args, data, loss=loss_type(model), callbacks=[ours.HeadFirst(0.5)]
        ).train(**options)
        return model

    def changed(model):
        before = with_both_signs(bert).state_dict()
        return {k[0] for k, v in model.state_dict().items() if not torch.equal(v, before[k])}

    trained, halfway = train(), str(tmp_path / "checkpoint-2")
    assert changed(ours.SignedMultiVectorEncoder(halfway, device="cpu")) == {"1"}
    assert changed(trained) == {"0", "1", "2"}
    assert_close(train(resume_from_checkpoint=halfway).state_dict(), trained.state_dict())


def test_head_first_needs_a_head(bert, tmp_path):
    args = host.MultiVectorEncoderTrainingArguments(tmp_path, use_cpu=True)
    with pytest.raises(TypeError, match="needs a SignedMultiVectorEncoder"):
        host.MultiVectorEncoderTrainer(
            host.MultiVectorEncoder(bert), args, callbacks=[ours.HeadFirst()]
        )


def test_a_saved_model_opens_with_its_signs_or_not_at_all(model, tmp_path):
    model.save_pretrained(folder := str(tmp_path))
    assert_close(scores_of(ours.SignedMultiVectorEncoder(folder, device="cpu")), scores_of(model))
    assert f"from {ours.__name__} import Signed" in (tmp_path / "README.md").read_text()
    with pytest.raises(TypeError, match="SignedMultiVectorEncoder"):
        host.MultiVectorEncoder(folder, trust_remote_code=True)
    for load in (
        host.MultiVectorEncoder,
        host.SentenceTransformer,
        transformers.AutoModel.from_pretrained,
    ):
        with pytest.raises((ValueError, OSError)):
            load(folder)


def test_a_corpus_searches_and_explains(model):
    corpus = lateops.Corpus(**model.document_arguments(DOCUMENTS[:4]))
    corpus.add(**model.document_arguments(DOCUMENTS[4:]))
    query, expected = model.query_arguments(QUERIES[0]), scores_of(model)[0].topk(3)
    hits = corpus.search(**query, k=3)
    assert [hit.id for hit in hits] == expected.indices.tolist()
    assert_close(torch.tensor([hit.score for hit in hits]), expected.values)
    assert_close(corpus.explain(**query, id=hits[0].id).terms.sum(), expected.values[0])


def test_copies_of_embeddings_keep_their_signs(model):
    q, d = model.encode_query(QUERIES), model.encode_document(DOCUMENTS)
    torch.save(d, file := io.BytesIO())
    file.seek(0)
    for copied in (torch.load(file), copy.deepcopy(d), [item.double().cpu() for item in d]):
        assert all(type(item) is type(d[0]) for item in copied)
        assert_close(ours.maxsim(q, copied), model.similarity(q, d))


def test_a_deep_copy_of_many_embeddings_keeps_each_its_own(model):
    kind = type(model.encode_query(QUERIES[0]))
    items = [torch.full((2, 3), float(n)).as_subclass(kind) for n in range(200)]
    assert [item.tolist()[0][0] for item in copy.deepcopy(items)] == list(range(200))


def test_what_would_ignore_the_signs_raises(model):
    q, d = model.encode_query(QUERIES[0]), model.encode_document(DOCUMENTS[0])
    for call in (
        lambda: q @ d.T,
        lambda: torch.bmm(q[None], d.T[None]).max(-1),
        lambda: torch.bmm(q[None], d.T[None]).amax(-1),
        lambda: torch.einsum("id,jd->ij", q, d),
        lambda: scoring.xtr_scores(q[None], d[None, None]),
        lambda: ours.xtr_scores(q[None], d[None, None]),
        lambda: lateops.maxsim(q, [d]),
        lambda: lateops.Corpus([d]),
    ):
        with pytest.raises(
            (TypeError, ValueError, AttributeError), match="sign in the first column"
        ):
            call()
