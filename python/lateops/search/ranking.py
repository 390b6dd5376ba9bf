"""The best k documents of a corpus's parts. Positions count through the parts, removed ones too."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops._core.dispatch import run
from lateops._core.padding import padded, real_tokens
from lateops._core.parts import sliced
from lateops._core.problem import Side
from lateops._input.arguments import as_count
from lateops.search import steps
from lateops.search.filters import Allowed
from lateops.search.queries import on_device
from lateops.search.scoring import Scorer
from lateops.search.selection import TopK, best_in_order, merged
from lateops.search.tables import Encoding, Part, Tables, with_most_centroids

CHUNKS_UNSCANNED = 3  # after a scan that did not pay
# Below this many tokens in all pairs, scoring them costs less than the calls that would prune them.
FEWEST_TO_PRUNE = 1 << 14

Filter = np.ndarray | Sequence[np.ndarray] | None


def default_shortlist(k: int, documents: int) -> int:
    """How many documents the centroids' scan passes on. docs/search.md has the measured recalls."""
    return math.ceil(128 * (k / 10) ** 0.75 * max(documents / 10_000, 1) ** 0.5) + k


def best(
    parts: Sequence[Part],
    q: Side,
    k: int,
    *,
    include: Filter = None,
    exclude: Filter = None,
    shortlist: Any = None,
    with_empty: bool = False,
    backend: str = "auto",
) -> TopK:
    """`[Nq, at most k]`, best first. Where filters differ by query, -1 fills the shorter rows.

    A filter is sorted distinct positions, or a list with those of each query. `include` holds no
    removed document. Documents without tokens count only `with_empty`, at the ops' empty score.
    """
    if shortlist is not None:
        shortlist = as_count("shortlist", shortlist, 1)
        if parts and not parts[0].tables.encoding.centroids:
            raise ValueError(
                "shortlist needs a corpus with centroids; build it with centroids=True"
            )
    filters: tuple[Any, ...] = include, exclude
    if isinstance(include, (list, tuple)) or isinstance(exclude, (list, tuple)):
        rows = []
        for n in range(q.rows.count):
            own = [f[n] if isinstance(f, (list, tuple)) else f for f in filters]
            allowed = Allowed(parts, own[0], own[1], with_empty)
            rows.append(_best(parts, sliced(q, n, n + 1), k, allowed, shortlist, backend))
        return _stacked(rows, q)
    return _best(parts, q, k, Allowed(parts, *filters, with_empty), shortlist, backend)  # type: ignore[call-arg]


def _stacked(rows: list[TopK], q: Side) -> TopK:
    found = _unfilled(q, max((row.ids.shape[1] for row in rows), default=0), rows)
    for n, (values, ids) in enumerate(rows):
        found.values[n, : ids.shape[1]], found.ids[n, : ids.shape[1]] = values[0], ids[0]
    return found


def _unfilled(q: Side, width: int, like: Sequence[TopK] = ()) -> TopK:
    is_double = any(row.values.dtype is torch.float64 for row in like)
    ids = q.values.new_full((q.rows.count, width), -1, dtype=torch.int64)
    dtype = torch.float64 if is_double else torch.float32
    return TopK(torch.full_like(ids, -torch.inf, dtype=dtype), ids)


def _best(
    parts: Sequence[Part], q: Side, k: int, allowed: Allowed, shortlist: int | None, backend: str
) -> TopK:
    if not (k and allowed.count and q.rows.count):
        return _unfilled(q, min(k, allowed.count))
    encoding = parts[0].tables.encoding
    scorer = Scorer(q, encoding, backend)
    size = _shortlist_size(encoding, k, allowed.count, shortlist)
    if size >= allowed.count or allowed.total >> 32:  # the scan counts in 32 bits
        return _best_of_all(parts, scorer, k, allowed)
    positions = _shortlisted(parts, scorer, allowed, size).sort().values
    if len(parts) == 1:
        return best_in_order(scorer.scores(parts[0].tables, positions), positions, k)
    return best_in_order(_scores_in_order(parts, scorer, positions, allowed.starts), positions, k)


def _shortlist_size(encoding: Encoding, k: int, documents: int, asked: int | None) -> int:
    if asked is not None:
        return max(asked, k)
    if encoding.centroids and not encoding.is_exact:
        return default_shortlist(k, documents)
    return documents


def _best_of_all(parts: Sequence[Part], scorer: Scorer, k: int, allowed: Allowed) -> TopK:
    found, unscanned = None, 0
    for n, (tables, _) in enumerate(parts):
        own = allowed.of_part(n)
        if not len(own):
            continue
        columns = own if isinstance(own, range) else torch.from_numpy(own).to(scorer.device)
        for chunk in scorer.chunks(tables, columns):
            top = None
            if unscanned:
                unscanned -= 1
            elif _is_worth_pruning(scorer, tables, len(chunk), k):
                top = steps.prune(scorer, tables, chunk, k, None if found is None else found.values)
                unscanned = CHUNKS_UNSCANNED if top is None else 0
            if top is None:
                top = best_in_order(scorer.scores(tables, chunk), scorer.positions(chunk), k)
            start = allowed.starts[n]
            found = merged(found, TopK(top.values, top.ids + start) if start else top, k)
    assert found is not None
    return found


def _is_worth_pruning(scorer: Scorer, tables: Tables, documents: int, k: int) -> bool:
    if not (scorer.encoding.is_exact and scorer.is_fused and 4 * k < documents):
        return False
    tokens = scorer.q.rows.count * documents * tables.tokens / len(tables)
    return tokens >= FEWEST_TO_PRUNE and scorer.scanner.backend is not None


def _shortlisted(parts: Sequence[Part], scorer: Scorer, allowed: Allowed, size: int) -> Tensor:
    """The sketches are scanned where they lie, since that costs less than moving them."""
    runs = [part.tables for part in parts]
    q, backend, device, mask = scorer.for_codes, scorer.backend, runs[0].device, allowed.mask()
    is_elsewhere = device != scorer.device
    found = steps.shortlist(
        "auto" if is_elsewhere else backend,
        on_device(q, device) if is_elsewhere else q,
        with_most_centroids(runs).centroid_directions,
        [tables.sketches for tables in runs],
        None if mask is None else torch.from_numpy(mask).to(device),
        size,
    )
    return found.to(scorer.device) if is_elsewhere else found


def _scores_in_order(
    parts: Sequence[Part], scorer: Scorer, positions: Tensor, starts: list[int]
) -> Tensor:
    """The scores of ascending positions `[Nq, C]`. A part meets only the slots that can be its."""
    on_host = positions.cpu().numpy()
    firsts = np.searchsorted(on_host.max(0), starts[:-1]).tolist()
    lasts = np.searchsorted(on_host.min(0), starts[1:]).tolist()
    scores = torch.empty_like(positions, dtype=torch.float32)
    for part, start, first, last in zip(parts, starts, firsts, lasts, strict=False):
        if first < last and len(on_host) == 1:
            scores[:, first:last] = scorer.scores(part.tables, positions[:, first:last] - start)
        elif first < last:
            _fill(scores[:, first:last], scorer, part.tables, positions[:, first:last] - start)
    return scores


def _fill(scores: Tensor, scorer: Scorer, tables: Tables, positions: Tensor) -> None:
    """Overwrites the scores of those positions that lie within the tables."""
    inside = (positions >= 0) & (positions < len(tables))
    scores.copy_(scorer.scores(tables, positions.where(inside, -1)).where(inside, scores))


def candidate_scores(parts: Sequence[Part], q: Side, positions: Tensor, backend: str) -> Tensor:
    """The scores of any positions `[Nq, C]`, removed or not. Position -1 gets the empty score."""
    scorer, first = Scorer(q, parts[0].tables.encoding, backend), parts[0].tables
    scores, start = scorer.scores(first, positions.where(positions < len(first), -1)), len(first)
    for tables, _ in parts[1:]:
        _fill(scores, scorer, tables, positions - start)
        start += len(tables)
    return scores


def terms(tables: Tables, q: Side, position: int, backend: str) -> tuple[Tensor, Tensor]:
    """Each query token's term in one document's score, and the token that it matched, or -1."""
    problem = Scorer(q, tables.encoding, backend).problem(tables, range(position, position + 1))
    found = run(problem._replace(per_token=True), backend)
    values, winners = found.token_values[:, 0], (found.winners[:, 0].long() + 1) % 65536 - 1
    if q.weight is not None:
        values = values * padded(q.rows, q.weight).where(real_tokens(q), 0)
    return values, winners
