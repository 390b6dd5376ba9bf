"""Exact search of one chunk in five Triton launches, with one wait for the GPU."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from lateops._backends.plans import trusted
from lateops._core.codecs import INT8, CodecTables
from lateops._core.dispatch import run
from lateops._core.folds import CEILING, MAX
from lateops._core.parts import sliced
from lateops._core.problem import Problem, Side
from lateops._core.rows import with_values
from lateops.ops import EMPTY_SCORE
from lateops.search.coding.tables import Encoding, Tables
from lateops.search.query import scan, trials
from lateops.search.query.scoring import Columns, Scorer
from lateops.search.query.selection import TopK, best_in_order
from lateops.triton_kernels.search import pruning as kernels

PER_BUCKET = kernels.PER_BUCKET.value
# About 1.5 k documents can reach the top k. With this many buckets for each of k, hardly any
# bucket gets more of them than it holds.
BUCKETS_PER_HIT, FEWEST_BUCKETS = 4, 64
MOST_SURVIVORS = 1 << 14  # ranking them takes time as their square


class Attempt(NamedTuple):
    found: TopK
    unproven: Tensor  # [Nq]: whether a document that was not scored might belong in it


def pruned(
    scorer: Scorer, tables: Tables, columns: Columns, k: int, earlier: Tensor | None
) -> TopK | None:
    """As `pruning.pruned`. Where the fixed number of survivors is too few, all are scored."""
    q = scorer.q
    if scorer.copies(tables) or q.values.dtype is torch.float64:
        return None
    earlier = earlier if earlier is not None and earlier.shape[1] == k else None
    survivors = _buckets(k) * PER_BUCKET
    if survivors <= min(len(columns) // 2, MOST_SURVIVORS):
        given = (
            q.rows.offsets,
            q.mask,
            q.weight,
            earlier,
            None if isinstance(columns, range) else columns,
        )
        variant = (tables.encoding, q.codec, *(tensor is None for tensor in given))
        with torch.cuda.device(q.values.get_device()):
            attempt = trusted(
                "Triton's exact search",
                scorer.device,
                variant,
                _attempt,
                _score_all,
                lambda: _trial(scorer, isinstance(columns, range), earlier is not None),
                _agree,
            )(scorer, tables, columns, k, earlier)
        if not any(attempt.unproven.tolist()):
            return attempt.found
    return _score_all(scorer, tables, columns, k, earlier).found


def _buckets(k: int) -> int:
    return -(-BUCKETS_PER_HIT * k // FEWEST_BUCKETS) * FEWEST_BUCKETS


def _score_all(
    scorer: Scorer, tables: Tables, columns: Columns, k: int, _: Tensor | None
) -> Attempt:
    found = best_in_order(scorer.scores(tables, columns), scorer.positions(columns), k)
    return Attempt(found, torch.zeros(0))


def _attempt(
    scorer: Scorer, tables: Tables, columns: Columns, k: int, earlier: Tensor | None
) -> Attempt:
    queries, buckets, encoding = scorer.q.rows.count, _buckets(k), tables.encoding
    q, slopes = _coded(scorer.q, tables)
    if isinstance(columns, range):
        d, listed, first = sliced(tables.coded, columns.start, columns.stop), None, columns.start
    else:
        d, listed, first = tables.coded, columns, 0
    fold, pairing = CEILING if encoding.signed else MAX, scan.pairing_of(d, listed)
    problem = Problem(q, d, pairing, fold, INT8, encoding.dim, empty_score=EMPTY_SCORE)
    estimates = run(problem, scorer.backend).scores

    new = tables.offsets.new_empty
    survivors, left_over = new(queries, buckets * PER_BUCKET), new(queries, buckets)
    kernels.survivors_kernel[(queries * buckets,)](
        estimates, slopes, tables.bounds, listed, first, len(columns), buckets, survivors, left_over
    )
    scores = scorer.scores(tables, survivors)
    found, unproven = (
        TopK(scores.new_empty(queries, k), new(queries, k)),
        new(queries, dtype=torch.int8),
    )
    kernels.rank_kernel[(survivors.numel() // kernels.RANKED.value,)](
        scores, survivors, left_over, earlier, buckets, k, found.values, found.ids, unproven
    )
    return Attempt(found, unproven)


def _coded(q: Side, tables: Tables) -> tuple[Side, Tensor]:
    """The queries for the scan, and how each one's error grows with a document's bounds."""
    values, encoding = q.values.contiguous(), tables.encoding
    codes = values.new_empty(values.shape, dtype=torch.int8)
    scales = values.new_empty(q.rows.token_shape, dtype=torch.float32)
    weight = None if q.weight is None else torch.empty_like(scales)
    slopes, depth = scales.new_empty(q.rows.count, 3), next_power_of_2(encoding.dim)
    assert tables.bounds is not None
    kernels.code_queries_kernel[(q.rows.count,)](
        values,
        q.rows.offsets,
        None if q.mask is None else q.mask.view(torch.uint8),
        q.weight,
        tables.bounds.amax(0) if encoding.signed else None,
        scales.numel(),
        q.rows.length,
        codes,
        scales,
        weight,
        slopes,
        DIM=encoding.dim,
        DEPTH=depth,
        ROWS=min(max(4096 // depth, 1), 32),
        NORMALIZE=encoding.normalize,
        ROUNDING=scan.ROUNDING,
        UNDERFLOW=scan.UNDERFLOW,
    )
    rows = with_values(q.rows, codes)
    return Side(rows, INT8, q.mask, weight, CodecTables(scales)), slopes


def passes_trial(dim: int, signed: bool, device: torch.device) -> bool:
    """For `check`, with float32 queries."""
    q = trials.outline(dim, signed, device)
    arguments = _trial(Scorer(q, Encoding("exact", dim, signed), "triton"), not signed, signed)
    return _agree(_attempt(*arguments), _score_all(*arguments))


def _trial(scorer: Scorer, has_range: bool, has_earlier: bool) -> tuple:
    tables, k = trials.tables(scorer.encoding, scorer.device), 3
    q = trials.queries(scorer.q)
    columns = range(1, len(tables))
    own = Scorer(q, scorer.encoding, scorer.backend)
    earlier = torch.full((q.rows.count, k), -torch.inf, dtype=torch.float32, device=scorer.device)
    return (
        own,
        tables,
        columns if has_range else own.positions(columns),
        k,
        earlier if has_earlier else None,
    )


def _agree(attempt: Attempt, expected: Attempt) -> bool:
    """Near ties may swap, so the scores are compared and not the ids."""
    found, best = attempt.found, expected.found
    same_ids = float((found.ids == best.ids).float().mean()) > 0.5
    return same_ids and torch.allclose(found.values, best.values, rtol=1e-2, atol=1e-2)
