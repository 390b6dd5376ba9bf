"""The adapters against the installed sentence-transformers."""

import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import lateops
from lateops.integrations import sentence_transformers as ours

host = pytest.importorskip("sentence_transformers", minversion="6.0")

import transformers  # noqa: E402
from sentence_transformers.multi_vector_encoder import evaluation, losses, scoring  # noqa: E402
from support.training import assert_trains_alike  # noqa: E402
from tiny_model import DOCUMENTS, QUERIES, save_tiny_bert  # noqa: E402


@pytest.fixture(scope="module")
def make_model(tmp_path_factory):
    return partial(
        host.MultiVectorEncoder, save_tiny_bert(tmp_path_factory.mktemp("bert")), device="cpu"
    )


LOSSES = {
    "MultiVectorMultipleNegativesRankingLoss": ("colbert_scores", None),
    "CachedMultiVectorMultipleNegativesRankingLoss": ("colbert_scores", None),
    "MultiVectorDistillKLDivLoss": (
        "colbert_kd_scores",
        torch.linspace(-1, 1, 12).view(6, 2).sin(),
    ),
    "MultiVectorMarginMSELoss": ("colbert_scores_pairwise", torch.linspace(-1, 1, 6)),
}


def loss_with(name, labels, similarity, model):
    # No document comes twice, since XTR may retrieve either of two equal tokens.
    others = [f"results about {document}" for document in DOCUMENTS[::-1]]
    columns = ((QUERIES, "query"), (DOCUMENTS, "document"), (others, "document"))
    features = [dict(model.preprocess(texts, task=task)) for texts, task in columns]
    return getattr(losses, name)(model, similarity_fct=similarity)(features, labels)


@pytest.mark.parametrize("name", LOSSES)
def test_losses(make_model, name):
    scorer, labels = LOSSES[name]
    scorers = (getattr(module, scorer) for module in (scoring, ours))
    assert_trains_alike(make_model, *(partial(loss_with, name, labels, f) for f in scorers))


@pytest.mark.parametrize("length_normalize", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_conventions(masked, length_normalize):
    torch.manual_seed(0)
    q, d = torch.randn(3, 4, 8), torch.randn(3, 2, 5, 8)
    q[0, 2:], d[1, 0, :3], d[2, 1] = 0, 0, 0
    q_mask, d_mask = (torch.rand(t.shape[:-1]).lt(0.8).float() if masked else None for t in (q, d))
    first = (q, d[:, 0], q_mask, d_mask[:, 0] if masked else None)
    items, item_masks = [d[0, 0, :2], d[0, 1]], [[1, 0], [0, 1, 1, 1, 1]] if masked else None
    for name, theirs, arguments in [
        ("colbert_scores", scoring, (q, d, q_mask, d_mask)),
        ("colbert_kd_scores", scoring, (q, d.numpy(), q_mask, d_mask)),
        ("colbert_scores_pairwise", scoring, first),
        ("maxsim", host.util, first),
        ("maxsim", host.util, (q[1], items, q_mask[1] if masked else None, item_masks)),
    ]:
        scorers = pickle.loads(pickle.dumps(getattr(ours, name))), getattr(theirs, name)
        assert_close(*(scorer(*arguments, length_normalize=length_normalize) for scorer in scorers))


def forms():
    """Name to the host's function and its arguments. Some documents are empty."""
    generator = torch.Generator().manual_seed(0)
    q, d = (torch.randint(-9, 9, (3, *axes, 8), generator=generator) for axes in ([4], [2, 5]))
    q[0, 2:], d[1, 0, :3], d[2, 1] = 0, 0, 0
    pages, items = d[:, 1].float(), [d[0, 0, :2], d[0, 1], d[1, 1, :0]]
    rows = [[1, 1, 1], [0, 1, 1, 1, 1], [0]]
    weights = torch.tensor([[1, 0.5, 0, 2]] * 3)
    for name in ("maxsim", "colbert_scores_pairwise"):
        yield from {
            f"{name}, integer lists": (name, q.tolist(), pages.long().tolist()),
            f"{name}, integer items": (name, list(q), items),
            f"{name}, int8 arrays": (name, q.char().numpy(), [t.char().numpy() for t in items]),
            f"{name}, uint8": (name, q.abs().byte(), pages.abs().byte()),
            f"{name}, float64": (name, q.double(), pages.double()),
            f"{name}, ragged masks": (name, q, pages, [[1], [1, 0, 1, 1], [0, 1]], rows),
            f"{name}, a mask for all": (name, list(q), pages, weights[:1], torch.ones(1, 5)),
            f"{name}, masked items": (
                name,
                q,
                items,
                None,
                torch.arange(5) < torch.tensor([[1], [4], [0]]),
            ),
            f"{name}, no tokens": (name, q, pages[:, :0]),
            f"{name}, no items": (name, [], []),
        }.items()
    yield "maxsim, no queries", ("maxsim", [], items)
    yield "maxsim, no documents", ("maxsim", q, [])
    for name in ("colbert_scores", "colbert_kd_scores", "xtr_scores", "xtr_kd_scores"):
        yield f"{name}, integer lists", (name, q.tolist(), d.tolist())
        yield f"{name}, lists of tensors", (name, list(q), list(d))
        yield f"{name}, weights", (name, q.numpy(), d.numpy(), weights, d[..., 0] > 0)


@pytest.mark.parametrize("call", dict(forms()).values(), ids=dict(forms()))
def test_every_input_that_the_host_takes(call):
    name, *arguments = call
    theirs = getattr(host.util if name == "maxsim" else scoring, name)
    for options in [{"chunk_elements": 999}] + [{"length_normalize": True}] * ("xtr" not in name):
        assert_close(getattr(ours, name)(*arguments, **options), theirs(*arguments, **options))


@pytest.mark.parametrize("padding", [1, 30])
def test_a_row_that_starts_with_zero_is_no_padding(padding):
    q, d = -torch.ones(1, 1, 4), torch.zeros(1, 40, 4)
    d[0, padding:], d[0, -1, :2] = 1, 0
    assert ours.maxsim(q, d).item() == -2


@pytest.mark.parametrize("top_k", [1, 20, 1000])
@pytest.mark.parametrize("name", list(LOSSES)[:3])
def test_xtr_losses(make_model, name, top_k):
    scorer, labels = LOSSES[name]
    scorer = scorer.replace("colbert", "xtr")
    scorers = (partial(getattr(module, scorer), top_k=top_k) for module in (scoring, ours))
    assert_trains_alike(make_model, *(partial(loss_with, name, labels, f) for f in scorers))


def test_evaluators(make_model):
    named = [dict(zip("abcdef", texts, strict=True)) for texts in (QUERIES, DOCUMENTS)]
    model, relevant = make_model(), {name: {name} for name in "abcdef"}
    evaluate = partial(
        evaluation.MultiVectorInformationRetrievalEvaluator, *named, relevant, write_csv=False
    )
    results = [
        evaluate(score_functions={"maxsim": f})(model) for f in (ours.maxsim, host.util.maxsim)
    ]
    assert results[0] == results[1]


def test_kernel_config_reaches_model_similarity_silently(make_model, caplog):
    pytest.importorskip("sentence_transformers", minversion="6.3")
    model = make_model(kernel_config=pickle.loads(pickle.dumps(ours.kernel_config())))
    q, d = model.encode_query(QUERIES), model.encode_document(DOCUMENTS)
    with mock.patch.object(lateops.ops, "maxsim", wraps=lateops.maxsim) as spy:
        assert_close(model.similarity(q, d), host.util.maxsim(q, d))
        assert_close(model.similarity_pairwise(q, d), host.util.maxsim_pairwise(q, d))
    assert spy.call_count == 2
    loss_with("MultiVectorMultipleNegativesRankingLoss", None, None, model.train()).backward()
    model.eval()
    assert not [text for text in caplog.messages if "randomly initialized" not in text]
    make_model(kernel_config=transformers.KernelConfig(inherit_mapping=False))
    assert "No kernel mapping" in caplog.text, "the warning would have gone unseen"
