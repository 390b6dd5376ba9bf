"""Sparse vectors and Boolean queries as token sets, which MaxSim then scores exactly.

Index i becomes its b-bit code c(i) in +-1. A query token is (c(i), 1) and a document token
(c(j), 1 - b), so their product is 1 - 2 Hamming(i, j): 1 for a match, and negative otherwise. Each
document also gets a zero vector, which wins when nothing matches. docs/sparse.md has the details.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lateops._core.limits import MAX_LENGTH
from lateops._core.padding import as_int64, offsets_of
from lateops._input.arguments import as_tensor, as_tokens
from lateops.ops import matches
from lateops.packed import Packed

MAX_VOCABULARY = 1 << 32


def encode_queries(x: Any, *, signed: bool = True) -> tuple[Packed, Tensor]:
    """Sparse vectors as queries, with one token for each non-zero.

    With documents from `encode_documents`, `signed_maxsim` gives the rows' inner products.

    Args:
        x: A dense or sparse `[N, V]` matrix, of torch, NumPy or SciPy.
        signed: Whether the entries go into the signs. If not, they go into the tokens, so that
            plain `maxsim` gives the inner products; they must then not be negative.

    Returns:
        `(tokens, signs)`: a `Packed` of N items, and `[T]`.

    Example:
        >>> import lateops
        >>> q, q_sign = lateops.sparse.encode_queries([[2.0, 0.0, -1.0]])
        >>> d, d_sign = lateops.sparse.encode_documents([[3.0, 5.0, 4.0]])
        >>> lateops.signed_maxsim(q, d, q_sign=q_sign, d_sign=d_sign)
        tensor([[2.]])
    """
    rows, terms, weights, (count, vocabulary) = _entries(x)
    return _assemble(rows, _tokens(terms, vocabulary, False), weights, count, signed)


def encode_documents(x: Any, *, signed: bool = True) -> tuple[Packed, Tensor]:
    """Sparse vectors as documents: a token for each non-zero, and then the zero vector.

    Args:
        x: A dense or sparse `[N, V]` matrix, with the V of the queries.
        signed: As in `encode_queries`, and the same as there.

    Returns:
        `(tokens, signs)`: a `Packed` of N items, and `[T]`.

    Example:
        >>> import lateops
        >>> lateops.sparse.encode_documents([[3.0, 0.0, 4.0]])[1]
        tensor([3., 4., 0.])
    """
    rows, terms, weights, (count, vocabulary) = _entries(x)
    tokens = torch.nn.functional.pad(_tokens(terms, vocabulary, True), (0, 0, 0, count))
    weights = torch.nn.functional.pad(weights, (0, count))
    rows, order = torch.cat([rows, torch.arange(count, device=rows.device)]).sort(stable=True)
    return _assemble(rows, tokens[order], weights[order], count, signed)


def _entries(x: Any) -> tuple[Tensor, Tensor, Tensor, torch.Size]:
    """Rows, columns and values of the non-zeros, row by row."""
    if hasattr(x, "tocoo"):  # SciPy's
        x = x.tocoo()
        indices = torch.stack([as_tensor("x", axis).long() for axis in (x.row, x.col)])
        x = torch.sparse_coo_tensor(indices, as_tensor("x", x.data), x.shape, check_invariants=True)
    x = x if isinstance(x, Tensor) and x.layout is not torch.strided else as_tokens("x", x)
    if x.ndim != 2 or x.is_complex():
        raise ValueError(f"x must be a real matrix [N, V], got {x.dtype} {list(x.shape)}")
    x = x.to_sparse_coo().coalesce()
    (rows, columns), weights = x.indices(), x.values()
    return rows, columns, weights if weights.is_floating_point() else weights.float(), x.shape


def _tokens(terms: Tensor, vocabulary: int, for_documents: bool) -> Tensor:
    if not 1 <= vocabulary <= MAX_VOCABULARY:
        raise ValueError(f"the vocabulary must have 1 to 2^32 terms, got {vocabulary}")
    bits = max((vocabulary - 1).bit_length(), 1)
    codes = (terms[:, None] >> torch.arange(bits, device=terms.device) & 1).to(torch.int8) * 2 - 1
    return torch.nn.functional.pad(codes, (0, 1), value=1 - bits if for_documents else 1)


def _assemble(
    rows: Tensor, tokens: Tensor, weights: Tensor, count: int, signed: bool
) -> tuple[Packed, Tensor]:
    if signed:
        tokens = tokens.to(weights.dtype)
    else:
        if (weights < 0).any():
            raise ValueError(
                "signed=False needs entries that are not negative; MaxSim has no signs"
            )
        # The last column is up to 31 times an entry, which 16 bits would round or overflow.
        tokens = tokens * weights.to(torch.promote_types(weights.dtype, torch.float32))[:, None]
        if (tokens.isinf().any(1) & weights.isfinite()).any():
            raise ValueError(f"an entry of x is too large for signed=False in {tokens.dtype}")
        weights = torch.ones_like(weights)
    packed = Packed(tokens, torch.searchsorted(rows, torch.arange(count + 1, device=rows.device)))
    if packed.max_length > MAX_LENGTH:
        raise ValueError(f"a row of x may make up to {MAX_LENGTH} tokens, got {packed.max_length}")
    return packed, weights


class Clauses(NamedTuple):
    """Queries that are sums of OR clauses.

    Attributes:
        terms: Each query's tokens, one for each term.
        weight: `[Nq, most terms]`, each term's weight.
        clause: `[Nq, most terms]`, the number of each term's clause.
    """

    terms: Packed
    weight: Tensor
    clause: Tensor


def encode_clauses(
    queries: Sequence[Sequence[Mapping[int, float] | Iterable[int]]], vocabulary: int
) -> Clauses:
    """Boolean queries, each an AND of OR clauses, for `score_clauses`.

    Args:
        queries: For each query, its clauses. A clause is a list of terms, or a dict from terms to
            positive weights.
        vocabulary: V, the number of terms.

    Returns:
        The queries' tokens, with each one's weight and clause.

    Example:
        >>> import lateops
        >>> len(lateops.sparse.encode_clauses([[[0, 1], [2]]], vocabulary=3).terms)
        1
    """
    terms: list[int] = []
    weights, numbers, lengths = [], [], []
    for query in queries:
        before = len(terms)
        for number, clause in enumerate(query):
            weighted = clause if isinstance(clause, Mapping) else dict.fromkeys(clause, 1.0)
            terms += list(map(int, weighted))
            weights += list(map(float, weighted.values()))
            numbers += [number] * len(weighted)
        lengths.append(len(terms) - before)
    if terms and not 0 <= min(terms) <= max(terms) < vocabulary:
        raise ValueError(
            f"terms must be from 0 to {vocabulary - 1}, got {min(terms)} to {max(terms)}"
        )
    if not all(weight > 0 for weight in weights):
        raise ValueError(f"a clause's weights must be positive, got {min(weights)}")
    tokens = _tokens(torch.tensor(terms, dtype=torch.int64), vocabulary, False).float()
    packed = Packed(tokens, offsets_of(lengths), max(lengths, default=0))
    real = torch.arange(packed.max_length) < as_int64([0, *lengths])[1:, None]
    weight = torch.zeros(real.shape, dtype=torch.float64)
    clause = torch.zeros(real.shape, dtype=torch.int64)
    weight[real], clause[real] = weight.new_tensor(weights), clause.new_tensor(numbers)
    return Clauses(packed, weight, clause)


def score_clauses(clauses: Clauses, documents: tuple[Packed, Tensor]) -> Tensor:
    """The sum over clauses of the largest term weight times the document's entry.

    With weights and entries of 1 this counts satisfied clauses, so a query holds where it counts
    them all.

    Args:
        clauses: What `encode_clauses` gave.
        documents: What `encode_documents` gave, for entries that are not negative.

    Returns:
        Scores `[Nq, Nd]`.

    Example:
        >>> from lateops import sparse
        >>> query = sparse.encode_clauses([[[0, 1], [2]]], vocabulary=3)
        >>> sparse.score_clauses(query, sparse.encode_documents([[0, 1, 1], [1, 1, 0]]))
        tensor([[2., 1.]])
    """
    tokens, entries = documents
    if (entries < 0).any():
        raise ValueError("clauses score documents whose entries are not negative")
    similarity, index = matches(clauses.terms.to(tokens.values), tokens)
    found = similarity * entries[tokens.offsets[:-1, None] + index.clamp(min=0)]
    values = found * clauses.weight.to(found)[:, None]
    clause = clauses.clause.to(values.device)[:, None].expand_as(values)
    count = int(clauses.clause.max()) + 1 if clauses.clause.numel() else 0
    return (
        values.new_zeros(*values.shape[:2], count).scatter_reduce(2, clause, values, "amax").sum(2)
    )
