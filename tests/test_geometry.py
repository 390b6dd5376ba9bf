"""Shared and dual fits, and the rules that choose between them."""

import pytest
import torch
from torch.testing import assert_close

import lateops
from lateops import geometry
from lateops.geometry._halves import halves, number_rows


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("rank", [1, 3, 6])
def test_theorem_1_accounts_for_the_whole_error(rank):
    M = torch.randn(5, 6, 6, dtype=torch.float64)
    shared, dual = geometry.fit_shared(M, rank), geometry.fit_dual(M, rank)
    assert_close((M - shared).square().sum((1, 2)), sum(geometry.shared_error(M, rank)))
    assert_close((M - dual).square().sum((1, 2)), torch.linalg.svdvals(M)[:, rank:].square().sum(1))
    assert (torch.linalg.eigvalsh(shared) > -1e-12).all() and (
        torch.linalg.matrix_rank(shared) <= rank
    ).all()


def test_the_three_terms_of_a_known_matrix():
    M = torch.tensor([[3.0, 1, 0], [-1, 2, 0], [0, 0, -4]])
    assert [float(term) for term in geometry.shared_error(M, 1)] == [2, 16, 4]


@pytest.mark.parametrize("signal, shared_risk, picks_dual", [(0, 33, 0.001), (2, 93, 0.969)])
def test_the_published_calibration(signal, shared_risk, picks_dual):
    n, target = 4096, torch.diag(torch.tensor([3.0, 2, 1] + [0] * 9, dtype=torch.float64))
    target[0, 5] = (signal * 30 / 2 / n) ** 0.5
    target[5, 0] = -target[0, 5]
    seen = target + torch.randn(3000, 12, 12, dtype=torch.float64) / n**0.5
    risks = [
        n * (fit(seen, 3) - target).square().sum((1, 2)).mean()
        for fit in (geometry.fit_shared, geometry.fit_dual)
    ]
    assert risks == pytest.approx([shared_risk, 63], rel=0.02)
    choices = [geometry.sure(M, 3, n=n).choice for M in seen]
    assert choices.count("dual") / 3000 == pytest.approx(picks_dual, abs=0.012)


@pytest.mark.parametrize("rotated, choice", [(False, "shared"), (True, "dual")])
def test_cars_chooses_and_its_projection_retrieves(rotated, choice):
    topics, mixing = torch.randn(600, 6), torch.randn(16, 16)
    q, d = (torch.cat([topics + 0.05 * torch.randn(600, 6), torch.randn(600, 10)], 1) for _ in "qd")
    q, d = (q.roll(6, 1) if rotated else q) @ mixing + 5, d @ mixing - 3
    state = torch.get_rng_state()
    found = geometry.cars(q, d, 6, generator=torch.Generator().manual_seed(1))
    assert torch.equal(torch.get_rng_state(), state)
    assert (
        found.choice == choice
        and (found.score > 0) == rotated
        and found.projection.shared != rotated
    )
    scores = lateops.maxsim(*found.projection(q[:50, None], d[:50, None]), normalize=True)
    assert (scores.argmax(1) == torch.arange(50)).float().mean() > 0.9
    assert geometry.cars(q, d, 6, generator=torch.Generator().manual_seed(1)).score == found.score


@pytest.mark.parametrize("noise", [0, 3e-3], ids=["equal", "rounded in other batches"])
@pytest.mark.parametrize("repeated", ["query", "document"])
def test_repeats_do_not_pass_for_evidence(repeated, noise):
    """The truth is shared. But 24 rows, and what their partners have in common, fit dual better."""
    rows, quirks = torch.randn(2, 24, 16).repeat(1, 40, 1)
    sides = [rows + noise * torch.randn_like(rows), rows + quirks + torch.randn_like(rows)]
    q, d = sides if repeated == "query" else sides[::-1]
    assert geometry.cars(q, d, 4).choice == "shared"
    assert geometry.cars(q, d, 4, groups=range(len(q))).choice == "dual"


@pytest.mark.parametrize("p", [2, 8, 384])
def test_copies_of_a_row_get_one_number(p):
    owners = torch.randint(300, (2000,))
    rows = torch.randn(300, p)[owners] * (1 + 1e-4 * torch.randn(2000, p))
    numbers = number_rows(rows)
    assert (numbers[:, None] == numbers)[owners[:, None] == owners].all()
    assert len(numbers.unique()) > 0.99 * len(owners.unique())


def test_no_query_or_document_is_in_both_halves():
    queries, documents = torch.randint(30, (400,)), torch.randint(300, (400,))
    first, second = halves(queries, documents, 20, None)
    assert len(first) == 20 and min(first.sum(1).min(), second.sum(1).min()) > 80
    for one, other in zip(first, second, strict=True):
        for side in (queries, documents):
            assert not torch.isin(side[one], side[other]).any()
    assert halves(torch.arange(400), queries, 20, None).any(0).all(), "a pair was left out"


def test_fewer_pairs_than_dimensions():
    found = geometry.cars(torch.randn(6, 40).half(), torch.randn(6, 40).numpy(), 8)
    assert found.projection.weight.isfinite().all() and abs(found.score) < torch.inf


X = torch.arange(24.0).view(8, 3).sin()


@pytest.mark.parametrize(
    "message, call",
    [
        ("at least 4 pairs", lambda: geometry.cars(X[:3], X[:3], 1)),
        ("in as many groups", lambda: geometry.cars(X, X, 1, groups=[0, 1] * 4)),
        ("same query", lambda: geometry.cars(X[[0, 1] * 4], X, 1)),
        ("rank must be an int from 1 to p = 3", lambda: geometry.cars(X, X, 4)),
        ("d must be finite", lambda: geometry.cars(X, X.log(), 1)),
        ("d must have shape", lambda: geometry.cars(X, X[:7], 1)),
        ("must vary", lambda: geometry.cars(X * 0, X * 0, 1)),
        ("M must have shape", lambda: geometry.fit_dual(X, 1)),
    ],
)
def test_bad_input(message, call):
    with pytest.raises(ValueError, match=message):
        call()
