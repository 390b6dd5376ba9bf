"""The best k: highest first, NaN before all, and equal scores by lowest id."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class TopK(NamedTuple):
    values: Tensor
    ids: Tensor


def read_k(k: Any) -> int:
    if not hasattr(k, "__index__"):
        raise TypeError(f"k must be an int, got {type(k).__name__}")
    if k < 0:
        raise ValueError(f"k must not be negative, got {k}")
    return operator.index(k)


def best_of(scores: Tensor, ids: Tensor, k: int) -> TopK:
    """`ids` is shaped like `scores`, or one row for all of them."""
    ids = ids.expand_as(scores)
    if 0 < k < scores.shape[1] // 4:
        # torch.topk takes any of several equal scores, which matters only across the cut.
        top, columns = scores.topk(k + 1)
        if (top[:, k - 1] > top[:, k]).all():
            scores, ids = top, ids.gather(1, columns)
    ids, by_id = ids.sort()
    scores, by_score = scores.gather(1, by_id).sort(descending=True, stable=True)
    return TopK(scores[:, :k].contiguous(), ids.gather(1, by_score[:, :k]))


def merged(earlier: TopK | None, later: TopK, k: int) -> TopK:
    if earlier is None:
        return later
    values, ids = (torch.cat(pair, 1) for pair in zip(earlier, later, strict=True))
    return best_of(values, ids, k)
