"""Triton's steps of a search give what the portable ones do."""

import sys
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import lateops
from lateops.__main__ import _search_faults
from lateops._input.per_token import attach
from lateops._input.sides import read_side
from lateops.search.coding.sketches import reference_shortlist
from lateops.search.query import ranking, trials
from lateops.search.query.scoring import Scorer

pytest.importorskip("triton")
BACKENDS = ("triton", "compiled")


@pytest.fixture
def triton(backend, monkeypatch):
    from lateops.search.query import triton_pruning

    # The interpreter takes long for each document, so the fewest that the kernels allow are used.
    monkeypatch.setattr(triton_pruning, "FEWEST_BUCKETS", 32)
    monkeypatch.setattr(ranking, "FEWEST_TO_PRUNE", 0)
    torch.manual_seed(0)
    return backend


@pytest.fixture
def scored_all(triton):
    from lateops.search.query import triton_pruning

    with mock.patch.object(triton_pruning, "_score_all", wraps=triton_pruning._score_all) as spy:
        yield lambda: any(len(call.args[1]) != trials.DOCUMENTS for call in spy.call_args_list)


@pytest.mark.parametrize("signed, normalize", [(False, False), (True, True)])
def test_exact_search_is_proven_without_scoring_everything(triton, scored_all, signed, normalize):
    q, d = triton.tokens(torch.randn(1, 5, 24)), triton.tokens(torch.randn(270, 3, 24))
    d[200] = d[7] = q[0, :3]  # a tie
    signs = {"q_sign": q[..., 0].abs(), "d_sign": d[..., 0].abs()} if signed else {}
    mask = triton.tensor([[1, 1, 1, 0, 1]]) if signed else None
    corpus = lateops.Corpus(d, d_sign=signs.get("d_sign"), normalize=normalize)
    removed = [3, 100] * signed  # which makes the scan take a list
    corpus.remove(removed)
    scores = lateops.reference.token_scores(q, d, mask, **signs, normalize=normalize).sum(-1)
    scores[:, removed] = -torch.inf
    expected = scores.sort(descending=True, stable=True)
    queries = lateops.pack(q) if signed else q
    flat = {"q_sign": signs["q_sign"][0], "q_mask": mask[0]} if signed else {}
    found = corpus.topk(queries, 4, **flat, backend="triton")
    assert torch.equal(found.ids, expected.indices[:, :4]) and not scored_all()
    assert_close(found.values, expected.values[:, :4])


def test_too_many_survivors_are_noticed(triton, scored_all):
    """The best documents differ by less than the codes can tell, and all fall into one bucket."""
    q, d = triton.tokens([[1.0, 1.0]]), triton.tokens(torch.rand(260, 1, 2) / 2)
    d[::32, 0, 0], d[::32, 0, 1] = 1, 0.5 + 1e-4 * triton.tensor([1, 2, 3, 4, 0, 5, 6, 7, 8])
    found = lateops.Corpus(d).topk(q, 6, backend="triton")
    assert found.ids.tolist() == [256, 224, 192, 160, 96, 64] and scored_all()


@pytest.mark.parametrize("k", [1, 40])
def test_ranking_puts_nan_first_and_ties_by_position(triton, k):
    from lateops.triton_kernels.search.pruning import rank_kernel

    scores = torch.randint(-3, 4, (2, 128)).float() * torch.randn(128).sign()
    scores[0, 5], scores[0, 9], scores[1, 0] = torch.nan, -torch.inf, torch.inf
    positions = torch.stack([torch.randperm(128), torch.randperm(128)])
    by_position = scores.gather(1, positions.argsort()).sort(descending=True, stable=True)
    given = [triton.tensor(t) for t in (scores, positions, torch.full((2, 32), -(2**63)))]
    values, ids = triton.tensor(torch.zeros(2, k)), triton.tensor(torch.zeros(2, k).long())
    unproven = triton.tensor(torch.ones(2).char())
    rank_kernel[(8,)](*given, None, 32, k, values, ids, unproven)
    assert_close(values.cpu(), by_position.values[:, :k], equal_nan=True)
    assert torch.equal(ids.cpu(), by_position.indices[:, :k]) and not unproven.any()


@pytest.mark.parametrize("kinds", [[(False, False), (True, False)], [(True, True)]], ids=str)
def test_the_centroid_scan(triton, kinds):
    from lateops.search.query import triton_shortlist

    items = [triton.tokens(torch.randn(length, 16)) for length in (37, 0, 2)]
    q = read_side("q", items)[0].joined()
    q = attach("q", q, False, q.values[:, 0] > -1, q.values[:, 1])
    _, *arguments = trials.centroid_scan(q, kinds, len(kinds) == 1)
    found = triton_shortlist.shortlist(q, *arguments)
    assert torch.equal(found, reference_shortlist(q, *arguments))


def test_an_approximate_corpus(triton):
    d = torch.nn.functional.normalize(triton.tokens(torch.randn(150, 8, 32)), dim=-1)
    corpus = lateops.Corpus(d, precision="4bit")
    assert corpus.topk(d[[9, 140]], 1, shortlist=4, backend="triton").ids.tolist() == [[9], [140]]


def test_the_trials_pass_right_kernels_and_catch_wrong_ones(triton, monkeypatch):
    from lateops.search.query import triton_pruning, triton_shortlist

    device = torch.device(triton.device)
    monkeypatch.setattr(trials, "DOCUMENTS", 140)
    if triton.device == "cuda" or "ttsem" in sys.modules:  # the interpreter would take a minute
        assert [fault for _, fault in _search_faults(8, device)] == [None] * 4

    def all_zero(*arguments):
        found = triton_pruning.TopK(torch.zeros(2, 3), torch.zeros(2, 3).long())
        return triton_pruning.Attempt(triton_pruning.TopK(*map(triton.tensor, found)), None)

    monkeypatch.setattr(triton_pruning, "_attempt", all_zero)
    monkeypatch.setattr(triton_pruning, "Scorer", lambda q, e, _: Scorer(q, e, "reference"))
    monkeypatch.setattr(triton_shortlist, "_shortlist", lambda *a: reference_shortlist(*a).flip(1))
    assert all("disagrees" in fault for _, fault in _search_faults(8, device))
