"""Scorers for sentence-transformers' losses and evaluators, and a model with Signed MaxSim.

Embeddings may be tensors, NumPy arrays or lists. With no mask, a tensor's zero rows are padding.
Scores are float32. `chunk_elements` is accepted and unused, since nothing here needs chunks.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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
from lateops.integrations.signed_tokens import split_signs

if TYPE_CHECKING:
    from lateops.integrations.host_kernels import kernel_config
    from lateops.integrations.signed_encoder import HeadFirst, SignedMultiVectorEncoder

__all__ = [
    "HeadFirst",
    "SignedMultiVectorEncoder",
    "colbert_kd_scores",
    "colbert_scores",
    "colbert_scores_pairwise",
    "kernel_config",
    "maxsim",
    "split_signs",
    "xtr_kd_scores",
    "xtr_scores",
]

# These import the host, and need a recent one. The scorers need none.
_MODULE_OF = {
    "HeadFirst": "signed_encoder",
    "SignedMultiVectorEncoder": "signed_encoder",
    "kernel_config": "host_kernels",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"lateops.integrations.{_MODULE_OF[name]}"), name)


def colbert_scores(
    queries_embeddings: Any,
    documents_embeddings: Any,
    queries_mask: Any = None,
    documents_mask: Any = None,
    chunk_elements: int | None = None,
    length_normalize: bool = False,
) -> Tensor:
    """MaxSim of every query against every document: the contrastive losses' `similarity_fct`.

    Args:
        queries_embeddings: `[Q, Lq, D]`.
        documents_embeddings: `[B, N, Ld, D]`, which is B groups of N documents.
        queries_mask: `[Q, Lq]`, non-zero for real tokens.
        documents_mask: `[B, N, Ld]`, likewise. A document with no real token scores -1e9.
        chunk_elements: unused.
        length_normalize: whether to divide by each query's number of real tokens.

    Returns:
        `[Q, B * N]`, group after group.

    Example:
        >>> import torch
        >>> from lateops.integrations.sentence_transformers import colbert_scores
        >>> colbert_scores(torch.ones(1, 3, 8), torch.ones(2, 1, 5, 8))
        tensor([[24., 24.]])
    """
    sides = (queries_embeddings, documents_embeddings, queries_mask, documents_mask)
    return score(*sides, ALL_PAIRS, mean=length_normalize)


def colbert_kd_scores(
    queries_embeddings: Any,
    documents_embeddings: Any,
    queries_mask: Any = None,
    documents_mask: Any = None,
    chunk_elements: int | None = None,
    length_normalize: bool = False,
) -> Tensor:
    """MaxSim of each query against its own group: the distillation loss's `similarity_fct`.

    Args:
        queries_embeddings: `[B, Lq, D]`.
        documents_embeddings: `[B, N, Ld, D]`.
        queries_mask, documents_mask, chunk_elements, length_normalize: as in `colbert_scores`.

    Returns:
        `[B, N]`.

    Example:
        >>> import torch
        >>> from lateops.integrations.sentence_transformers import colbert_kd_scores
        >>> colbert_kd_scores(torch.ones(2, 3, 8), torch.ones(2, 4, 5, 8)).shape
        torch.Size([2, 4])
    """
    sides = (queries_embeddings, documents_embeddings, queries_mask, documents_mask)
    return score(*sides, GROUPED, mean=length_normalize)


def colbert_scores_pairwise(
    queries_embeddings: Any,
    documents_embeddings: Any,
    queries_mask: Any = None,
    documents_mask: Any = None,
    chunk_elements: int | None = None,
    length_normalize: bool = False,
) -> Tensor:
    """MaxSim of query n against document n: the margin loss's `similarity_fct`.

    Args:
        queries_embeddings: `[B, Lq, D]`, or a list of `[length, D]`.
        documents_embeddings: `[B, Ld, D]`, or such a list.
        queries_mask, documents_mask, chunk_elements, length_normalize: as in `colbert_scores`.

    Returns:
        `[B]`.

    Example:
        >>> import torch
        >>> from lateops.integrations.sentence_transformers import colbert_scores_pairwise
        >>> colbert_scores_pairwise(torch.ones(2, 3, 8), torch.ones(2, 5, 8))
        tensor([24., 24.])
    """
    sides = (queries_embeddings, documents_embeddings, queries_mask, documents_mask)
    return score(*sides, PAIRWISE, mean=length_normalize)


def maxsim(
    a: Any,
    b: Any,
    a_mask: Any = None,
    b_mask: Any = None,
    chunk_elements: int | None = None,
    length_normalize: bool = False,
    device: Any = None,
) -> Tensor:
    """MaxSim of every query against every document, for an evaluator's `score_functions`.

    Args:
        a: queries: a list of `[length, D]`, a padded `[Nq, Lq, D]`, or one query.
        b: documents, in the same forms.
        a_mask, b_mask: `[N, longest]`, or a list with each item's mask.
        chunk_elements, length_normalize: as in `colbert_scores`.
        device: where to compute. By default that is where the documents are.

    Returns:
        `[Nq, Nd]`, on the documents' device.

    Example:
        >>> from lateops.integrations.sentence_transformers import maxsim
        >>> maxsim([[[1, 0], [0, 1]]], [[[2, 0]], [[1, 1], [0, 3]]])
        tensor([[2., 4.]])
    """
    return score(a, b, a_mask, b_mask, ALL_PAIRS, mean=length_normalize, device=device)


def xtr_scores(
    queries_embeddings: Any,
    documents_embeddings: Any,
    queries_mask: Any = None,
    documents_mask: Any = None,
    top_k: int = 256,
    chunk_elements: int | None = None,
) -> Tensor:
    """XTR of every query against every document, for the contrastive losses.

    A document's sum is divided by the number of query tokens that retrieved one of its tokens.

    Args:
        queries_embeddings, documents_embeddings, queries_mask, documents_mask, chunk_elements: as
            in `colbert_scores`.
        top_k: how many of the batch's document tokens each query token retrieves. Set it with
            `functools.partial`.

    Returns:
        `[Q, B * N]`.

    Example:
        >>> from lateops.integrations.sentence_transformers import xtr_scores
        >>> xtr_scores([[[1, 0]]], [[[[3, 0]], [[2, 0]]]], top_k=1)
        tensor([[3., 0.]])
    """
    sides = xtr_sides(queries_embeddings, documents_embeddings, queries_mask, documents_mask)
    return xtr.xtr_maxsim(*sides, top_k=top_k).float()


def xtr_kd_scores(
    queries_embeddings: Any,
    documents_embeddings: Any,
    queries_mask: Any = None,
    documents_mask: Any = None,
    top_k: int = 256,
    chunk_elements: int | None = None,
) -> Tensor:
    """XTR of each query against its own group, for distillation. Tokens compete across all groups.

    Args:
        queries_embeddings, documents_embeddings, queries_mask, documents_mask, top_k,
            chunk_elements: as in `xtr_scores`, with one group for each query.

    Returns:
        `[B, N]`.

    Example:
        >>> from lateops.integrations.sentence_transformers import xtr_kd_scores
        >>> xtr_kd_scores([[[1, 0]], [[1, 0]]], [[[[3, 0]]], [[[2, 0]]]], top_k=1)
        tensor([[3.],
                [0.]])
    """
    sides = (queries_embeddings, documents_embeddings, queries_mask, documents_mask)
    return own_groups(xtr_scores(*sides, top_k), len(documents_embeddings))
