"""The adapters against the installed PyLate. `make test-hosts` has it."""

from functools import partial

import pytest
import torch

from lateops.integrations import pylate as ours

pytest.importorskip("pylate")

from pylate import losses, models, scores
from support.training import assert_trains_alike
from tiny_model import DOCUMENTS, QUERIES, save_tiny_bert


@pytest.mark.parametrize("k", [None, 5, 20], ids=["MaxSim", "XTR 5", "XTR 20"])
@pytest.mark.parametrize("name", ["Contrastive", "CachedContrastive", "Distillation"])
def test_losses(name, k, tmp_path):
    distilling = name == "Distillation"
    # No document comes twice, since XTR may retrieve either of two equal tokens.
    others = [f"{word} {document}" for word in ("results", "about") for document in DOCUMENTS]
    columns = [DOCUMENTS + others] if distilling else [DOCUMENTS, others[:6]]

    def loss(options, model):
        features = [
            model.tokenize(QUERIES, is_query=True),
            *(model.tokenize(c, is_query=False, pad=True) for c in columns),
        ]
        return getattr(losses, name)(model, **options)(
            features, torch.arange(18.0).view(6, 3).sin()
        )

    metric = ours.colbert_kd_scores if distilling else ours.colbert_scores
    theirs = {}
    if k:
        metric = partial(ours.xtr_kd_scores if distilling else ours.xtr_scores, k=k)
        theirs["score_metric"] = (scores.XTRKDScores if distilling else scores.XTRScores)(k)
    folder = save_tiny_bert(tmp_path)

    def make_model():
        model = models.ColBERT(folder, device="cpu", document_length=24, query_length=8)
        # Untrained, a word's vector hardly depends on its text, so many would tie for last place.
        for parameter_name, parameter in model.named_parameters():
            if ".attention." in parameter_name and parameter.ndim == 2:
                torch.nn.init.normal_(parameter, std=0.2)
        return model

    assert_trains_alike(make_model, partial(loss, theirs), partial(loss, {"score_metric": metric}))


@pytest.mark.parametrize("form", [torch.clone, list, torch.Tensor.numpy, torch.Tensor.tolist])
def test_the_hosts_inputs_keywords_and_empty_documents(form):
    torch.manual_seed(0)
    q, d = torch.randint(1, 99, (3, 4, 8)).float(), torch.randint(1, 99, (3, 2, 5, 8)).float()
    q_mask, d_mask = torch.tensor([[1, 0.5, 0, 2]] * 3), torch.rand(3, 2, 5) < 0.7
    d_mask[1, 0], d[2, 1] = False, 0
    sides = (form(q), form(d), q_mask, d_mask)
    first = (form(q), form(d[:, 0]), form(q_mask), form(d_mask[:, 0]))
    for our_scorer, theirs, arguments in [
        (ours.colbert_scores, scores.colbert_scores, first),
        (ours.colbert_scores, scores.ColBERTScores(), sides),
        (ours.colbert_kd_scores, scores.colbert_kd_scores, sides),
        (ours.colbert_scores_pairwise, scores.colbert_scores_pairwise, (form(q), form(d[:, 1]))),
    ]:
        expected = theirs(*arguments, backend="torch")
        assert not expected.all()
        torch.testing.assert_close(our_scorer(*arguments, backend="torch"), expected)
        torch.testing.assert_close(our_scorer(*arguments, "auto"), expected)


@pytest.mark.parametrize("k", [2, 14])
def test_xtr_with_negative_terms_and_an_empty_document(k):
    torch.manual_seed(0)
    q, d, d_mask = torch.randn(3, 4, 8), torch.randn(3, 2, 5, 8), torch.rand(3, 2, 5) < 0.9
    d_mask[1, 0], d[0, 0] = False, d[0, 0, 0] + 0.1 * d[0, 0]
    d_mask[..., 0] = False  # PyLate lets a term be negative only if it retrieved every row
    for our_scorer, theirs in [
        (ours.xtr_scores, scores.XTRScores(k)),
        (ours.xtr_kd_scores, scores.XTRKDScores(k)),
    ]:
        sides = (q.numpy(), list(d), None, d_mask)
        torch.testing.assert_close(our_scorer(*sides, k=k), theirs(*sides))


def test_scorers_agree_except_where_padding_would_win():
    torch.manual_seed(0)
    q, d, mask = torch.rand(3, 4, 8), torch.rand(3, 5, 8), torch.tensor([[1, 1, 0, 1, 0]] * 3)
    torch.testing.assert_close(
        ours.colbert_scores(q, d, None, mask), scores.colbert_scores(q, d, None, mask)
    )
    torch.testing.assert_close(
        ours.colbert_scores_pairwise(q, list(d)), scores.colbert_scores_pairwise(q, list(d))
    )
    assert (
        not scores.colbert_scores(q, -d, None, mask).any()
        and (ours.colbert_scores(q, -d, None, mask) < 0).all()
    )
