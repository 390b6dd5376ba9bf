"""The best k documents of a corpus's parts. Positions count through the parts, removed ones too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops._core.dispatch import run
from lateops._core.padding import padded_weights
from lateops._core.parts import picked, sliced
from lateops._core.problem import Side, winner_positions
from lateops._input.arguments import as_count
from lateops.search.coding.tables import Part, Tables
from lateops.search.query import shortlists, steps
from lateops.search.query.filters import Allowed
from lateops.search.query.scoring import Scorer
from lateops.search.query.selection import TopK, best_in_order, merged
from lateops.search.sides import sent

CHUNKS_UNSCANNED = 3  # after a scan that did not pay
# Below this many tokens in all pairs, scoring them costs less than the calls that would prune them.
FEWEST_TO_PRUNE = 1 << 14

Filter = np.ndarray | list[np.ndarray] | None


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
    if isinstance(include, list) or isinstance(exclude, list):
        rows = []
        for n in range(q.rows.count):
            own = [f[n] if isinstance(f, list) else f for f in (include, exclude)]
            allowed = Allowed(parts, own[0], own[1], with_empty)
            rows.append(_best(parts, sliced(q, n, n + 1), k, allowed, shortlist, backend))
        return _stacked(rows, q)
    return _best(parts, q, k, Allowed(parts, include, exclude, with_empty), shortlist, backend)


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
    if shortlist is not None:
        size = max(shortlist, k)
        if size >= allowed.count:
            return _best_of_all(parts, scorer, k, allowed)
        return shortlists.best_of_shortlist(parts, scorer, k, allowed, size)[0]
    if encoding.centroids and not encoding.is_exact:
        return _best_of_enough(parts, scorer, k, allowed, shortlists.first_size(k, allowed.count))
    return _best_of_all(parts, scorer, k, allowed)


def _best_of_enough(
    parts: Sequence[Part], scorer: Scorer, k: int, allowed: Allowed, size: int
) -> TopK:
    """Takes longer shortlists for the queries whose best documents came late in theirs."""
    if size > shortlists.MOST_OF_ALL * allowed.count:
        return _best_of_all(parts, scorer, k, allowed)
    found, unsure = shortlists.best_of_shortlist(parts, scorer, k, allowed, size)
    if not len(unsure):
        return found
    if len(unsure) == scorer.q.rows.count:
        return _best_of_enough(parts, scorer, k, allowed, shortlists.WIDENING * size)
    queries = sent(unsure, scorer.device)
    scorer = Scorer(picked(scorer.q, queries)[0], scorer.encoding, scorer.backend)
    again = _best_of_enough(parts, scorer, k, allowed, shortlists.WIDENING * size)
    found.values[queries], found.ids[queries] = again
    return found


def _best_of_all(parts: Sequence[Part], scorer: Scorer, k: int, allowed: Allowed) -> TopK:
    found, unscanned = None, 0
    for n, (tables, _) in enumerate(parts):
        own = allowed.of_part(n)
        if not len(own):
            continue
        columns = own if isinstance(own, range) else sent(own, scorer.device)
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


def candidate_scores(parts: Sequence[Part], q: Side, positions: Tensor, backend: str) -> Tensor:
    """The scores of any positions `[Nq, C]`, removed or not. Position -1 gets the empty score."""
    scorer, first = Scorer(q, parts[0].tables.encoding, backend), parts[0].tables
    scores, start = scorer.scores(first, positions.where(positions < len(first), -1)), len(first)
    for tables, _ in parts[1:]:
        scorer.fill(scores, tables, positions - start)
        start += len(tables)
    return scores


def terms(tables: Tables, q: Side, position: int, backend: str) -> tuple[Tensor, Tensor]:
    """Each query token's term in one document's score, and the token that it matched, or -1."""
    problem = Scorer(q, tables.encoding, backend).problem(tables, range(position, position + 1))
    found = run(problem._replace(per_token=True), backend)
    values, winners = found.token_values[:, 0], winner_positions(found.winners[:, 0])
    if q.weight is not None:
        values = values * padded_weights(q)
    return values, winners
