"""The adapters against the installed PyLate. `make test-hosts` has it."""

from functools import partial

import pytest
import torch

from lateops.integrations import pylate as ours

pytest.importorskip("pylate")

from pylate import losses, models, scores
from support.tiny_model import DOCUMENTS, QUERIES, assert_trains_alike, save_tiny_bert


@pytest.mark.parametrize("name", ["Contrastive", "CachedContrastive", "Distillation"])
def test_losses(name, tmp_path):
    distilling = name == "Distillation"
    columns = (
        [DOCUMENTS + DOCUMENTS[::-1] + DOCUMENTS[2:] + DOCUMENTS[:2]]
        if distilling
        else [DOCUMENTS, DOCUMENTS[::-1]]
    )

    def loss(options, model):
        features = [
            model.tokenize(QUERIES, is_query=True),
            *(model.tokenize(c, is_query=False, pad=True) for c in columns),
        ]
        return getattr(losses, name)(model, **options)(
            features, torch.arange(18.0).view(6, 3).sin()
        )

    metric = ours.colbert_kd_scores if distilling else ours.colbert_scores
    make_model = partial(
        models.ColBERT, save_tiny_bert(tmp_path), device="cpu", document_length=24, query_length=8
    )
    assert_trains_alike(make_model, partial(loss, {}), partial(loss, {"score_metric": metric}))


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
