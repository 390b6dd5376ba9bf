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

from sentence_transformers.multi_vector_encoder import evaluation, losses, scoring  # noqa: E402
from support.tiny_model import DOCUMENTS, QUERIES, assert_trains_alike, save_tiny_bert  # noqa: E402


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


@pytest.mark.parametrize("name", LOSSES)
def test_losses(make_model, name):
    scorer, labels = LOSSES[name]

    def loss(similarity, model):
        columns = ((QUERIES, "query"), (DOCUMENTS, "document"), (DOCUMENTS[::-1], "document"))
        features = [dict(model.preprocess(texts, task=task)) for texts, task in columns]
        return getattr(losses, name)(model, similarity_fct=similarity)(features, labels)

    assert_trains_alike(
        make_model, partial(loss, getattr(scoring, scorer)), partial(loss, getattr(ours, scorer))
    )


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
        # The host's mean also divides an empty document's -1e9.
        results = (scorer(*arguments, length_normalize=length_normalize) for scorer in scorers)
        assert_close(*(scores.clamp(min=-1e8) for scores in results))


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


def test_kernel_config_reaches_model_similarity(make_model):
    pytest.importorskip("sentence_transformers", minversion="6.3")
    model = make_model(kernel_config=pickle.loads(pickle.dumps(ours.kernel_config())))
    q, d = model.encode_query(QUERIES), model.encode_document(DOCUMENTS)
    with mock.patch.object(lateops.ops, "maxsim", wraps=lateops.maxsim) as spy:
        assert_close(model.similarity(q, d), host.util.maxsim(q, d))
        assert_close(model.similarity_pairwise(q, d), host.util.maxsim_pairwise(q, d))
    assert spy.call_count == 2
