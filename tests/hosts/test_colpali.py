"""The stand-ins against the installed colpali-engine. `make test-hosts` has it."""

from functools import partial

import pytest
import torch

from lateops.integrations import colpali as ours

pytest.importorskip("colpali_engine")

import transformers
from colpali_engine.loss import late_interaction_losses as theirs
from colpali_engine.utils.processing_utils import BaseVisualRetrieverProcessor
from support.training import assert_trains_alike
from tiny_model import DOCUMENTS, QUERIES, save_tiny_bert

LOSSES = [
    "ColbertLoss",
    "ColbertPairwiseCELoss",
    "ColbertSigmoidLoss",
    "ColbertNegativeCELoss",
    "ColbertPairwiseNegativeCELoss",
]
OPTIONS = [
    {},
    {"pos_aware_negative_filtering": True, "normalize_scores": False, "temperature": 0.5},
    {"use_smooth_max": True, "tau": 0.2},
]


@pytest.mark.parametrize("options", OPTIONS, ids=["default", "filtered", "smooth"])
@pytest.mark.parametrize("name", LOSSES)
def test_losses(name, options, tmp_path):
    folder = save_tiny_bert(tmp_path)
    tokenize = partial(
        transformers.AutoTokenizer.from_pretrained(folder), padding=True, return_tensors="pt"
    )
    offset = 0 if "Sigmoid" in name else 2

    def loss(module, model):
        def embed(texts):  # as ColPali's models do
            batch = tokenize(texts)
            rows = torch.nn.functional.normalize(model(**batch).last_hidden_state, dim=-1)
            # The host's smooth maximum counts padding, so that case has none.
            return rows if "use_smooth_max" in options else rows * batch.attention_mask[..., None]

        q, d = embed(QUERIES[offset:]), embed(DOCUMENTS)
        negatives = [embed(DOCUMENTS[:4] * 2).unflatten(0, (4, 2))] if "Negative" in name else []
        return getattr(module, name)(**options)(q, d, *negatives, offset=offset)

    assert_trains_alike(
        partial(transformers.AutoModel.from_pretrained, folder),
        partial(loss, theirs),
        partial(loss, ours),
    )


@pytest.mark.parametrize("empty", [0, 3], ids=["a positive", "a negative"])
@pytest.mark.parametrize("options", OPTIONS, ids=["default", "filtered", "smooth"])
@pytest.mark.parametrize("name", LOSSES)
def test_an_empty_page_gives_the_hosts_loss(name, options, empty):
    torch.manual_seed(0)
    q, d, negatives = torch.rand(4, 3, 8), torch.rand(4, 5, 8), torch.rand(4, 2, 5, 8)
    d[empty], negatives[empty, 1] = 0, 0
    count = 4 if "Sigmoid" in name else 3
    sides = (q[:count], d, negatives[:count]) if "Negative" in name else (q[:count], d)
    for weight in [{}] + [{"in_batch_term_weight": 0}] * ("Negative" in name):
        results = (getattr(module, name)(**options, **weight)(*sides) for module in (ours, theirs))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_integer_and_empty_pages():
    qs, ps = [torch.ones(2, 4).long()], [torch.full((n, 4), n) for n in (3, 0, 1)]
    expected = BaseVisualRetrieverProcessor.score_multi_vector(qs, ps, 8, "cpu")
    assert ours.score_multi_vector(qs, ps, 8, "cpu").tolist() == expected.tolist() == [[24, 0, 8]]


def test_score_multi_vector():
    torch.manual_seed(0)
    qs, ps = [torch.rand(n, 8) for n in (2, 4)], [torch.rand(n, 8) for n in (3, 9, 1)]
    padded = torch.nn.utils.rnn.pad_sequence(ps, batch_first=True)
    for passages in (ps, padded, list(padded)):
        torch.testing.assert_close(
            ours.score_multi_vector(qs, passages),
            BaseVisualRetrieverProcessor.score_multi_vector(qs, passages),
        )
        assert (ours.score_multi_vector([-q for q in qs], passages) < 0).all(), "padding won"
