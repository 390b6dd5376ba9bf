"""XTR against its definition, which stores every similarity."""

import pytest
import torch
from support.cases import Case, Inputs
from torch.testing import assert_close

import lateops
from lateops import xtr


def by_definition(q, d, q_mask, d_mask, top_k, normalize):
    q, d = q.where(q_mask[..., None], 0), d.where(d_mask[..., None], 0)
    if normalize:
        q, d = (torch.nn.functional.normalize(rows, dim=-1) for rows in (q, d))
    s = torch.einsum("nid,cjd->nicj", q, d).masked_fill(~d_mask, -torch.inf)
    flat = s.flatten(2)
    threshold = flat.topk(min(top_k, flat.shape[2])).values[..., -1:]
    best = s.max(-1).values
    retrieved = (best >= threshold) & q_mask[..., None] & d_mask.any(1)
    scores = best.where(retrieved, 0).sum(1) / retrieved.sum(1).clamp(min=1)
    return scores.masked_fill(~d_mask.any(1), -1e9)


@pytest.mark.parametrize(
    "top_k, documents, form, normalize",
    [
        (1, 4, "padded", False),
        (9, 7, "packed", True),
        (30, 12, "list", False),
        (999, 3, "strided", False),
    ],
)
def test_scores_and_gradients(backend, top_k, documents, form, normalize):
    case = Case(dtype=backend.dtype, queries=2, slots=documents, q_form=form, d_form=form)
    inputs = Inputs(case, backend.device)
    q, d = inputs.q, inputs.d
    sides = (q.present(q.values), d.present(d.values), q.present(q.mask), d.present(d.mask))
    found = backend.xtr_maxsim(*sides, top_k=top_k, normalize=normalize)
    expected = by_definition(q.values.double(), d.values.double(), q.mask, d.mask, top_k, normalize)
    assert_close(found, expected.float())
    upstream = torch.randn_like(found)
    assert_close(
        *(torch.autograd.grad(s, (q.values, d.values), upstream) for s in (found, expected))
    )


@pytest.mark.parametrize("top_k", [2, 10, 81, 82, 256, 1000])
def test_many_documents_in_several_pieces(top_k, monkeypatch):
    monkeypatch.setattr(xtr, "COUNTS_AT_ONCE", 5000)
    torch.manual_seed(0)
    q, d = torch.randn(3, 5, 16), torch.randn(400, 6, 16) * torch.rand(400, 1, 1)
    masks = torch.ones(3, 5, dtype=torch.bool), torch.rand(400, 6) < 0.6
    expected = by_definition(q.double(), d.double(), *masks, top_k, False)
    assert_close(lateops.xtr_maxsim(q, d, *masks, top_k=top_k), expected.float())


def test_ties_take_no_more_than_top_k_places(backend):
    q, d = backend.tokens([[1.0, 0]]), backend.tokens([[[2.0, 0]]] * 5)
    assert backend.xtr_maxsim(q, d, top_k=3).tolist() == [2, 2, 2, 0, 0]


def test_empty_sides_and_nan():
    q, d = torch.ones(2, 3, 4), torch.ones(3, 2, 4)
    scores = lateops.xtr_maxsim(q, d, [[1, 1, 0], [0, 0, 0]], [[1, 1], [0, 0], [0, 1]])
    assert scores.tolist() == [[4, -1e9, 4], [0, -1e9, 0]]
    assert lateops.xtr_maxsim(q, d[:0]).shape == (2, 0)
    d[1, 0, 0] = torch.nan
    assert lateops.xtr_maxsim(q, d, top_k=1).isnan().tolist() == [[False, True, False]] * 2


def test_integer_tokens():
    torch.manual_seed(0)
    q, d = (torch.randint(-128, 128, (3, 9, 40), dtype=torch.int8) for _ in range(2))
    assert_close(
        lateops.xtr_maxsim(q, d, top_k=4), lateops.xtr_maxsim(q.float(), d.float(), top_k=4)
    )


def test_bad_calls():
    q = torch.ones(2, 3, 4)
    with pytest.raises(ValueError, match="top_k must be at least 1"):
        lateops.xtr_maxsim(q, q, top_k=0)
    with pytest.raises(ValueError, match="must not be 4-D"):
        lateops.xtr_maxsim(q, q[:, None])
