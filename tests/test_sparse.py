"""Sparse encodings against the inner product, and clauses against a Boolean evaluator."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lateops
from lateops import sparse


def inner_products(u, v):
    (q, q_sign), (d, d_sign) = sparse.encode_queries(u), sparse.encode_documents(v)
    return lateops.signed_maxsim(q, d, q_sign=q_sign, d_sign=d_sign)


def matrices(seed, vocabulary, density):
    torch.manual_seed(seed)
    return (torch.randn(n, vocabulary) * (torch.rand(n, vocabulary) < density) for n in (3, 4))


SIZES = (st.integers(0, 2**31), st.integers(1, 300), st.sampled_from([0, 0.02, 0.3, 1]))


@given(*SIZES, st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]))
def test_signed_maxsim_is_the_inner_product(seed, vocabulary, density, dtype):
    u, v = (x.to(dtype) for x in matrices(seed, vocabulary, density))
    exact, size = u.double() @ v.double().T, u.double().abs() @ v.double().abs().T
    assert ((inner_products(u, v) - exact).abs() <= 1e-6 * size).all()


@given(*SIZES)
def test_maxsim_is_the_inner_product_of_non_negative_vectors(seed, vocabulary, density):
    u, v = (x.abs() for x in matrices(seed, vocabulary, density))
    scores = lateops.maxsim(
        sparse.encode_queries(u, signed=False)[0], sparse.encode_documents(v, signed=False)[0]
    )
    torch.testing.assert_close(scores, u @ v.T, rtol=2e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_unsigned_16_bit_entries_are_exact(dtype):
    u, v = torch.zeros(2, 1, 30522, dtype=dtype)
    u[0, [7, 30000]], v[0, [7, 30000]] = torch.tensor([[0.37, 3.0], [5000, 0.93]], dtype=dtype)
    q, d = sparse.encode_queries(u, signed=False)[0], sparse.encode_documents(v, signed=False)[0]
    assert lateops.maxsim(q, d).item() == pytest.approx((u.double() @ v.double().T).item(), 1e-6)


def test_every_kind_of_matrix_and_its_gradient():
    u, v = matrices(0, 40, 0.3)
    scipy = pytest.importorskip("scipy.sparse")
    for convert in (
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.numpy,
        torch.Tensor.tolist,
        scipy.csr_matrix,
    ):
        assert torch.equal(inner_products(convert(u), convert(v)), inner_products(u, v))
    inner_products(u.requires_grad_(), v).sum().backward()
    torch.testing.assert_close(u.grad, v.sum(0) * (u != 0))


def test_a_vocabulary_of_two_to_the_32():
    def matrix(terms, values):
        return torch.sparse_coo_tensor(
            [[1] * len(terms), terms], values, (2, 2**32), check_invariants=True
        ).bfloat16()

    last = 2**32 - 1
    u, v = (
        matrix([0, 2**31, last], [2.0, 3, -5]),
        matrix([2**31 - 1, last - 1, last, 0], [100.0, 100, 7, -1]),
    )
    assert inner_products(u, v).tolist() == [[0, 0], [0, -37]]


def test_the_papers_three_dimensional_form():
    """q = |u| (1, i, i^2) and d = (w - C j^2, 2 C j, -C) give |u| (w - C (i - j)^2)."""
    u, v = (x.double() for x in matrices(0, 1000, 0.1))
    i, ceiling = torch.arange(1000.0).double().expand(4, -1), v.abs().max() + 1
    q = u.abs()[..., None] * torch.stack([i[:3] ** 0, i[:3], i[:3] ** 2], -1)
    d = torch.stack([v.abs() - ceiling * i**2, 2 * ceiling * i, -ceiling * i**0], -1)
    pad = torch.nn.functional.pad
    signs = {"q_sign": u.sign(), "d_sign": pad(v.sign(), (0, 1))}
    scores = lateops.signed_maxsim(
        q, pad(d, (0, 0, 0, 1)), u != 0, pad(v != 0, (0, 1), value=True), **signs
    )
    torch.testing.assert_close(scores, u @ v.T, rtol=0, atol=1e-7)


TERMS = st.integers(0, 11)
DOCUMENTS = st.lists(st.lists(st.integers(0, 3), min_size=12, max_size=12), min_size=1, max_size=4)


@given(st.lists(st.lists(st.sets(TERMS, max_size=4), max_size=4), max_size=3), DOCUMENTS)
def test_cnf_queries(queries, counts):
    has = torch.tensor(counts) > 1
    scores = sparse.score_clauses(sparse.encode_clauses(queries, 12), sparse.encode_documents(has))
    holds = [
        [all(any(row[t] for t in clause) for clause in query) for row in has] for query in queries
    ]
    assert [
        (row == len(query)).tolist() for row, query in zip(scores, queries, strict=True)
    ] == holds


@given(st.lists(st.dictionaries(TERMS, st.integers(1, 9), max_size=4), max_size=4), DOCUMENTS)
def test_weighted_clauses(query, counts):
    scores = sparse.score_clauses(
        sparse.encode_clauses([query], 12), sparse.encode_documents(counts)
    )
    best = lambda clause, row: max((w * row[t] for t, w in clause.items()), default=0)  # noqa: E731
    assert scores.tolist() == [[sum(best(clause, row) for clause in query) for row in counts]]


@pytest.mark.parametrize(
    "message, call",
    [
        ("x must be a real matrix", lambda: sparse.encode_queries(torch.ones(3))),
        ("not negative", lambda: sparse.encode_queries([[-1.0]], signed=False)),
        ("too large", lambda: sparse.encode_documents([[0, 0, 0, 0, 3e38]], signed=False)),
        ("up to 65535 tokens", lambda: sparse.encode_documents(torch.ones(1, 65535))),
        (r"1 to 2\^32", lambda: sparse.encode_clauses([], 2**32 + 1)),
        ("terms must be from 0 to 3", lambda: sparse.encode_clauses([[[4]]], 4)),
        ("must be positive", lambda: sparse.encode_clauses([[{0: -1}]], 4)),
    ],
)
def test_bad_input(message, call):
    with pytest.raises(ValueError, match=message):
        call()
