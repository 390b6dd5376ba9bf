"""Scorers for the `score_metric` of PyLate's losses, and an `Index` for its retriever.

Embeddings may be tensors, NumPy arrays or lists. With no mask, a tensor's zero rows are padding.
Scores are float32, and a document with no real token scores 0, as in PyLate. Unlike there, padding
never beats a negative similarity. `backend`, which picks among PyLate's own kernels, is accepted
and unused.
"""

from typing import Any

from torch import Tensor

from lateops import xtr
from lateops.integrations.conventions import (
    ALL_PAIRS,
    GROUPED,
    PAIRWISE,
    own_groups,
    score,
    xtr_sides,
)
from lateops.integrations.pylate_index import Index

__all__ = [
    "Index",
    "colbert_kd_scores",
    "colbert_scores",
    "colbert_scores_pairwise",
    "xtr_kd_scores",
    "xtr_scores",
]


def colbert_scores(
    queries_embeddings: Any,
    documents_embeddings: Any,
    queries_mask: Any = None,
    documents_mask: Any = None,
    backend: str | None = None,
) -> Tensor:
    """MaxSim of every query against every document, for the contrastive losses.

    Args:
        queries_embeddings: `[Q, Lq, D]`.
        documents_embeddings: `[B, Ld, D]`, or B groups of N documents, `[B, N, Ld, D]`.
        queries_mask, documents_mask: the same shapes without D, non-zero for real tokens.
        backend: unused.

    Returns:
        `[Q, B]`, or `[Q, B * N]`.

    Example:
        >>> from lateops.integrations.pylate import colbert_scores
        >>> colbert_scores([[[1, 0], [0, 1]]], [[[2, 0]], [[0, 0]]], documents_mask=[[1], [0]])
        tensor([[2., 0.]])
    """
    sides = (queries_embeddings, documents_embeddings, queries_mask, documents_mask)
    return score(*sides, ALL_PAIRS, empty_score=0.0)


def colbert_kd_scores(
    queries_embeddings: Any,
    documents_embeddings: Any,
    queries_mask: Any = None,
    documents_mask: Any = None,
    backend: str | None = None,
) -> Tensor:
    """MaxSim of each query against its own group of documents, for distillation.

    Args:
        queries_embeddings: `[B, Lq, D]`.
        documents_embeddings: `[B, N, Ld, D]`.
        queries_mask, documents_mask, backend: as in `colbert_scores`.

    Returns:
        `[B, N]`.

    Example:
        >>> from lateops.integrations.pylate import colbert_kd_scores
        >>> colbert_kd_scores([[[1, 0]]], [[[[3, 0]], [[2, 0]]]])
        tensor([[3., 2.]])
    """
    sides = (queries_embeddings, documents_embeddings, queries_mask, documents_mask)
    return score(*sides, GROUPED, empty_score=0.0)


def colbert_scores_pairwise(
    queries_embeddings: Any,
    documents_embeddings: Any,
    backend: str | None = None,
    *,
    queries_mask: Any = None,
    documents_mask: Any = None,
) -> Tensor:
    """MaxSim of query n against document n.

    Args:
        queries_embeddings: `[B, Lq, D]`, or a list of `[length, D]`.
        documents_embeddings: `[B, Ld, D]`, or such a list.
        backend, queries_mask, documents_mask: as in `colbert_scores`.

    Returns:
        `[B]`.

    Example:
        >>> from lateops.integrations.pylate import colbert_scores_pairwise
        >>> colbert_scores_pairwise([[[1, 0]], [[0, 1]]], [[[3, 0]], [[1, 1], [0, 2]]])
        tensor([3., 2.])
    """
    sides = (queries_embeddings, documents_embeddings, queries_mask, documents_mask)
    return score(*sides, PAIRWISE, empty_score=0.0)


def xtr_scores(
    queries_embeddings: Any,
    documents_embeddings: Any,
    queries_mask: Any = None,
    documents_mask: Any = None,
    *,
    k: int = 256,
    document_chunk_size: int | None = None,
) -> Tensor:
    """PyLate's XTR of every query against every document, for the contrastive losses.

    A document scores the mean of its positive retrieved terms, or 0 if it has none.

    Args:
        queries_embeddings, documents_embeddings, queries_mask, documents_mask: as in
            `colbert_scores`.
        k: how many of the batch's document tokens each query token retrieves. Set it with
            `functools.partial`.
        document_chunk_size: unused, since nothing here needs chunks.

    Returns:
        `[Q, B * N]`.

    Example:
        >>> from lateops.integrations.pylate import xtr_scores
        >>> xtr_scores([[[1, 0]]], [[[[3, 0]], [[2, 0]]]], k=1)
        tensor([[3., 0.]])
    """
    sides = xtr_sides(queries_embeddings, documents_embeddings, queries_mask, documents_mask)
    terms = xtr.retrieved_scores(*sides, top_k=k)[0].relu()
    return (terms.sum(-1) / terms.count_nonzero(-1).clamp(min=1)).float()


def xtr_kd_scores(
    queries_embeddings: Any,
    documents_embeddings: Any,
    queries_mask: Any = None,
    documents_mask: Any = None,
    *,
    k: int = 256,
    document_chunk_size: int | None = None,
) -> Tensor:
    """PyLate's XTR of each query against its own group. Tokens compete across all groups.

    Args:
        queries_embeddings, documents_embeddings, queries_mask, documents_mask, k,
            document_chunk_size: as in `xtr_scores`, with one group for each query.

    Returns:
        `[B, N]`.

    Example:
        >>> from lateops.integrations.pylate import xtr_kd_scores
        >>> xtr_kd_scores([[[1, 0]], [[1, 0]]], [[[[3, 0]]], [[[2, 0]]]], k=1)
        tensor([[3.],
                [0.]])
    """
    sides = (queries_embeddings, documents_embeddings, queries_mask, documents_mask)
    return own_groups(xtr_scores(*sides, k=k), len(documents_embeddings))
