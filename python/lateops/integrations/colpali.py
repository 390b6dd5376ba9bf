"""Stand-ins for colpali-engine's ColBERT losses and `score_multi_vector`, with the same arguments.

Zero rows are padding. Unlike there, padding never beats a negative similarity, and adds nothing to
a smooth maximum.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from lateops import ops
from lateops.integrations.conventions import device_of, host_side, moved, nonzero_rows


def score_multi_vector(qs: Any, ps: Any, batch_size: int = 128, device: Any = None) -> Tensor:
    """`[queries, passages]` on the CPU. Passages move to `device` in batches of `batch_size`."""
    if not len(qs) or not len(ps):
        raise ValueError(f"qs and ps must not be empty, got {len(qs)} and {len(ps)}")
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def side(name: str, tokens: Any) -> tuple[Any, Any]:
        tokens, _ = moved((tokens, None), device)
        if isinstance(tokens, Tensor):
            return host_side(name, tokens, None)
        # Items cut from a padded batch still have its zero rows.
        return tokens, [nonzero_rows(item) for item in tokens]

    q, q_mask = side("qs", qs)
    step = len(ps) if device_of(ps).type == device.type else batch_size
    batches = (side("ps", ps[begin : begin + step]) for begin in range(0, len(ps), step))
    return torch.cat([ops.maxsim(q, d, q_mask, d_mask).float().cpu() for d, d_mask in batches], 1)


class _InBatchLoss(nn.Module):
    """`max_batch_size` and `norm_tol` are accepted and unused: there is no limit, and no check."""

    default_temperature = 0.02
    reduce_scores: Callable[[Tensor, Tensor], Tensor]  # given each row's positive column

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

    def scores(self, q: Tensor, d: Tensor) -> Tensor:
        options: Any = {"reduce": "mean" if self.normalize_scores else "sum"}
        if self.use_smooth_max:
            return ops.smooth_maxsim(
                q, d, nonzero_rows(q), nonzero_rows(d), temperature=self.tau, **options
            )
        return ops.maxsim(q, d, nonzero_rows(q), nonzero_rows(d), **options)

    def forward(self, query_embeddings: Tensor, doc_embeddings: Tensor, offset: int = 0) -> Tensor:
        """Query n's positive is document n + offset."""
        scores = self.scores(query_embeddings, doc_embeddings)
        rows, columns = (torch.arange(n, device=scores.device) for n in scores.shape)
        is_positive = rows[:, None] + offset == columns
        if self.pos_aware_negative_filtering:  # damps negatives that may be unlabelled positives
            suspect = (
                scores > self.filter_threshold * scores.diagonal(offset)[:, None]
            ) & ~is_positive
            scores = torch.where(suspect, scores * self.filter_factor, scores)
        return self.reduce_scores(scores / self.temperature, is_positive)


class ColbertLoss(_InBatchLoss):
    """Cross-entropy over the batch's documents."""

    @staticmethod
    def reduce_scores(scores: Tensor, is_positive: Tensor) -> Tensor:
        return cross_entropy(scores, is_positive.int().argmax(1))


class ColbertPairwiseCELoss(_InBatchLoss):
    """The positive against the batch's hardest negative."""

    default_temperature = 1.0

    @staticmethod
    def reduce_scores(scores: Tensor, is_positive: Tensor) -> Tensor:
        hardest = scores.masked_fill(is_positive, -torch.inf).max(1).values
        return softplus(hardest - scores.where(is_positive, 0).sum(1)).mean()


class ColbertSigmoidLoss(_InBatchLoss):
    """A logistic loss on every pair."""

    @staticmethod
    def reduce_scores(scores: Tensor, is_positive: Tensor) -> Tensor:
        return softplus(torch.where(is_positive, -scores, scores)).mean()


class _MinedNegativesLoss(nn.Module):
    """The positive against each of a query's own negatives, mixed with an in-batch loss."""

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
        q, in_batch, weight = query_embeddings, self.in_batch, self.in_batch_term_weight
        positives = doc_embeddings[offset : offset + len(q), None]
        margins = in_batch.scores(q, neg_doc_embeddings) - in_batch.scores(q, positives)
        loss = softplus(margins / in_batch.temperature).mean()
        return torch.lerp(loss, in_batch(q, doc_embeddings, offset), weight) if weight else loss


class ColbertNegativeCELoss(_MinedNegativesLoss):
    in_batch_type = ColbertLoss


class ColbertPairwiseNegativeCELoss(_MinedNegativesLoss):
    in_batch_type = ColbertPairwiseCELoss
