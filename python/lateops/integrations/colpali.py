"""Stand-ins for colpali-engine's ColBERT losses and `score_multi_vector`, with the same arguments.

Zero rows are padding, and a page with no other row scores as it does in colpali-engine. Unlike
there, padding never beats a negative similarity, and adds nothing to a smooth maximum.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from lateops import ops
from lateops.integrations.conventions import device_of, host_side, nonzero_rows


def score_multi_vector(qs: Any, ps: Any, batch_size: int = 128, device: Any = None) -> Tensor:
    """MaxSim of every query against every passage.

    Args:
        qs: queries: a list of `[length, D]`, or a padded `[Nq, Lq, D]`.
        ps: passages, in the same forms.
        batch_size: how many passages are moved to `device` at a time, if they are not there.
        device: where to compute. By default that is the GPU, if there is one.

    Returns:
        Float32 scores `[Nq, Np]`, on the CPU.

    Example:
        >>> import torch
        >>> from lateops.integrations.colpali import score_multi_vector
        >>> score_multi_vector([torch.ones(3, 8)], [torch.ones(5, 8), torch.zeros(2, 8)])
        tensor([[24.,  0.]])
    """
    if not len(qs) or not len(ps):
        raise ValueError(f"qs and ps must not be empty, got {len(qs)} and {len(ps)}")
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    q = host_side("qs", qs, None, padded_items=True).to(device)
    step, scores = len(ps) if device_of(ps).type == device.type else batch_size, []
    for begin in range(0, len(ps), step):
        d = host_side("ps", ps[begin : begin + step], None, padded_items=True).to(device)
        scores.append(ops.maxsim(q.tokens, d.tokens, q.mask, d.mask, empty_score=0.0).cpu())
    return torch.cat(scores, 1).float()


class _InBatchLoss(nn.Module):
    default_temperature = 0.02
    _reduce: Callable[[Tensor, Tensor], Tensor]  # given which scores are the positives'

    def __init__(
        self,
        temperature: float | None = None,
        normalize_scores: bool = True,
        use_smooth_max: bool = False,
        pos_aware_negative_filtering: bool = False,
        max_batch_size: int = 1024,
        tau: float = 0.1,
        norm_tol: float = 1e-3,
        filter_threshold: float = 0.95,
        filter_factor: float = 0.5,
    ) -> None:
        super().__init__()
        self.temperature = self.default_temperature if temperature is None else temperature
        self.normalize_scores, self.use_smooth_max, self.tau = normalize_scores, use_smooth_max, tau
        self.pos_aware_negative_filtering = pos_aware_negative_filtering
        self.filter_threshold, self.filter_factor = filter_threshold, filter_factor

    def _scores(self, q: Tensor, d: Tensor) -> Tensor:
        q_mask = nonzero_rows(q)
        sides = (q, d, q_mask, nonzero_rows(d))
        if self.use_smooth_max:
            of_zeros = q.shape[1] * self.tau * math.log(max(d.shape[-2], 1))
            scores = ops.smooth_maxsim(*sides, temperature=self.tau, empty_score=of_zeros)
        else:
            scores = ops.maxsim(*sides, empty_score=0.0)
        return scores / q_mask.sum(1, True).clamp(min=1) if self.normalize_scores else scores

    def forward(self, query_embeddings: Tensor, doc_embeddings: Tensor, offset: int = 0) -> Tensor:
        """The mean loss of a batch.

        Args:
            query_embeddings: `[B, Lq, D]`.
            doc_embeddings: `[Nd, Ld, D]`.
            offset: query n's positive is document n + offset.

        Example:
            >>> import torch
            >>> from lateops.integrations.colpali import ColbertLoss
            >>> ColbertLoss()(torch.ones(2, 3, 8), torch.ones(4, 5, 8), offset=2)
            tensor(1.3863)
        """
        return self._loss(self._scores(query_embeddings, doc_embeddings), offset)

    def _loss(self, scores: Tensor, offset: int) -> Tensor:
        rows, columns = (torch.arange(n, device=scores.device) for n in scores.shape)
        is_positive = rows[:, None] + offset == columns
        if self.pos_aware_negative_filtering:  # damps negatives that may be unlabelled positives
            suspect = (
                scores > self.filter_threshold * scores.diagonal(offset)[:, None]
            ) & ~is_positive
            scores = torch.where(suspect, scores * self.filter_factor, scores)
        return self._reduce(scores / self.temperature, is_positive)


class ColbertLoss(_InBatchLoss):
    """Cross-entropy over the batch's documents.

    Args:
        temperature: divides the scores. By default it is 0.02.
        normalize_scores: whether to divide by each query's number of real tokens.
        use_smooth_max, tau: whether to take a soft maximum, and at which temperature.
        pos_aware_negative_filtering, filter_threshold, filter_factor: whether to multiply by the
            factor those negatives that score more than the threshold times their query's positive.
        max_batch_size, norm_tol: unused, since there is no limit and no check.

    Example:
        >>> import torch
        >>> from lateops.integrations.colpali import ColbertLoss
        >>> ColbertLoss()(torch.ones(2, 3, 8), torch.ones(2, 5, 8))
        tensor(0.6931)
    """

    @staticmethod
    def _reduce(scores: Tensor, is_positive: Tensor) -> Tensor:
        return cross_entropy(scores, is_positive.int().argmax(1))


class ColbertPairwiseCELoss(_InBatchLoss):
    """The positive against the batch's hardest negative.

    Args:
        temperature: divides the scores. By default it is 1.
        normalize_scores, use_smooth_max, tau, pos_aware_negative_filtering, filter_threshold,
            filter_factor, max_batch_size, norm_tol: as in `ColbertLoss`.

    Example:
        >>> import torch
        >>> from lateops.integrations.colpali import ColbertPairwiseCELoss
        >>> ColbertPairwiseCELoss()(torch.ones(2, 3, 8), torch.ones(2, 5, 8))
        tensor(0.6931)
    """

    default_temperature = 1.0

    @staticmethod
    def _reduce(scores: Tensor, is_positive: Tensor) -> Tensor:
        hardest = scores.masked_fill(is_positive, -torch.inf).max(1).values
        return softplus(hardest - scores.where(is_positive, 0).sum(1)).mean()


class ColbertSigmoidLoss(_InBatchLoss):
    """A logistic loss on every pair of a query and a document.

    Args:
        temperature: divides the scores. By default it is 0.02.
        normalize_scores, use_smooth_max, tau, pos_aware_negative_filtering, filter_threshold,
            filter_factor, max_batch_size, norm_tol: as in `ColbertLoss`.

    Example:
        >>> import torch
        >>> from lateops.integrations.colpali import ColbertSigmoidLoss
        >>> ColbertSigmoidLoss()(torch.ones(2, 3, 8), torch.ones(2, 5, 8))
        tensor(200.)
    """

    @staticmethod
    def _reduce(scores: Tensor, is_positive: Tensor) -> Tensor:
        return softplus(torch.where(is_positive, -scores, scores)).mean()


class _MinedNegativesLoss(nn.Module):
    in_batch_type: type[_InBatchLoss]

    def __init__(
        self,
        temperature: float = 0.02,
        normalize_scores: bool = True,
        use_smooth_max: bool = False,
        pos_aware_negative_filtering: bool = False,
        in_batch_term_weight: float = 0.5,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__()
        if not 0 <= in_batch_term_weight <= 1:
            raise ValueError(
                f"in_batch_term_weight must be from 0 to 1, got {in_batch_term_weight}"
            )
        shared = (temperature, normalize_scores, use_smooth_max, pos_aware_negative_filtering)
        self.in_batch = self.in_batch_type(*shared, *args, **options)
        self.in_batch_term_weight = in_batch_term_weight

    def forward(
        self,
        query_embeddings: Tensor,
        doc_embeddings: Tensor,
        neg_doc_embeddings: Tensor,
        offset: int = 0,
    ) -> Tensor:
        """The mean loss of a batch.

        Args:
            query_embeddings: `[B, Lq, D]`.
            doc_embeddings: `[Nd, Ld, D]`.
            neg_doc_embeddings: each query's own N negatives, `[B, N, Ld, D]`.
            offset: query n's positive is document n + offset.

        Example:
            >>> import torch
            >>> from lateops.integrations.colpali import ColbertNegativeCELoss
            >>> loss = ColbertNegativeCELoss(in_batch_term_weight=0)
            >>> loss(torch.ones(2, 3, 8), torch.ones(4, 5, 8), torch.ones(2, 7, 5, 8), offset=2)
            tensor(0.6931)
        """
        q, in_batch, weight = query_embeddings, self.in_batch, self.in_batch_term_weight
        if weight:
            scores = in_batch._scores(q, doc_embeddings)
            positives = scores.diagonal(offset)[:, None]
        else:
            positives = in_batch._scores(q, doc_embeddings[offset : offset + len(q), None])
        margins = in_batch._scores(q, neg_doc_embeddings) - positives
        loss = softplus(margins / in_batch.temperature).mean()
        return torch.lerp(loss, in_batch._loss(scores, offset), weight) if weight else loss


class ColbertNegativeCELoss(_MinedNegativesLoss):
    """The positive against each of a query's own negatives, mixed with `ColbertLoss`.

    Args:
        temperature, normalize_scores, use_smooth_max, pos_aware_negative_filtering: as in
            `ColbertLoss`.
        in_batch_term_weight: the in-batch loss's share of the whole, from 0 to 1.
        *args, **options: the other arguments of `ColbertLoss`.

    Example:
        >>> import torch
        >>> from lateops.integrations.colpali import ColbertNegativeCELoss
        >>> q, d = torch.ones(2, 3, 8), torch.ones(2, 5, 8)
        >>> ColbertNegativeCELoss()(q, d, d[:, None])
        tensor(0.6931)
    """

    in_batch_type = ColbertLoss


class ColbertPairwiseNegativeCELoss(_MinedNegativesLoss):
    """The positive against each of a query's own negatives, mixed with `ColbertPairwiseCELoss`.

    Args:
        temperature, normalize_scores, use_smooth_max, pos_aware_negative_filtering: as in
            `ColbertLoss`.
        in_batch_term_weight: the in-batch loss's share of the whole, from 0 to 1.
        *args, **options: the other arguments of `ColbertLoss`.

    Example:
        >>> import torch
        >>> from lateops.integrations.colpali import ColbertPairwiseNegativeCELoss
        >>> q, d = torch.ones(2, 3, 8), torch.ones(2, 5, 8)
        >>> ColbertPairwiseNegativeCELoss()(q, d, d[:, None])
        tensor(0.6931)
    """

    in_batch_type = ColbertPairwiseCELoss
