"""Approximate search: scan the sketches, and score only a shortlist from what is stored."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lateops.search.coding.tables import Part, Tables, with_most_centroids
from lateops.search.query import steps
from lateops.search.query.filters import Allowed
from lateops.search.query.scoring import Scorer
from lateops.search.query.selection import TopK, best_with_places
from lateops.search.sides import on_device, sent

# The first shortlist for k = 10 among 10,000 documents, and the powers of both that it grows with.
FIRST_SIZE, POWER_OF_K, POWER_OF_DOCUMENTS = 96, 0.8, 0.55
# If the best documents turn up late in a shortlist, more of them lie past its end. The best k, and
# at least WITNESSES, show that when more than LATE_SHARE of them were late.
WITNESSES, LATE_SHARE = 10, 0.04
# Where "late" begins, as a share of the shortlist, for a poor and for a good fit of the centroids.
# Large errors are common where many tokens lie far from theirs, and where a near tie flips a sign.
EARLIEST_LATE, LATEST_LATE, POOR_FIT, GOOD_FIT = 0.3, 0.6, 0.6, 0.75
WIDENING = 4  # the next shortlist is this many times as long
MOST_OF_ALL = 0.5  # a longer one would save less than the scan costs


def first_size(k: int, documents: int) -> int:
    for_k = (max(k, WITNESSES) / 10) ** POWER_OF_K
    for_documents = max(documents / 10_000, 1) ** POWER_OF_DOCUMENTS
    return max(math.ceil(FIRST_SIZE * for_k * for_documents), 2 * k)


def best_of_shortlist(
    parts: Sequence[Part], scorer: Scorer, k: int, allowed: Allowed, size: int
) -> tuple[TopK, np.ndarray]:
    """The best k of each query's shortlist, and the queries for which it seems too short."""
    latest = with_most_centroids(part.tables for part in parts)
    positions = _shortlisted(parts, latest, scorer, allowed, size)
    scores = _scores_of(parts, scorer, positions, allowed.starts)
    found, witnesses = best_with_places(scores, positions, k, max(k, WITNESSES))
    late = (witnesses >= _late_from(latest) * size).sum(1)
    return found, (late > LATE_SHARE * witnesses.shape[1]).nonzero()[0]


def _late_from(tables: Tables) -> float:
    fit = POOR_FIT if tables.encoding.signed else min(max(tables.fit, POOR_FIT), GOOD_FIT)
    return EARLIEST_LATE + (LATEST_LATE - EARLIEST_LATE) * (fit - POOR_FIT) / (GOOD_FIT - POOR_FIT)


def _shortlisted(
    parts: Sequence[Part], latest: Tables, scorer: Scorer, allowed: Allowed, size: int
) -> Tensor:
    """The sketches are scanned where they lie, since that costs less than moving them."""
    runs = [part.tables for part in parts]
    q, backend, device, mask = scorer.for_codes, scorer.backend, runs[0].device, allowed.mask()
    is_elsewhere = device != scorer.device
    found = steps.shortlist(
        "auto" if is_elsewhere else backend,
        on_device(q, device) if is_elsewhere else q,
        latest.centroid_directions,
        [tables.sketches for tables in runs],
        None if mask is None else sent(mask, device),
        size,
    )
    return found.to(scorer.device) if is_elsewhere else found


def _scores_of(
    parts: Sequence[Part], scorer: Scorer, positions: Tensor, starts: list[int]
) -> Tensor:
    """The scores of positions `[Nq, C]`. A part meets only the slots that can be its."""
    if len(parts) == 1:
        return scorer.scores(parts[0].tables, positions)
    positions, places = positions.sort()
    firsts, lasts = [0] * len(parts), [positions.shape[1]] * len(parts)
    if positions.is_cpu:  # elsewhere, looking would cost a wait
        firsts = np.searchsorted(positions.numpy().max(0), starts[:-1]).tolist()
        lasts = np.searchsorted(positions.numpy().min(0), starts[1:]).tolist()
    scores = torch.empty_like(positions, dtype=torch.float32)
    for part, start, first, last in zip(parts, starts, firsts, lasts, strict=False):
        if first < last and positions.is_cpu and scorer.q.rows.count == 1:
            scores[:, first:last] = scorer.scores(part.tables, positions[:, first:last] - start)
        elif first < last:
            scorer.fill(scores[:, first:last], part.tables, positions[:, first:last] - start)
    return torch.empty_like(scores).scatter_(1, places, scores)
