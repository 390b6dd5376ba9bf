"""The best k: highest first, NaN before all, and equal scores by lowest id."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lateops._input.arguments import as_count

FEW_SCORES = 256  # which one sort orders faster than a selection and two short sorts do


class TopK(NamedTuple):
    values: Tensor
    ids: Tensor


def read_k(k: Any) -> int:
    return as_count("k", k)


def best_of(scores: Tensor, ids: Tensor, k: int) -> TopK:
    """`ids` is shaped like `scores`, or one row for all of them."""
    ids = ids.expand_as(scores)
    if scores.is_cpu and 0 < k < scores.shape[1] // 4:  # on a GPU the check would be a wait
        # torch.topk takes any of several equal scores, which matters only across the cut.
        top, columns = scores.topk(k + 1)
        if (top[:, k - 1] > top[:, k]).all():
            scores, ids = top, ids.gather(1, columns)
    ids, by_id = ids.sort()
    return _sorted(scores.gather(1, by_id), ids, k)


def best_in_order(scores: Tensor, ids: Tensor, k: int) -> TopK:
    """`best_of`, for ids that ascend."""
    if scores.is_cpu and scores.numel() > FEW_SCORES and k < scores.shape[1] // 4:
        return best_of(scores, ids, k)
    return _sorted(scores, ids, k)


def best_with_places(scores: Tensor, ids: Tensor, k: int, places: int) -> tuple[TopK, np.ndarray]:
    """`best_of` for ids shaped like the scores, and the columns of the best `places`."""
    if scores.is_cpu and len(scores) == 1:  # each torch call would cost more than this whole sort
        values, numbers = scores.numpy(), ids.numpy()
        order = np.lexsort((numbers, -values, values == values))[:, :places]
        top = order[:, :k]
        return TopK(torch.from_numpy(values.take(top)), torch.from_numpy(numbers.take(top))), order
    ids, columns = ids.sort()
    scores, by_score = scores.gather(1, columns).sort(descending=True, stable=True)
    found = TopK(scores.narrow_copy(1, 0, k), ids.gather(1, by_score[:, :k]))
    return found, columns.gather(1, by_score[:, :places]).cpu().numpy()


def _sorted(scores: Tensor, ids: Tensor, k: int) -> TopK:
    scores, order = scores.sort(descending=True, stable=True)
    if k < scores.shape[1]:
        scores, order = scores.narrow_copy(1, 0, k), order.narrow(1, 0, k)
    return TopK(scores, ids.gather(1, order) if ids.ndim == 2 else ids.take(order))


def merged(earlier: TopK | None, later: TopK, k: int) -> TopK:
    if earlier is None:
        return later
    values, ids = (torch.cat(pair, 1) for pair in zip(earlier, later, strict=True))
    return best_of(values, ids, k)
