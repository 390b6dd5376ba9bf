"""The index behind the installed PyLate's retriever. `make test-hosts` has it."""

import pytest
import torch

from lateops.integrations.pylate_index import Index

pytest.importorskip("pylate")

from pylate import models, rank, retrieve
from tiny_model import DOCUMENTS, QUERIES, save_tiny_bert

IDS = [f"doc{n}" for n in range(len(DOCUMENTS))]


@pytest.fixture(scope="module", params=[False, True], ids=["arrays", "tensors"])
def embeddings(request, tmp_path_factory):
    model = models.ColBERT(save_tiny_bert(tmp_path_factory.mktemp("model")), device="cpu")
    return [
        model.encode(texts, is_query=texts is QUERIES, convert_to_tensor=request.param)
        for texts in (QUERIES, DOCUMENTS)
    ]


def assert_ranks_as_pylate(found, q, d, allowed, k):
    """PyLate's reranker pads with zeros, so it is given one document at a time."""
    for query, results, ids in zip(q, found, allowed, strict=True):
        scored = [rank.rerank([[id]], [query], [[d[IDS.index(id)]]])[0][0] for id in ids]
        expected = sorted(scored, key=lambda result: -result["score"])[:k]
        assert results == [pytest.approx(result, abs=1e-4) for result in expected]


def test_retrieving_with_every_kind_of_subset(embeddings, tmp_path):
    q, d = embeddings
    retriever = retrieve.ColBERT(Index(tmp_path).add_documents(IDS, d, batch_size=2))
    each = [IDS[:n] for n in range(len(q))]
    for subset, allowed in [(None, [IDS] * 6), ([*IDS[2:4], "?"], [IDS[2:4]] * 6), (each, each)]:
        assert_ranks_as_pylate(retriever.retrieve(q, k=3, subset=subset), q, d, allowed, 3)
    assert retriever.retrieve(q, subset=[]) == [[]] * 6
    assert_ranks_as_pylate(retriever.retrieve(q[1], k=2), q[1:2], d, [IDS], 2)


def test_updates_last_until_the_index_is_overridden(embeddings, tmp_path):
    q, d = embeddings
    index = Index(tmp_path, "mine").add_documents(IDS[1:], d[1:]).add_documents(IDS[0], d[0])
    index.remove_documents([IDS[3], "unknown"])
    again = Index(index_folder=tmp_path, index_name="mine")
    kept = [id for id in IDS if id != IDS[3]]
    assert_ranks_as_pylate(retrieve.ColBERT(again).retrieve(q), q, d, [kept] * 6, 10)
    read = again.get_documents_embeddings([[IDS[5], IDS[0]], []])
    torch.testing.assert_close(read, [[torch.as_tensor(d[5]), torch.as_tensor(d[0])], []])
    emptied = Index(tmp_path, "mine", override=True, precision="int8")
    assert (emptied(q[:1]), emptied.corpus.precision) == ([[]], "int8")
